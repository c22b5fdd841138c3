"""Gets every input into valid UTF-8.

Whatever cannot be decoded first becomes the byte 0xFF, which UTF-8 never holds. `repaired` then
turns it into U+FFFD along with the bytes that were invalid to begin with, so there is one count.
"""

import codecs
from collections.abc import Iterator
from itertools import chain

import numpy as np

from mmbpe.corpus.batch import Batch, documents_of, with_documents
from mmbpe.kernels.plain_text import is_utf8

MARK_INVALID = "mmbpe.mark_invalid"  # as `errors=`; in a str, the mark is a lone surrogate

_BOMS = (
    (codecs.BOM_UTF8, None),
    (codecs.BOM_UTF32_LE, "utf-32-le"),  # before UTF-16's, which it begins with
    (codecs.BOM_UTF32_BE, "utf-32-be"),
    (codecs.BOM_UTF16_LE, "utf-16-le"),
    (codecs.BOM_UTF16_BE, "utf-16-be"),
)
_REPLACEMENT = "\ufffd".encode()


def _mark_invalid(error: UnicodeError) -> tuple[str | bytes, int]:
    if isinstance(error, UnicodeEncodeError):
        return b"\xff" * (error.end - error.start), error.end
    assert isinstance(error, UnicodeDecodeError)
    return "\udfff", error.end


codecs.register_error(MARK_INVALID, _mark_invalid)


def encoding_of(head: bytes, default: str | None) -> tuple[str | None, int]:
    """The encoding of a file that begins with `head`, None for UTF-8, and the size of its BOM."""
    for bom, encoding in _BOMS:
        if head.startswith(bom):
            return encoding, len(bom)
    return f"{default}-le" if default in ("utf-16", "utf-32") else default, 0


def as_utf8(head: bytes, blocks: Iterator[bytes], default: str | None) -> Iterator[bytes]:
    """A file's first block and the others, without the BOM and in UTF-8."""
    encoding, bom_size = encoding_of(head, default)
    blocks = chain([head[bom_size:]], blocks)
    if encoding is None:
        yield from blocks
        return
    decoder = codecs.getincrementaldecoder(encoding)(MARK_INVALID)
    for block in blocks:
        yield decoder.decode(block).encode(errors=MARK_INVALID)
    yield decoder.decode(b"", final=True).encode(errors=MARK_INVALID)


def character_start(data: bytes | memoryview, position: int) -> int:
    """The last position up to `position` where a cut divides no character."""
    for start in range(position, max(position - 4, -1), -1):
        if start == len(data) or data[start] & 0xC0 != 0x80:
            return start
    return position


def repaired(batch: Batch) -> tuple[Batch, int]:
    """`batch` with U+FFFD for each invalid sequence, and how many there were."""
    data = batch.data
    if data.isascii():
        return batch, 0
    if is_utf8(data):
        if len(batch.offsets) == 2:
            return batch, 0
        # Two documents that are each invalid can make a character where they meet.
        starts = np.frombuffer(data, np.uint8)[batch.offsets[batch.offsets < len(data)]]
        if not np.any(starts & 0xC0 == 0x80):
            return batch, 0
    replaced = 0
    documents = []
    for document in documents_of(batch):
        if not is_utf8(document):
            replaced -= document.count(_REPLACEMENT)
            document = document.decode(errors="replace").encode()
            replaced += document.count(_REPLACEMENT)
        documents.append(document)
    return with_documents(batch, documents), replaced
