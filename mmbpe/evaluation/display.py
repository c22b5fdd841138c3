"""Tokens as text that can be seen, and that steers no terminal."""

import unicodedata
from collections.abc import Iterator, Sequence

from mmbpe.errors import printable

_WHITESPACE = {" ": "·", "\t": "→", "\n": "↵", "\r": "␍"}
_BACKGROUNDS = (153, 223, 157, 218, 183)  # light ones of the 256 colours


def visible(token: bytes) -> str:
    r"""`b" a\n\xe4\x1b"` gives `·a↵<E4>\x1b`: a byte in brackets is part of a character."""
    text = "".join(map(_visible_character, token.decode(errors="surrogateescape")))
    return f"◌{text}" if text and _is_mark(text[0]) else text


def columns_taken(text: str) -> int:
    """How wide a terminal prints visible text."""
    letters = (character for character in text if not _is_mark(character))
    return sum(2 if unicodedata.east_asian_width(letter) in "WF" else 1 for letter in letters)


def token_lines(
    tokens: Sequence[bytes],
    ids: Sequence[int],
    *,
    width: int,
    colour: bool,
    learned: Sequence[bool] | None = None,
) -> Iterator[str]:
    """Lines of tokens, each above a line of their ids. A line ends where one of the text does.

    With `learned`, only those tokens are coloured, and a star follows each of their ids.
    """
    top: list[str] = []
    bottom: list[str] = []
    taken = 0
    for index, (token, id_) in enumerate(zip(tokens, ids, strict=True)):
        text, number = visible(token), str(id_) + "*" * bool(learned and learned[index])
        columns = max(columns_taken(text), len(number))
        if top and (taken + columns > width or tokens[index - 1].endswith(b"\n")):
            yield from _row(top, bottom, colour)
            top, bottom, taken = [], [], 0
        style = f"38;5;16;48;5;{_BACKGROUNDS[index % len(_BACKGROUNDS)]}"
        style = "2" if learned and not learned[index] else style
        top.append(_styled(text, style, colour) + " " * (columns - columns_taken(text)))
        bottom.append(number.ljust(columns))
        taken += columns + 1
    if top:
        yield from _row(top, bottom, colour)


def _row(top: list[str], bottom: list[str], colour: bool) -> tuple[str, str]:
    return " ".join(top).rstrip(), _styled(" ".join(bottom).rstrip(), "2", colour)


def _styled(text: str, style: str, colour: bool) -> str:
    return f"\x1b[{style}m{text}\x1b[0m" if colour else text


def _visible_character(character: str) -> str:
    if character in _WHITESPACE:
        return _WHITESPACE[character]
    if "\udc80" <= character <= "\udcff":
        return f"<{ord(character) - 0xDC00:02X}>"
    return printable(character)


def _is_mark(character: str) -> bool:
    return unicodedata.category(character) in ("Mn", "Me")
