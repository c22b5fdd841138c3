"""Turns the automaton of one attempt into a machine that splits a text without ever going back.

When an attempt accepts but could still match more, nobody knows yet where the next word begins.
So the machine runs a stack of attempts at once: the oldest that is alive, the one that began
where that last accepted, and so on. When one accepts, those after it are dropped and a new one
begins. The newest always accepts: if it has matched nothing, it takes its one character as a gap.

Every attempt on the stack but the newest has a tentative end, and these lie on top of the
output. So each character writes exactly one end, at a known distance from the last one written.
"""

from heapq import heappop, heappush
from typing import NamedTuple

import numpy as np

from mmbpe.kernels.one_pass_scan import (
    CELLS,
    DEEPEST_STACK,
    MOST_PAIR_KINDS,
    MOVES,
    OFFSETS,
    QUAD_COLUMNS,
    STEP_FIELDS,
    OnePassScanner,
)
from mmbpe.pretokenize.regex.automaton import DEAD, Automaton, Classes
from mmbpe.runtime.arrays import Int32s

_MOST_CELLS = 20_000  # well within the kernel's `CELLS`

_MOST_COMBINED_CELLS = 1 << 20
# By a set of places in a step, as bits: those places, in order.
_PLACES = [[place for place in range(4) if ends >> place & 1] for ends in range(16)]
_END_COUNTS = np.array([len(places) for places in _PLACES], np.int16)
# By such a set and a count: the first so many of the set.
_FIRST_ENDS = np.array(
    [[sum(1 << place for place in places[:count]) for count in range(5)] for places in _PLACES],
    np.int16,
)


class _Attempt(NamedTuple):
    state: int
    is_gap: bool  # it has not matched a character so far
    joins: bool  # and it continues the gap before it, with no empty match between them


class _State(NamedTuple):
    stack: tuple[_Attempt, ...]  # under the oldest that is alive lies the word before it
    next_start: int  # the state in which a new attempt would start


_SETTLED_MATCH = _Attempt(DEAD, is_gap=False, joins=False)


class OnePass(NamedTuple):
    """Each table is by state and column. State 0 is the start of a text."""

    moves: list[list[int]]
    shifts: list[list[int]]  # from the index of the last end written to the index of this one
    # Whether the word that ends here is to be joined to the one before, in a second pass.
    # None if the machine has always done that itself.
    joins: list[list[bool]] | None


def build_one_pass(automaton: Automaton) -> OnePass | None:
    r"""None if the stack has no small bound, as for <[^>]+>|\w+, where > may come at any time."""
    first = _State((_SETTLED_MATCH,), automaton.starts[automaton.edge])
    numbers = {first: 0}
    moves: list[list[int]] = [[]]
    shifts: list[list[int]] = [[]]
    joins: list[list[bool]] = [[]]
    leaves_joins = False
    pending = [(0, 0, first)]  # the deepest first, to find out soon if there is no bound
    while pending:
        _, row, (stack, start) = heappop(pending)
        if len(stack) > DEEPEST_STACK or len(numbers) * len(automaton.starts) > _MOST_CELLS:
            return None
        for column, next_start in enumerate(automaton.starts):
            kept = _advance(automaton, stack, column)
            # The last end written was that of the attempt under the newest.
            shifts[row].append(len(kept) - max(1, len(stack) - 1))
            joins[row].append(kept[-1].joins)
            while len(kept) > 1 and kept[1].state == DEAD:
                leaves_joins |= kept[1].joins
                del kept[0]
            continues_gap = kept[-1].is_gap and not automaton.accepts[start][column]
            newest = _Attempt(automaton.moves[start][column], is_gap=True, joins=continues_gap)
            state = first if column == automaton.edge else _State((*kept, newest), next_start)
            if state not in numbers:
                numbers[state] = len(numbers)
                heappush(pending, (-len(state.stack), numbers[state], state))
                for table in (moves, shifts, joins):
                    table.append([])
            moves[row].append(numbers[state])
    return OnePass(moves, shifts, joins if leaves_joins else None)


def _advance(automaton: Automaton, stack: tuple[_Attempt, ...], column: int) -> list[_Attempt]:
    """The attempts after one more character. The last of them ends before that character."""
    kept, taken = [stack[0]], set()
    for state, is_gap, joins in stack[1:]:
        # One in the same state as an older one would accept only when that one drops it.
        move = automaton.moves[state][column]
        own_move = DEAD if move in taken else move
        taken.add(move)
        if automaton.accepts[state][column]:
            return [*kept, _Attempt(own_move, is_gap=False, joins=False)]
        kept.append(_Attempt(own_move, is_gap, joins))
    while len(kept) > 1 and kept[-1].joins and kept[-1].state == DEAD:
        kept.pop()
    return kept


