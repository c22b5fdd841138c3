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

from mmbpe.kernels.one_pass_scan import DEEPEST_STACK
from mmbpe.pretokenize.regex.automaton import DEAD, Automaton

_MOST_CELLS = 20_000  # well within the kernel's `CELLS`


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
