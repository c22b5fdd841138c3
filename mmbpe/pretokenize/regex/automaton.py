"""Turns a regex's tree into the deterministic automaton of one attempt to match it.

A state is the list of the NFA's states that a backtracking engine would still try, in its
order. When one of them reaches the end of the regex, those after it are dropped, so the last
position at which the attempt accepts is the end of the match that such an engine finds.

Whether an attempt accepts at a position is decided on seeing the character after it. That, and
remembering the character before, is what lookarounds of one character need.
"""

from typing import NamedTuple

from mmbpe.pretokenize.regex.classes import MOST_CLASSES, Classes
from mmbpe.pretokenize.regex.nfa import Nfa, TooComplex
from mmbpe.pretokenize.regex.syntax import Node

DEAD = 0

_MOST_STATES = 4_000
_MOST_REFINEMENTS = 32


class Automaton(NamedTuple):
    """Columns are classes. One more, `edge`, stands for what lies beyond either end of the text."""

    starts: list[int]  # by the column before the attempt
    moves: list[list[int]]  # by state and column
    accepts: list[list[bool]]  # by state and column: a match ends before this character

    @property
    def edge(self) -> int:
        return len(self.starts) - 1

    def sure_states(self) -> set[int]:
        """The states that accept, now or later, whatever comes."""
        sure = {state for state, accepts in enumerate(self.accepts) if accepts[self.edge]}
        while unsure := {
            state
            for state in sure
            for move, accepts in zip(self.moves[state], self.accepts[state], strict=True)
            if not accepts and move not in sure
        }:
            sure -= unsure
        return sure

    def has_gaps(self) -> bool:
        """Whether an attempt can end without having matched a character."""
        sure = self.sure_states()
        return any(move not in sure for start in self.starts for move in self.moves[start][:-1])


def build_automaton(tree: Node, classes: Classes) -> Automaton:
    automaton = determinized(tree, classes)
    # Accepting on the way to a sure match changes no result, since the last acceptance counts.
    # It spares the one-pass machine from following what would happen if the match failed.
    sure = automaton.sure_states()
    for moves, accepts in zip(automaton.moves, automaton.accepts, strict=True):
        accepts[:] = [now or move in sure for move, now in zip(moves, accepts, strict=True)]
    return _minimized(automaton)


def _stand_ins(tested: set[frozenset[int]], classes: Classes) -> list[int]:
    """For each column, the first that none of these tests tells from it."""
    first: dict[tuple[bool, ...], int] = {}
    columns = range(classes.count + 1)
    return [first.setdefault(tuple(c in members for members in tested), c) for c in columns]


def determinized(tree: Node, classes: Classes) -> Automaton:
    """An automaton that is DEAD just when a backtracking engine would read no further."""
    if classes.count > MOST_CLASSES:
        raise TooComplex("tells too many characters apart")
    try:
        nfa = Nfa(tree, classes)
    except RecursionError:
        raise TooComplex("is too large for an automaton") from None
    as_before = _stand_ins(nfa.tested_before, classes)
    as_after = _stand_ins(nfa.tested_after, classes)
    states: list[tuple[tuple[int, ...], int]] = [((), 0)]
    numbers = {states[DEAD]: DEAD}

    def number_of(threads: tuple[int, ...], before: int) -> int:
        state = (threads, as_before[before] if threads else 0)
        if state not in numbers:
            numbers[state] = len(states)
            states.append(state)
        return numbers[state]

    starts = [number_of((nfa.entry,), before) for before in range(len(as_before))]
    automaton = Automaton(starts, [], [])
    for threads, before in states:  # grows as it goes
        reached = {after: nfa.reach(threads, before, after) for after in set(as_after)}
        moves = []
        for column, after in enumerate(as_after):
            takers = reached[after][0]
            onward = [taker.onward[0] for taker in takers if taker.takes and column in taker.takes]
            moves.append(number_of(tuple(dict.fromkeys(onward)), column))
            nfa.spend(len(takers) + 1)
        automaton.moves.append(moves)
        automaton.accepts.append([reached[after][1] for after in as_after])
        if len(states) > _MOST_STATES:
            raise TooComplex("is too large for an automaton")
    return automaton


def _minimized(automaton: Automaton) -> Automaton:
    """Merge the states that behave alike. Those that can never accept become DEAD."""
    groups = _numbered([tuple(row) for row in automaton.accepts])
    for _ in range(_MOST_REFINEMENTS):
        rows = zip(groups, automaton.moves, strict=True)
        finer = _numbered([(own, *map(groups.__getitem__, row)) for own, row in rows])
        if finer == groups:
            break
        groups = finer
    else:
        return automaton  # a long count takes a round for each step, and has little to merge
    members = {group: state for state, group in enumerate(groups)}.values()
    return Automaton(
        [groups[state] for state in automaton.starts],
        [[groups[state] for state in automaton.moves[member]] for member in members],
        [automaton.accepts[member] for member in members],
    )


def _numbered(keys: list[tuple[int, ...]]) -> list[int]:
    numbers: dict[tuple[int, ...], int] = {}
    return [numbers.setdefault(key, len(numbers)) for key in keys]
