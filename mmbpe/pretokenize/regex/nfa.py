"""A regex as a nondeterministic automaton, whose choices keep a backtracking engine's order."""

from collections.abc import Callable
from typing import NamedTuple, TypeAlias

from mmbpe.pretokenize.regex.classes import Classes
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

_MOST_STATES = 5_000
_MOST_WORK = 2_000_000  # states and conditions visited: under a second
_WORK_OF_A_NODE = 10

# Whether a lookaround holds between a character of one class and a character of another.
_Condition: TypeAlias = Callable[[int, int], bool]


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
        if len(self.states) > _MOST_STATES:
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
