"""A compiled regex, which splits text as tokenizers' Split(Regex(...), "isolated") does."""

from functools import cached_property, lru_cache
from typing import TYPE_CHECKING

import numpy as np

from mmbpe.kernels.scan import RetryScanner, Scanner
from mmbpe.pretokenize.limits import MOST_REGEXES
from mmbpe.pretokenize.regex.automaton import (
    Automaton,
    Classes,
    TooComplex,
    build_automaton,
    determinized,
)
from mmbpe.pretokenize.regex.cursor import BadPattern
from mmbpe.pretokenize.regex.one_pass import build_one_pass, one_pass_scanner
from mmbpe.pretokenize.regex.parser import parse
from mmbpe.pretokenize.regex.syntax import parts_of, reach_behind, reading_ahead, widths
from mmbpe.runtime.arrays import Int32s, view

if TYPE_CHECKING:
    from mmbpe.pretokenize.regex.backtracking import Backtracker


@lru_cache(maxsize=2 * MOST_REGEXES + 8)
def compiled(source: str) -> "Pattern":
    """The pattern of a regex in tokenizer.json's dialect. A bad one raises mmbpe.Error."""
    return Pattern(source)


class Pattern:
    """Safe to share between threads. It pickles as its source."""

    def __init__(self, source: str) -> None:
        self.source = source
        # The spelling that means the same in tokenizers 0.23, tokenizers 1.0 and tiktoken.
        tree, self.portable = parse(source, oniguruma=True)
        self.shortest_match = widths(tree)[0]
        self.is_one_character = widths(tree) == (1, 1)  # every match is
        self.can_be_empty = widths(tree)[0] == 0
        self.parts = parts_of(tree)
        self.reach_behind = reach_behind(tree)
        self.classes = Classes.for_tree(tree)
        self._tree = tree
        self.automaton: Automaton | None = None
        self.scanner: Scanner | None = None
        self.slow_reason = ""  # completes "The regex ..."
        try:
            self.automaton = build_automaton(tree, self.classes)
        except TooComplex as reason:
            self.slow_reason = str(reason)
            _ = self.backtracker  # it may be refused too
        else:
            if machine := build_one_pass(self.automaton):
                self.scanner = one_pass_scanner(machine, self.classes)
            else:
                self.scanner = _retry_scanner(self.automaton, self.classes)
        self.is_slow = self.scanner is None
        # Whether some text may lie between matches. If in doubt, it may.
        self.has_gaps = self.automaton is None or self.automaton.has_gaps()

    def __reduce__(self) -> tuple[object, tuple[str]]:
        return compiled, (self.source,)

    def split(self, data: bytes, bounds: Int32s) -> tuple[Int32s, Int32s]:
        """Split each text data[bounds[i]:bounds[i + 1]] on its own.

        Returns the bounds of the words, none empty, and the index among them of each given bound.
        """
        if self.scanner is None:
            return self.backtracker.split(data, bounds)
        words, indices = self.scanner.split(data, np.ascontiguousarray(bounds, np.int32))
        return view(words, np.int32), view(indices, np.int32)

    def settled(self, data: bytes) -> int:
        """The position before which the bounds of the words hold whatever follows `data`."""
        if self._follower:
            return self._follower.settled(data)
        most_characters = widths(reading_ahead(self._tree))[1]
        return int(max(0, len(data) - 4 * (most_characters + 1)))

    @cached_property
    def backtracker(self) -> "Backtracker":
        """For a regex with no scanner, and to tell matches from gaps, which no scanner does."""
        from mmbpe.pretokenize.regex.backtracking import Backtracker

        try:
            return Backtracker(self.source, self._tree, self.classes)
        except RecursionError:
            raise BadPattern(f"The regex {self.source[:60]!r} is too large to compile.") from None

    @cached_property
    def _follower(self) -> RetryScanner | None:
        """Reads at least as far as each attempt does."""
        if self.automaton:
            return _retry_scanner(self.automaton, self.classes)
        tree = reading_ahead(self._tree)
        classes = Classes.for_tree(tree)
        try:
            return _retry_scanner(determinized(tree, classes), classes)
        except TooComplex:
            return None


def _retry_scanner(automaton: Automaton, classes: Classes) -> RetryScanner:
    width = len(automaton.starts)
    return RetryScanner(
        classes.by_code_point(),
        automaton.edge,
        np.array(automaton.moves, np.int32).ravel() * width,
        np.array(automaton.accepts, np.uint8).ravel(),
        np.array(automaton.starts, np.int32) * width,
    )
