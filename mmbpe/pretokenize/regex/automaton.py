"""Turns a regex's tree into the deterministic automaton of one attempt to match it.

A state is the list of the NFA's states that a backtracking engine would still try, in its
order. When one of them reaches the end of the regex, those after it are dropped, so the last
position at which the attempt accepts is the end of the match that such an engine finds.

Whether an attempt accepts at a position is decided on seeing the character after it. That, and
remembering the character before, is what lookarounds of one character need.
"""

from collections.abc import Callable, Iterable
from typing import NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from mmbpe.pretokenize.limits import MOST_REGEX_PARTS, require_within
from mmbpe.pretokenize.regex.syntax import (
    Atomic,
    Capture,
    Chain,
    Choice,
    Look,
    Node,
    OneOf,
    Repeat,
    chain,
    choice,
    walk,
    widths,
)
from mmbpe.pretokenize.unicode import CODE_POINTS, CharacterSet

MOST_CLASSES = 256  # the kernels keep a class in a byte
_CELLS_IN_A_PART = 100

_MOST_NFA_STATES = 5_000
_MOST_WORK = 2_000_000  # states and conditions visited: under a second
_WORK_OF_A_NODE = 10

# Whether a lookaround holds between a character of one class and a character of another.
_Condition: TypeAlias = Callable[[int, int], bool]

DEAD = 0

_MOST_STATES = 4_000
_MOST_REFINEMENTS = 32


