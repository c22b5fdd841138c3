"""Turns the automaton of one attempt into a machine that splits a text without ever going back.

When an attempt accepts but could still match more, nobody knows yet where the next word begins.
So the machine runs a stack of attempts at once: the oldest that is alive, the one that began
where that last accepted, and so on. When one accepts, those after it are dropped and a new one
begins. The newest always accepts: if it has matched nothing, it takes its one character as a gap.

Every attempt on the stack but the newest has a tentative end, and these lie on top of the
output. So each character writes exactly one end, at a known distance from the last one written.
"""

from typing import NamedTuple, TypeAlias

from mmbpe.kernels.scan import GAP, MATCH, NEW_GAP
from mmbpe.pretokenize.automaton import DEAD, Automaton

_DEEPEST_STACK = 24
_MOST_CELLS = 30_000

# The attempts' states, oldest first, and what the newest one's character is if nothing matches it.
_Stack: TypeAlias = tuple[tuple[int, ...], int]


class OnePass(NamedTuple):
    """Each list is by state, then column, flattened. State 0 is the start of a text."""

    moves: list[int]
    shifts: list[int]  # from the index of the last end written to the index of this one
    kinds: list[int]  # of the word that ends before this character


def build_one_pass(automaton: Automaton) -> OnePass | None:
    r"""None if the stack has no small bound, as for <[^>]+>|\w+, where > may come at any time."""
    starts, moves, accepts = automaton
    columns = range(len(starts))
    machine = OnePass([], [], [])
    # With the state in which the next attempt would start.
    states: list[tuple[_Stack, int]] = [(((), MATCH), starts[automaton.edge])]
    numbers = {states[0]: 0}
    for (attempts, unmatched), start in states:  # grows as it goes
        for column in columns:
            kept, kind = [], MATCH
            for attempt in attempts:
                # One in the same state as an older one would accept only when that drops it.
                move = moves[attempt][column]
                kept.append(DEAD if move in kept else move)
                if accepts[attempt][column]:
                    break
            else:
                kind = unmatched
            machine.shifts.append(1 - len(attempts) + len(kept) if attempts else 0)
            machine.kinds.append(kind)
            while kept and kept[0] == DEAD:
                del kept[0]
            kept.append(moves[start][column])
            state = (tuple(kept), NEW_GAP if accepts[start][column] else GAP), starts[column]
            if column == automaton.edge:
                state = states[0]
            if state not in numbers:
                numbers[state] = len(states)
                states.append(state)
            machine.moves.append(numbers[state])
        if len(attempts) > _DEEPEST_STACK or len(states) * len(columns) > _MOST_CELLS:
            return None
    return machine
