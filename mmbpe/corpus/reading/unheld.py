"""Looks at text that is too long to hold, to tell what holding it would lead to."""

import re
from typing import Protocol, runtime_checkable

from mmbpe.corpus.batch import BATCH_BYTES
from mmbpe.corpus.reading.claims import BYTES_PER_UNCUT_BYTE
from mmbpe.corpus.reading.reading import Reading
from mmbpe.runtime.arrays import Int32s

_SLICE = BATCH_BYTES // 4
_CONTEXT = 64  # bytes before a slice, so that a word which ends just there is seen to
_WORD_START = 20
# Whatever the escapes of the format around it, this is a space between two words.
_SPACE_IN_TEXT = re.compile(rb"[\w\x80-\xff] [\w\x80-\xff\\]")
_PLAIN_TEXT = b"plain words " * 40


@runtime_checkable
class LimitsWords(Protocol):
    """The cutter of a job that takes no word above some length, whatever its budget."""

    def word_bounds(self, text: bytes) -> Int32s:
        """Where the words of valid text begin, and where the last one ends."""

    def check_word(self, file_name: str, size: int, start: bytes) -> None:
        """Refuse a word that is too long."""


class UnheldText:
    """One record or stretch, as it passes. The first `unseen` bytes have passed already."""

    def __init__(self, reading: Reading, unseen: int = 0) -> None:
        cutter, self._name = reading.claims.cutter, reading.source.name
        self._cuts_at_spaces = cutter is not None and cutter.cut_within(_PLAIN_TEXT) is not None
        self._limit = cutter if isinstance(cutter, LimitsWords) else None
        self._uncut = self._longest_uncut = unseen
        self._word_size, self._word_start, self._before = 0, b"", b""

    def add(self, text: bytes | memoryview) -> None:
        for start in range(0, len(text), _SLICE):
            part = bytes(text[start : start + _SLICE])
            has_cut = self._cuts_at_spaces and _SPACE_IN_TEXT.search(part)
            self._longest_uncut = max(self._longest_uncut, self._uncut + len(part))
            self._uncut = len(part) + (0 if has_cut else self._uncut)
            if self._limit:
                self._follow_words(self._limit, part)

    def finish(self) -> int:
        """The most memory that splitting the text can take."""
        if self._limit:
            self._limit.check_word(self._name, self._word_size, self._word_start)
        if self._longest_uncut <= 2 * _SLICE:
            return 0
        return BYTES_PER_UNCUT_BYTE * (self._longest_uncut + 2 * BATCH_BYTES)

    def _follow_words(self, limit: LimitsWords, part: bytes) -> None:
        text = self._before + part
        self._before = text[-_CONTEXT:]
        bounds = limit.word_bounds(text.decode(errors="ignore").encode())
        starts = bounds[1:-1] - (bounds[-1] - len(part))  # in `part`
        if len(starts := starts[starts >= 0]):
            limit.check_word(self._name, self._word_size + int(starts[0]), self._word_start)
            part, self._word_size, self._word_start = part[starts[-1] :], 0, b""
        self._word_size += len(part)
        self._word_start = (self._word_start + part[:_WORD_START])[:_WORD_START]
