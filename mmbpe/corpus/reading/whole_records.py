"""Records as JSON, for a job that needs more of them than their text.

Each document is the record's place in its file, and then the record. So the job can name a record
that it finds bad, even after a spool or a sample.
"""

import json
from collections.abc import Mapping, Sequence
from typing import Any

from mmbpe.corpus.reading.columns import Unusable, plain_name
from mmbpe.corpus.reading.decoding import MARK_INVALID

PLACE_BYTES = 18
_NOUN_BYTES = 6


def document_of(record: object, fields: Sequence[str], noun: str, number: int) -> bytes:
    """`record` is a line of JSON, or a row of which only the `fields` are kept."""
    if isinstance(record, Mapping):
        record = {key: record[key] for key in record if key in fields or _is_among(key, fields)}
    if not isinstance(record, bytes):
        try:
            record = _dumps(record).encode(errors=MARK_INVALID)
        except (TypeError, ValueError, RecursionError) as error:
            raise Unusable(f"not plain data ({error})") from None
    return b"%-6b%12d%b" % (noun.encode(), number, record)


def place_of(document: bytes) -> tuple[str, int]:
    """The noun and the number, as `Reading.skip` takes them."""
    return document[:_NOUN_BYTES].decode().rstrip(), int(document[_NOUN_BYTES:PLACE_BYTES])


def _is_among(key: object, fields: Sequence[str]) -> bool:
    return isinstance(key, str) and plain_name(key) in fields


def _plain(value: Any) -> object:
    if isinstance(value, bytes):
        return value.decode(errors=MARK_INVALID)
    if isinstance(value, Mapping):
        return dict(value)
    for method in ("tolist", "isoformat", "model_dump"):  # of numpy, datetime and pydantic
        if hasattr(value, method):
            return getattr(value, method)()
    raise TypeError(f"it holds a {type(value).__name__}")


_dumps = json.JSONEncoder(ensure_ascii=False, separators=(",", ":"), default=_plain).encode