class Classes:
    """Two code points share a class if each of the given sets holds both or neither."""

    def __init__(self, sets: Iterable[CharacterSet]) -> None:
        edges = {characters: np.array(characters, np.int32) for characters in sets}
        is_edge = {0, CODE_POINTS}.union(*edges)
        # Run r is the code points from run_bounds[r] up to run_bounds[r + 1].
        self.run_bounds = np.array(sorted(is_edge), np.int32)
        cells = len(self.run_bounds) * len(edges)
        require_within(MOST_REGEX_PARTS, cells // _CELLS_IN_A_PART, "A regex has {} parts")
        inside = np.zeros((len(self.run_bounds) - 1, len(edges) + 1), np.uint8)
        for column, own_edges in enumerate(edges.values()):
            inside[:, column] = np.searchsorted(own_edges, self.run_bounds[:-1], "right") % 2
        # Numbered as they first appear, so the classes of ASCII come first.
        numbers: dict[bytes, int] = {}
        rows = inside.view(f"V{inside.shape[1]}").ravel().tolist()
        self.run_classes = np.array([numbers.setdefault(row, len(numbers)) for row in rows])
        self.count = len(numbers)
        by_class = np.frombuffer(b"".join(numbers), np.uint8).reshape(self.count, -1)
        require_within(MOST_REGEX_PARTS, int(by_class.sum()), "A regex has {} parts")
        self.members = {
            characters: frozenset(np.flatnonzero(by_class[:, column]).tolist())
            for column, characters in enumerate(edges)
        }

    @classmethod
    def for_tree(cls, tree: Node) -> "Classes":
        return cls(node.characters for node in walk(tree) if isinstance(node, OneOf))

    def of(self, character: str) -> int:
        return int(self.run_classes[self.run_bounds.searchsorted(ord(character), "right") - 1])

    def examples(self) -> list[str]:
        """A character of each class."""
        first_runs = np.unique(self.run_classes, return_index=True)[1]
        return list(map(chr, self.run_bounds[first_runs].tolist()))

    def by_code_point(self) -> NDArray[np.uint8]:
        """The class of every code point, if there are at most MOST_CLASSES."""
        return np.repeat(self.run_classes.astype(np.uint8), np.diff(self.run_bounds))


class TooComplex(Exception):
    """No automaton of a reasonable size matches as the regex does. The message says why."""


class NfaState(NamedTuple):
    """Takes a character of `takes` and goes on, or takes none and tries each of `onward`."""

    onward: list[int]
    takes: frozenset[int] | None = None
    condition: _Condition | None = None
    work: int = 1  # of a visit


_MATCHED = 0


class Nfa:
    """A nondeterministic automaton, whose choices keep a backtracking engine's order."""

    def __init__(self, tree: Node, classes: Classes) -> None:
        self.classes = classes
        self.states = [NfaState([])]
        # The sets of classes that a lookaround tests the character before, or the one after, for.
        self.tested_before: set[frozenset[int]] = set()
        self.tested_after: set[frozenset[int]] = set()
        self._work = 0
        self.entry = self._add(tree, _MATCHED)

    def spend(self, work: int) -> None:
        self._work += work
        if self._work > _MOST_WORK:
            raise TooComplex("is too large for an automaton")

    def _new(self, state: NfaState) -> int:
        if len(self.states) > _MOST_NFA_STATES:
            raise TooComplex("is too large for an automaton")
        self.states.append(state)
        return len(self.states) - 1

    def _add(self, node: Node, then: int) -> int:
        """Add states that match `node` and go on to `then`, and return the first."""
        self.spend(_WORK_OF_A_NODE)
        match node:
            case OneOf(characters):
                return self._new(NfaState([then], takes=self.classes.members[characters]))
            case Chain(parts):
                for part in reversed(parts):
                    then = self._add(part, then)
                return then
            case Choice(parts):
                return self._new(NfaState([self._add(part, then) for part in parts]))
            case Repeat():
                return self._add_repeat(node, then)
            case Capture(body):
                return self._add(body, then)
            case Atomic(body):
                return self._add(body if then == _MATCHED else _without_choices(body), then)
            case Look():
                condition = self._condition(node, behind=False)
                return self._new(NfaState([then], None, condition, sum(1 for _ in walk(node))))
        raise TooComplex("has a backreference")

    def _add_repeat(self, node: Repeat, then: int) -> int:
        order = -1 if node.lazy else 1
        if node.most is None:
            first = self._new(NfaState([]))
            self.states[first].onward.extend([self._add_round(node, first, then), then][::order])
        else:
            first = then
            for _ in range(node.most - node.least):
                first = self._new(NfaState([self._add_round(node, first, then), then][::order]))
        for _ in range(node.least):
            first = self._add_round(node, first, then)
        return first

    def _add_round(self, node: Repeat, again: int, then: int) -> int:
        """One round of a repeat. As in Oniguruma, a round that takes nothing is the last."""
        first = self._add(node.body, again)
        if widths(node.body)[0] > 0:
            return first
        # Until it takes a character, the round goes through copies that lead out of the repeat.
        copies = {again: then}

        def copy(number: int) -> int:
            if number not in copies:
                state = self.states[number]
                if state.takes is not None:
                    return number
                copies[number] = self._new(state._replace(onward=list(map(copy, state.onward))))
            return copies[number]

        return copy(first)

    def _condition(self, node: Node, *, behind: bool) -> _Condition:
        """Whether `node` matches, ending here if `behind` and else starting here."""
        self.spend(_WORK_OF_A_NODE)
        match node:
            case OneOf(characters):
                members = self.classes.members[characters]
                (self.tested_before if behind else self.tested_after).add(members)
                return lambda before, after: (before if behind else after) in members
            case Look(body, looks_behind, negated):
                inner = self._condition(body, behind=looks_behind)
                return lambda before, after: inner(before, after) != negated
            case Choice(parts):
                options = [self._condition(part, behind=behind) for part in parts]
                return lambda before, after: any(holds(before, after) for holds in options)
            case Chain(parts) if not any(
                widths(p)[1] for p in (parts[1:] if behind else parts[:-1])
            ):
                needs = [self._condition(part, behind=behind) for part in parts]
                return lambda before, after: all(holds(before, after) for holds in needs)
            case Repeat(_, 0):
                return lambda before, after: True
            case Capture(body) | Repeat(body, 1):
                return self._condition(body, behind=behind)
        raise TooComplex("looks further than one character ahead or behind")

    def reach(
        self, threads: tuple[int, ...], before: int, after: int
    ) -> tuple[list[NfaState], bool]:
        """The states that could take the next character, in order, and whether a match ends."""
        takers: list[NfaState] = []
        seen, pending = set(), list(threads[::-1])
        while pending:
            number = pending.pop()
            if number == _MATCHED:
                return takers, True
            if number not in seen:
                seen.add(number)
                state = self.states[number]
                self.spend(state.work)
                if state.takes is not None:
                    takers.append(state)
                elif state.condition is None or state.condition(before, after):
                    pending += state.onward[::-1]
        return takers, False


def _without_choices(node: Node) -> Node:
    """What matches as (?>node) does, with no atomic group: a++ gives a+(?!a)."""
    if not any(isinstance(part, Choice | Repeat) for part in walk(node)):
        return node
    if not (isinstance(node, Repeat) and isinstance(node.body, OneOf)):
        raise TooComplex("has an atomic group or a possessive quantifier over more than a class")
    body, least, most = node.body, node.least, node.most
    if node.lazy or least == most:
        return Repeat(body, least, least)
    no_more = Look(body, negated=True)
    if most is None:
        return chain(node, no_more)
    return choice(Repeat(body, most, most), chain(Repeat(body, least, most - 1), no_more))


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
