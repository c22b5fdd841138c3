"""Turns a regex's tree into the deterministic automaton of one attempt to match it.

A state is the list of places in the regex that a backtracking engine would still try, in its
order. When one of them reaches the end of the regex, those after it are dropped, so the last
position at which the attempt accepts is the end of the match that such an engine finds.

Whether an attempt accepts at a position is decided on seeing the character after it. That, and
remembering the character before, is what lookarounds of one character need.
"""

from collections.abc import Callable
from typing import NamedTuple, TypeAlias

from mmbpe.pretokenize.classes import MOST_CLASSES, Classes
from mmbpe.pretokenize.syntax import (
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

DEAD = 0

_MOST_PLACES = 5_000
_MOST_STATES = 4_000
_MOST_WORK = 1_000_000  # places visited while building: about a second

# Whether a lookaround holds between a character of one class and a character of another.
_Condition: TypeAlias = Callable[[int, int], bool]


class TooComplex(Exception):
    """No automaton of a reasonable size matches as the regex does. The message says why."""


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
    if classes.count > MOST_CLASSES:
        raise TooComplex("tells too many characters apart")
    automaton = _Places(tree, classes).determinized()
    # Accepting on the way to a sure match changes no result, since the last acceptance counts.
    # It spares the one-pass machine from following what would happen if the match failed.
    sure = automaton.sure_states()
    for moves, accepts in zip(automaton.moves, automaton.accepts, strict=True):
        accepts[:] = [now or move in sure for move, now in zip(moves, accepts, strict=True)]
    return _minimized(automaton)


class _Place(NamedTuple):
    """Takes a character of `takes` and goes on, or takes none and tries each of `onward`."""

    onward: list[int]
    takes: frozenset[int] | None = None
    condition: _Condition | None = None


_MATCHED = 0


class _Places:
    """The regex as a nondeterministic automaton."""

    def __init__(self, tree: Node, classes: Classes) -> None:
        self.classes = classes
        self.places = [_Place([])]
        self.work = 0
        # The sets of classes that a lookaround tests the character before, or the one after, for.
        self.tested_before: set[frozenset[int]] = set()
        self.tested_after: set[frozenset[int]] = set()
        self.entry = self._add(tree, _MATCHED)

    def _new(self, place: _Place) -> int:
        if len(self.places) > _MOST_PLACES:
            raise TooComplex("is too large for an automaton")
        self.places.append(place)
        return len(self.places) - 1

    def _add(self, node: Node, then: int) -> int:
        """Add places that match `node` and go on to `then`, and return the first."""
        match node:
            case OneOf(characters):
                return self._new(_Place([then], takes=self.classes.members[characters]))
            case Chain(parts):
                for part in reversed(parts):
                    then = self._add(part, then)
                return then
            case Choice(parts):
                return self._new(_Place([self._add(part, then) for part in parts]))
            case Repeat():
                return self._add_repeat(node, then)
            case Capture(body):
                return self._add(body, then)
            case Atomic(body):
                return self._add(body if then == _MATCHED else _without_choices(body), then)
            case Look():
                return self._new(_Place([then], condition=self._condition(node, behind=False)))
        raise TooComplex("has a backreference")

    def _add_repeat(self, node: Repeat, then: int) -> int:
        if node.most not in (0, 1) and widths(node.body)[0] == 0:
            raise TooComplex("repeats something that can be empty")
        order = -1 if node.lazy else 1
        if node.most is None:
            first = self._new(_Place([]))
            self.places[first].onward.extend([self._add(node.body, first), then][::order])
        else:
            first = then
            for _ in range(node.most - node.least):
                first = self._new(_Place([self._add(node.body, first), then][::order]))
        for _ in range(node.least):
            first = self._add(node.body, first)
        return first

    def _condition(self, node: Node, *, behind: bool) -> _Condition:
        """Whether `node` matches, ending here if `behind` and else starting here."""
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

    def _reach(
        self, threads: tuple[int, ...], before: int, after: int
    ) -> tuple[list[_Place], bool]:
        """The places that could take the next character, in order, and whether a match ends."""
        takers: list[_Place] = []
        seen, pending = set(), list(threads[::-1])
        while pending:
            number = pending.pop()
            if number == _MATCHED:
                return takers, True
            if number not in seen:
                seen.add(number)
                place = self.places[number]
                if place.takes is not None:
                    takers.append(place)
                elif place.condition is None or place.condition(before, after):
                    pending += place.onward[::-1]
        return takers, False

    def _stand_ins(self, tested: set[frozenset[int]]) -> list[int]:
        """For each column, the first that none of these tests tells from it."""
        first: dict[tuple[bool, ...], int] = {}
        columns = range(self.classes.count + 1)
        return [first.setdefault(tuple(c in members for members in tested), c) for c in columns]

    def determinized(self) -> Automaton:
        as_before, as_after = map(self._stand_ins, (self.tested_before, self.tested_after))
        states: list[tuple[tuple[int, ...], int]] = [((), 0)]
        numbers = {states[DEAD]: DEAD}

        def number_of(threads: tuple[int, ...], before: int) -> int:
            state = (threads, as_before[before] if threads else 0)
            if state not in numbers:
                numbers[state] = len(states)
                states.append(state)
            return numbers[state]

        starts = [number_of((self.entry,), before) for before in range(len(as_before))]
        automaton = Automaton(starts, [], [])
        for threads, before in states:  # grows as it goes
            reached = {after: self._reach(threads, before, after) for after in set(as_after)}
            moves = []
            for column, after in enumerate(as_after):
                takers = reached[after][0]
                onward = [onward[0] for onward, takes, _ in takers if takes and column in takes]
                moves.append(number_of(tuple(dict.fromkeys(onward)), column))
                self.work += len(takers) + 1
            automaton.moves.append(moves)
            automaton.accepts.append([reached[after][1] for after in as_after])
            if len(states) > _MOST_STATES or self.work > _MOST_WORK:
                raise TooComplex("is too large for an automaton")
        return automaton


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


def _minimized(automaton: Automaton) -> Automaton:
    """Merge the states that behave alike. Those that can never accept become DEAD."""
    groups = _numbered([tuple(row) for row in automaton.accepts])
    while True:
        rows = zip(groups, automaton.moves, strict=True)
        finer = _numbered([(own, *map(groups.__getitem__, row)) for own, row in rows])
        if finer == groups:
            break
        groups = finer
    members = {group: state for state, group in enumerate(groups)}.values()
    return Automaton(
        [groups[state] for state in automaton.starts],
        [[groups[state] for state in automaton.moves[member]] for member in members],
        [automaton.accepts[member] for member in members],
    )


def _numbered(keys: list[tuple[int, ...]]) -> list[int]:
    numbers: dict[tuple[int, ...], int] = {}
    return [numbers.setdefault(key, len(numbers)) for key in keys]
