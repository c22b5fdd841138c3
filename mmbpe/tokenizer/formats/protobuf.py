"""As much of Protocol Buffers' wire format as a SentencePiece model needs."""

import struct
from collections.abc import Iterator
from typing import Any

from mmbpe.tokenizer.formats.named_vocabulary import Malformed

_NUMBER, _BYTES, _FLOAT = 0, 2, 5
_FIXED_SIZES = {1: 8, _FLOAT: 4}


def fields(message: bytes) -> Iterator[tuple[int, Any]]:
    """Each field's number and its value: an int, a float or bytes."""
    at = 0
    while at < len(message):
        key, at = _read_varint(message, at)
        if (kind := key & 7) == _NUMBER:
            number, at = _read_varint(message, at)
            yield key >> 3, number - (number >> 63 << 64)
            continue
        size, at = _read_varint(message, at) if kind == _BYTES else (_FIXED_SIZES.get(kind, -1), at)
        if len(value := message[at : at + size]) != size:
            raise Malformed("it is cut short, or is no SentencePiece model")
        at += size
        yield key >> 3, struct.unpack("<f", value)[0] if kind == _FLOAT else value


def message_of(values: dict[int, int | float | bytes]) -> bytes:
    parts = []
    for number, value in values.items():
        if isinstance(value, bytes):
            parts += [_varint(number << 3 | _BYTES), _varint(len(value)), value]
        elif isinstance(value, float):
            parts += [_varint(number << 3 | _FLOAT), struct.pack("<f", value)]
        else:
            parts += [_varint(number << 3 | _NUMBER), _varint(value % 2**64)]
    return b"".join(parts)


def _read_varint(message: bytes, at: int) -> tuple[int, int]:
    number = shift = 0
    for byte in message[at : at + 10]:
        number |= (byte & 0x7F) << shift
        at, shift = at + 1, shift + 7
        if byte < 0x80:
            return number, at
    raise Malformed("it is cut short, or is no SentencePiece model")


def _varint(number: int) -> bytes:
    low = bytearray()
    while number >= 0x80:
        low.append(number & 0x7F | 0x80)
        number >>= 7
    return bytes([*low, number])
