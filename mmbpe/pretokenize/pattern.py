"""A compiled regex, which splits text as tokenizers' Split(Regex(...), "isolated") does."""

from functools import lru_cache

import numpy as np

from mmbpe.kernels.scan import GAP, MATCH, Scanner
from mmbpe.pretokenize.automaton import Automaton, TooComplex, build_automaton
from mmbpe.pretokenize.classes import Classes
from mmbpe.pretokenize.one_pass import build_one_pass
from mmbpe.pretokenize.parser import parse
from mmbpe.pretokenize.syntax import OneOf, walk, widths
from mmbpe.runtime.arrays import Int32s, view


@lru_cache(maxsize=32)
def compiled(source: str) -> "Pattern":
    """The pattern of a regex in tokenizer.json's dialect. A bad one raises mmbpe.Error."""
    return Pattern(source)


class Pattern:
    """Safe to share between threads. It pickles as its source."""

    def __init__(self, source: str) -> None:
        self.source = source
        # The spelling that means the same in tokenizers 0.23, tokenizers 1.0 and tiktoken.
        tree, self.portable = parse(source, oniguruma=True)
        self.is_one_character = widths(tree) == (1, 1)  # every match is
        self.classes = Classes(node.characters for node in walk(tree) if isinstance(node, OneOf))
        self.automaton: Automaton | None = None
        self.scanner: Scanner | None = None
        self.slow_reason = ""  # completes "The regex ..."
        try:
            self.automaton = build_automaton(tree, self.classes)
        except TooComplex as reason:
            from mmbpe.pretokenize.backtracking import Backtracker

            self.slow_reason = str(reason)
            self.backtracker = Backtracker(tree, self.classes)
        else:
            self.scanner = _scanner_for(self.automaton, self.classes)
        self.is_slow = self.scanner is None
        # Whether some text may lie between matches. If in doubt, it may.
        self.has_gaps = self.scanner is None or self.scanner.has_gaps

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


def _scanner_for(automaton: Automaton, classes: Classes) -> Scanner:
    columns = len(automaton.starts)
    if machine := build_one_pass(automaton):
        moves, shifts, starts = np.array(machine.moves, np.int32), machine.shifts, []
        kinds = np.array(machine.kinds, np.uint8)
    else:
        moves, shifts, starts = np.array(automaton.moves, np.int32).ravel(), [], automaton.starts
        kinds = np.where(automaton.accepts, MATCH, GAP).astype(np.uint8).ravel()
    return Scanner(
        classes.by_code_point(),
        columns,
        moves * columns,
        kinds,
        np.array(shifts, np.int32),
        np.array(starts, np.int32) * columns,
        automaton.has_gaps(),
    )
