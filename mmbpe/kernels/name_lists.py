"""Writes the long lists of a tokenizer's files: its names with their ids, and its merges."""

from json.encoder import encode_basestring

from librt.strings import BytesWriter
from librt.vecs import vec
from mypy_extensions import i32, i64, u8

from mmbpe.kernels.buffers import Array
from mmbpe.kernels.json_field import QUOTE, next_special


def json_members(
    names: tuple[str | None, ...], first: i64, last: i64, before: bytes, colon: bytes
) -> bytes:
    """For each id in use in `range(first, last)`: `before`, its quoted name, `colon`, the id."""
    out = BytesWriter()
    for id_ in range(first, last):
        if (name := names[id_]) is not None:
            out.write(before)
            _write_quoted(out, name)
            out.write(colon)
            _write_number(out, id_)
    return out.getvalue()


def name_pairs(
    names: tuple[str | None, ...], merges: Array, layout: tuple[bytes, bytes, bytes], quoted: bool
) -> bytes:
    """The left and right name of each merge, as for `MergeList`, between the parts of `layout`."""
    out, triples = BytesWriter(), vec[i32](merges)
    before, between, after = layout
    for at in range(0, len(triples), 3):
        for side in range(i64(2)):
            name = names[i64(triples[at + side])]
            assert name is not None
            out.write(between if side else before)
            if quoted:
                _write_quoted(out, name)
            else:
                out.write(name.encode())
        out.write(after)
    return out.getvalue()


def _write_quoted(out: BytesWriter, name: str) -> None:
    data = name.encode()
    if next_special(data, 0) < len(data):
        out.write(encode_basestring(name).encode())
    else:
        out.append(QUOTE)
        out.write(data)
        out.append(QUOTE)


def _write_number(out: BytesWriter, number: i64) -> None:
    if number >= 10:
        _write_number(out, number // 10)
    out.append(u8(48 + number % 10))
