"""A place in the text of a regex, and the edits that make that text portable."""

import re
from bisect import bisect_right
from typing import NoReturn

from mmbpe.errors import Error
from mmbpe.pretokenize.limits import LONGEST_REGEX, MOST_REGEX_PARTS, require_within
from mmbpe.pretokenize.unicode import CharacterSet, intersection, ranges

_NO_SURROGATES = (0, 0xD800, 0xE000, 0x110000)
_SHOWN_CHARACTERS = 60
_PARTS_OF_AN_ITEM = 8


class BadPattern(Error):
    """A regex is malformed, or uses something that mmbpe does not support."""


class Cursor:
    def __init__(self, source: str, *, oniguruma: bool) -> None:
        require_within(LONGEST_REGEX, len(source), "A regex has {} characters")
        self.source = source
        self.oniguruma = oniguruma  # the dialect of tokenizer.json; otherwise tiktoken's
        self.at = 0
        self._edits: list[tuple[int, int, str]] = []  # in the order of their places
        self._parts = 0

    def peek(self) -> str:
        return self.source[self.at : self.at + 1]

    def take(self, text: str) -> bool:
        found = self.source.startswith(text, self.at)
        self.at += len(text) * found
        return found

    def take_match(self, syntax: str) -> re.Match[str] | None:
        if found := re.compile(syntax).match(self.source, self.at):
            self.at = found.end()
        return found

    def take_any(self) -> str:
        """The next character; the caller knows that there is one."""
        self.at += 1
        return self.source[self.at - 1]

    def respell(self, start: int, spelling: str) -> None:
        """In the portable text, put `spelling` for all that was read since `start`."""
        del self._edits[self._first_edit(start) :]
        self._edits.append((start, self.at, spelling))

    def insert(self, text: str) -> None:
        self._edits.append((self.at, self.at, text))

    def portable(self, start: int = 0) -> str:
        """The portable spelling of all that was read since `start`."""
        pieces: list[str] = []
        done = start
        for low, high, spelling in self._edits[self._first_edit(start) :]:
            pieces += (self.source[done:low], spelling)
            done = high
        return "".join(pieces) + self.source[done : self.at]

    def _first_edit(self, start: int) -> int:
        """Of those that were made since `start`. What was inserted there came before."""
        return bisect_right(self._edits, (start, start), key=lambda edit: edit[:2])

    def count(self, items: int, *sets: CharacterSet) -> None:
        """Work on a set takes time by its ranges, which its spelling does not show."""
        self._parts += _PARTS_OF_AN_ITEM * items + sum(map(len, sets)) // 2
        require_within(MOST_REGEX_PARTS, self._parts, "A regex has at least {} parts")

    def fail(self, problem: str, at: int) -> NoReturn:
        first = max(0, at - _SHOWN_CHARACTERS // 2)
        last = first + _SHOWN_CHARACTERS
        shown = "".join(c if c.isprintable() else ascii(c)[1:-1] for c in self.source[first:last])
        shown = "..." * (first > 0) + shown + "..." * (last < len(self.source))
        raise BadPattern(f"Cannot use the regex {shown} (at character {at + 1}): {problem}.")


def spell_code(code: int) -> str:
    return chr(code) if code < 128 and chr(code).isalnum() else rf"\x{{{code:X}}}"


def spell_set(characters: CharacterSet) -> str:
    """A set as a class in brackets that every engine reads alike."""
    runs = [
        spell_code(low) + (f"-{spell_code(high - 1)}" if high - low > 1 else "")
        for low, high in ranges(intersection(characters, _NO_SURROGATES))
    ]
    return f"[{''.join(runs)}]" if runs else r"[^\s\S]"
