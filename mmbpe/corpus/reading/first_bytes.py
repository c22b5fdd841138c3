"""What the first bytes of a file say about it, under any compression."""

import json
import re

from mmbpe.corpus.listing.file_types import HEAD_BYTES, LFS_POINTER, type_of
from mmbpe.corpus.reading.decoding import as_utf8, encoding_of
from mmbpe.errors import Error
from mmbpe.runtime.sizes import KIB

TELLING_BYTES = 256 * KIB  # room for a long first record

RECORD_START = re.compile(rb'\s*(\[\s*)?\{\s*"[^"\n]*"\s*:')
_RECORD_WITH_TEXT = re.compile(
    rb'\[?\{ ?(".*?)?"(?i:(text|content)": ?"|(messages|conversations)": ?\[)'
)


def format_of(head: bytes, encoding: str | None, *, expects_records: bool = False) -> str | None:
    """The format of a file whose name tells nothing. None if it is not one that can be read."""
    if found := type_of(head):
        return found.name if found.role == "format" or found.name == "tar" else None
    if encoding_of(head, encoding)[0] is None and b"\0" in (start := head[:HEAD_BYTES]):
        odd = start.count(0) + start[:-3].decode(errors="replace").count("\ufffd")
        # Text may have a stray NUL. Binary records begin with their length, which has several.
        if odd > max(len(start) // 64, 1) or start.count(0, 0, 12) > 1:
            return None
    text = next(as_utf8(head[:TELLING_BYTES], iter(()), encoding))
    if RECORD_START.match(text) and (expects_records or _is_json_lines(text.lstrip())):
        return "json"
    return "text"


def _is_json_lines(text: bytes) -> bool:
    """One object alone may as well be a program's settings, unless it has a field for text."""
    first, _, rest = text.partition(b"\n")
    if _RECORD_WITH_TEXT.match(first):
        return True
    try:
        return bool(RECORD_START.match(rest) and isinstance(json.loads(first), dict))
    except (ValueError, RecursionError):
        return False


def refuse_other_type(head: bytes, name: str, format: str, *, is_forced: bool) -> None:
    """For a file that is to be read as `format`, by its extension or, if `is_forced`, an option."""
    found = type_of(head)
    if found is None or found.name == format or found.role == "compression":
        return
    if is_forced and format == "text" and found is not LFS_POINTER:
        return
    if found.is_unreadable:
        raise found.refusal(name)
    raise Error(f"{name} is not {format}. Pass --format {found.name}.")
