"""Follows the strings and brackets of JSON that comes in blocks, without parsing it."""

from typing import final

from librt.strings import BytesWriter
from mypy_extensions import i64, u8

from mmbpe.kernels.json_field import (
    BACKSLASH,
    CLOSE_LIST,
    CLOSE_OBJECT,
    COMMA,
    LINE_FEED,
    OPEN_LIST,
    OPEN_OBJECT,
    QUOTE,
    SPACE,
    next_special,
)


@final
class Reliner:
    """Rewrites JSON with one value to a line.

    A top-level value that begins with the byte `container` loses its brackets, and each of its
    items gets a line.
    """

    def __init__(self, container: i64) -> None:
        self.container = container
        self.depth: i64 = 0
        self.deepest: i64 = 0
        self.in_container = False
        self.in_bare_line = False  # one with something outside all brackets
        self.in_string = False
        self.escaping = False

    def feed(self, data: bytes) -> bytes:
        out = BytesWriter()
        size: i64 = len(data)
        at: i64 = 0
        while at < size:
            if self.in_string and not self.escaping:
                stop = next_special(data, at)
                out.write(data[at:stop])
                at = stop
                if at == size:
                    break
            byte = i64(data[at])
            at += 1
            if not self.in_string:
                self._write_outside_string(out, byte)
                continue
            # No string holds a raw line feed. Another control character keeps this one malformed.
            out.append(u8(0 if byte == LINE_FEED else byte))
            self.in_string = self.escaping or byte != QUOTE
            self.escaping = not self.escaping and byte == BACKSLASH
        return out.getvalue()

    def _write_outside_string(self, out: BytesWriter, byte: i64) -> None:
        if byte in (OPEN_LIST, OPEN_OBJECT):
            self.depth += 1
            self.deepest = max(self.deepest, self.depth)
            if self.depth == 1:
                self.in_container = byte == self.container
            if self.depth > 1 or not self.in_container:
                out.append(u8(byte))
        elif byte in (CLOSE_LIST, CLOSE_OBJECT):
            self.depth -= 1
            if self.depth != 0 or not self.in_container:
                out.append(u8(byte))
            if self.depth == 0:
                out.append(u8(LINE_FEED))
        elif byte == COMMA and self.depth == 1 and self.in_container:
            out.append(u8(LINE_FEED))
        elif byte == LINE_FEED and self.depth == 0 and self.in_bare_line:
            self.in_bare_line = False
            out.append(u8(LINE_FEED))
        else:
            self.in_bare_line |= self.depth == 0 and byte > SPACE
            self.in_string = byte == QUOTE
            out.append(u8(SPACE if byte == LINE_FEED else byte))


@final
class Abridger:
    """Shortens the long strings of JSON Lines, so that a huge record's fields can be looked at."""

    def __init__(self, longest: i64) -> None:
        self.longest = longest
        self.length: i64 = -1  # of the string so far; -1 outside a string
        self.escaping = False
        self.dropping = False

    def feed(self, data: bytes) -> bytes:
        out = BytesWriter()
        for at in range(i64(len(data))):
            byte = i64(data[at])
            if byte == LINE_FEED or (byte == QUOTE and self.length >= 0 and not self.escaping):
                self.length = -1
                self.escaping = self.dropping = False
            elif self.length >= 0:
                self.length += 1
                if self.length > self.longest and not self.escaping:
                    # Five bytes more see out any \u escape that is under way.
                    self.dropping |= byte == BACKSLASH or self.length > self.longest + 5
                self.escaping = not self.escaping and byte == BACKSLASH
            elif byte == QUOTE:
                self.length = 0
            if not self.dropping:
                out.append(u8(byte))
        return out.getvalue()