class _Steps(NamedTuple):
    """What texts of `length` characters do. Each table is by kind and state.

    Texts of one length that do the same in every state are of one kind, and share a column. GPT-2's
    pattern has 51 kinds of two characters, and 443 of four.
    """

    length: int
    moves: np.ndarray
    shifts: np.ndarray  # from the last end written before the text to the first that it leaves
    ends: np.ndarray  # as bits, the places in the text of the ends that it leaves

    def twice(self) -> "tuple[_Steps, Int32s]":
        """The steps of two texts in a row, and their kinds by the kinds of the two."""
        kinds, states = self.moves.shape
        first_shifts, first_ends = self.shifts[:, None], self.ends[:, None]
        moves, shifts, ends = (table[:, self.moves].swapaxes(0, 1) for table in self[1:])
        # The second text writes over all but these of the first one's ends.
        kept = _END_COUNTS[first_ends] - 1 + shifts
        ends = _FIRST_ENDS[first_ends, np.maximum(kept, 0)] | ends << self.length
        shifts = first_shifts + np.minimum(kept, 0)
        rows = np.concatenate([moves, shifts, ends], axis=2).reshape(kinds * kinds, 3 * states)
        numbers: dict[bytes, int] = {}
        spelled = np.ascontiguousarray(rows).view(f"V{rows[0].nbytes}").ravel().tolist()
        by_kinds = np.array([numbers.setdefault(row, len(numbers)) for row in spelled], np.int32)
        tables = np.frombuffer(b"".join(numbers), np.int16).reshape(-1, 3, states).swapaxes(0, 1)
        return _Steps(2 * self.length, *tables), by_kinds.reshape(kinds, kinds)

    def cells(self) -> np.ndarray:
        """The fields of each step, with its move in the spare one."""
        fields = self.shifts, _END_COUNTS[self.ends] - 1, 4 * self.ends, self.moves
        return np.stack(fields, axis=2).reshape(-1, STEP_FIELDS)


def one_pass_scanner(machine: OnePass, classes: Classes) -> OnePassScanner:
    """Laid out for the kernel, with steps that take four ASCII characters at once."""
    columns = classes.by_code_point()
    moves, shifts = np.array(machine.moves, np.int16).T, np.array(machine.shifts, np.int16).T
    singles = _Steps(1, moves, shifts, np.ones_like(moves))
    width, states = moves.shape
    cells, pair_kinds = singles.cells(), np.zeros(0, np.uint8)
    quad_columns = np.zeros(QUAD_COLUMNS, np.uint16).reshape(-1, MOST_PAIR_KINDS)
    if machine.joins is None and (found := _quads(singles, int(columns[:128].max()) + 1)):
        quads, pairs, by_pairs = found
        cells = np.concatenate([cells, quads.cells()])
        first = np.minimum(columns[:256], len(pairs) - 1)  # only ASCII is ever looked up
        pair_kinds = pairs[first, first[:128, None]].astype(np.uint8)
        quad_columns[: len(by_pairs), : len(by_pairs)] = (width + by_pairs) * states
    steps = np.zeros((CELLS, STEP_FIELDS), np.int16)
    steps[: len(cells)] = cells
    offsets = np.zeros(OFFSETS, np.int32).reshape(-1, 4)
    for ends, places in enumerate(_PLACES):
        offsets[ends, : len(places)] = places
    return OnePassScanner(
        columns,
        width - 1,
        states,
        np.pad(steps[:, -1].astype(np.uint16), (0, MOVES - CELLS)),
        steps.ravel(),
        offsets.ravel(),
        np.array(machine.joins or [], np.uint8).T.ravel(),
        pair_kinds.ravel(),
        quad_columns.ravel(),
    )


def _quads(singles: _Steps, ascii_classes: int) -> tuple[_Steps, Int32s, Int32s] | None:
    """With the kinds of pairs by class, and their own by pair. None if they are too many."""
    states = singles.moves.shape[1]
    if ascii_classes**2 * states > _MOST_COMBINED_CELLS:
        return None
    pairs, by_classes = _Steps(1, *(table[:ascii_classes] for table in singles[1:])).twice()
    kinds = len(pairs.moves)
    if kinds > MOST_PAIR_KINDS or kinds**2 * states > _MOST_COMBINED_CELLS:
        return None
    quads, by_pairs = pairs.twice()
    if singles.moves.size + quads.moves.size > CELLS:
        return None
    return quads, by_classes, by_pairs
