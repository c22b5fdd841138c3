"""Reads a large JSON file a window at a time, so that its values never all exist at once."""

import json
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, TextIO

_WINDOW = 1 << 17  # characters
_MEMBERS_TAKEN_SINGLY = 1000
_SPACE = re.compile(r"[ \t\n\r]*")
# The last comma that seems to follow a member: of a vocabulary, of a list of lists or objects,
# of strings.
_LAST_AFTER_NUMBER = re.compile(r'.*\d\s*(,)\s*"(?!:)', re.DOTALL)
_LAST_AFTER_LIST = re.compile(r'.*["\d]\s*\]\s*(,)\s*\[', re.DOTALL)
_LAST_AFTER_OBJECT = re.compile(r".*\}\s*(,)\s*\{", re.DOTALL)
_LAST_AFTER_STRING = re.compile(r'.*"\s*(,)\s*"', re.DOTALL)

_decode = json.JSONDecoder().raw_decode


@contextmanager
def json_stream(path: Path) -> Iterator["JsonStream"]:
    with path.open("rb") as start:
        encoding = json.detect_encoding(start.read(4))
    with path.open(encoding=encoding, errors="surrogatepass", newline="") as file:
        stream = JsonStream(file)
        try:
            yield stream
            if stream.peek():
                raise stream.invalid()
        except json.JSONDecodeError as error:
            error.lineno += stream.lines_passed
            raise


class JsonStream:
    """The `json` module does the parsing. This only chooses how much it gets at a time."""

    def __init__(self, file: TextIO) -> None:
        self._file = file
        self._text, self._at = "", 0
        self.lines_passed = 0  # before the window

    def peek(self) -> str:
        """The next character that is no space, or "" at the end."""
        while True:
            self._at = _SPACE.match(self._text, self._at).end()  # type: ignore[union-attr]
            if self._at < len(self._text) or not self._read_more():
                return self._text[self._at : self._at + 1]

    def value(self) -> Any:
        """The next value, whole."""
        self.peek()
        while True:
            try:
                value, end = _decode(self._text, self._at)
            except json.JSONDecodeError:
                if not self._read_more():
                    raise
                continue
            # A number may go on beyond the window, as in `1e+` and `5`.
            if end + 2 < len(self._text) or not self._read_more():
                self._at = end
                return value

    def keys(self) -> Iterator[str]:
        """The keys of the next value, an object. The caller reads the value of each."""
        self._take("{")
        goes_on = not self._closes("}")
        while goes_on:
            if self.peek() != '"':
                raise self.invalid()
            key = self.value()
            self._take(":")
            yield key
            goes_on = self._take(",}") == ","

    def slices(self) -> Iterator[Any]:
        """The next value, an object or an array, as smaller ones that hold its members in order."""
        opening = self._take("{[")
        closing = "}" if opening == "{" else "]"
        goes_on = not self._closes(closing)
        singly = 0  # a window that fails is parsed in vain, so the next try waits
        while goes_on:
            members = None if singly else self._members_in_window(opening, closing)
            singly = 0 if members else (singly - 1) % _MEMBERS_TAKEN_SINGLY
            if members:
                yield members
            elif opening == "[":
                yield [self.value()]
            elif self.peek() == '"':
                key = self.value()
                self._take(":")
                yield {key: self.value()}
            else:
                raise self.invalid()
            goes_on = self._take("," + closing) == ","

    def invalid(self) -> json.JSONDecodeError:
        return json.JSONDecodeError("Invalid", self._text, self._at)

    def _members_in_window(self, opening: str, closing: str) -> Any:
        """Text up to a comma parses, once closed, only if that comma stands between members."""
        first = self.peek()
        if len(self._text) - self._at < _WINDOW // 2:
            self._read_more()
        last_comma = {"[": _LAST_AFTER_LIST, "{": _LAST_AFTER_OBJECT}.get(first, _LAST_AFTER_STRING)
        end = self._at + 2 * _WINDOW
        for _ in range(8):
            match = (_LAST_AFTER_NUMBER if opening == "{" else last_comma).match(
                self._text, self._at, end
            )
            end = match.start(1) if match else end
            with suppress(json.JSONDecodeError):
                text = f"{opening}{self._text[self._at : end]}{closing if match else ''}"
                members, size = _decode(text)
                self._at += size - 2
                return members
            if not match:
                break
        return None

    def _closes(self, closing: str) -> bool:
        return self.peek() == closing and bool(self._take(closing))

    def _take(self, expected: str) -> str:
        if not (found := self.peek()) or found not in expected:
            raise self.invalid()
        self._at += 1
        return found

    def _read_more(self) -> bool:
        """At least doubles what is waiting, so that a long value is parsed only a few times."""
        if more := self._file.read(max(_WINDOW, len(self._text) - self._at)):
            self.lines_passed += self._text.count("\n", 0, self._at)
            self._text, self._at = self._text[self._at :] + more, 0
        return bool(more)
