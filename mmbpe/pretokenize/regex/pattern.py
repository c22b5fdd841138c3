"""A compiled regex, which splits text as tokenizers' Split(Regex(...), "isolated") does."""

from functools import cached_property, lru_cache

import numpy as np

from mmbpe.kernels.scan import ONE_PASS_CELLS, OnePassScanner, RetryScanner, Scanner
from mmbpe.pretokenize.regex.automaton import Automaton, build_automaton, determinized
from mmbpe.pretokenize.regex.classes import Classes
from mmbpe.pretokenize.regex.cursor import BadPattern
from mmbpe.pretokenize.regex.nfa import TooComplex
from mmbpe.pretokenize.regex.one_pass import OnePass, build_one_pass
from mmbpe.pretokenize.regex.parser import parse
from mmbpe.pretokenize.regex.reach import reach_behind, reading_ahead
from mmbpe.pretokenize.regex.syntax import widths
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
        self.can_be_empty = widths(tree)[0] == 0
        self.reach_behind = reach_behind(tree)
        self.classes = Classes.for_tree(tree)
        self._tree = tree
        self.automaton: Automaton | None = None
        self.scanner: Scanner | None = None
        self.slow_reason = ""  # completes "The regex ..."
        try:
            self.automaton = build_automaton(tree, self.classes)
        except TooComplex as reason:
            from mmbpe.pretokenize.regex.backtracking import Backtracker

            self.slow_reason = str(reason)
            try:
                self._backtracker = Backtracker(source, tree, self.classes)
            except RecursionError:
                raise BadPattern(f"The regex {source[:60]!r} is too large to compile.") from None
        else:
            if machine := build_one_pass(self.automaton):
                self.scanner = _one_pass_scanner(machine, self.classes)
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
            return self._backtracker.split(data, bounds)
        words, indices = self.scanner.split(data, np.ascontiguousarray(bounds, np.int32))
        return view(words, np.int32), view(indices, np.int32)

    def settled(self, data: bytes) -> int:
        """The position before which the bounds of the words hold whatever follows `data`."""
        if self._follower:
            return self._follower.settled(data)
        most_characters = widths(reading_ahead(self._tree))[1]
        return int(max(0, len(data) - 4 * (most_characters + 1)))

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


def _one_pass_scanner(machine: OnePass, classes: Classes) -> Scanner:
    columns = classes.by_code_point()
    moves, shifts = np.array(machine.moves, np.int32), np.array(machine.shifts, np.int32)
    states, width = moves.shape
    in_ascii = int(columns[:128].max()) + 1  # these classes come first
    pair_columns = np.zeros((0, 256), np.uint16)
    next_shifts = np.zeros_like(shifts)
    column_size = 1 << (states - 1).bit_length()
    if machine.joins is None and column_size * (width + in_ascii**2) <= ONE_PASS_CELLS:
        first = columns[:256].astype(np.uint16)
        pair_columns = (width + first * in_ascii + first[:128, None]) * column_size
        halfway = moves[:, :in_ascii]
        next_shifts = np.hstack([next_shifts, shifts[halfway, :in_ascii].reshape(states, -1)])
        shifts = np.hstack([shifts, shifts[:, :in_ascii].repeat(in_ascii, axis=1)])
        moves = np.hstack([moves, moves[halfway, :in_ascii].reshape(states, -1)])

    def cells(table: Int32s, dtype: type[np.integer]) -> np.ndarray:
        laid_out = np.zeros((ONE_PASS_CELLS // column_size, column_size), dtype)
        laid_out[: table.shape[1], :states] = table.T
        return laid_out.ravel()

    return OnePassScanner(
        columns,
        width - 1,
        column_size,
        cells(moves, np.uint16),
        cells(shifts, np.int16),
        cells(next_shifts, np.int16),
        cells(np.array(machine.joins), np.uint8) if machine.joins else np.zeros(0, np.uint8),
        pair_columns.ravel(),
    )
