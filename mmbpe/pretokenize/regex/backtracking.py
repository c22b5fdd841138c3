"""Splits by a regex that no automaton expresses, through the `regex` package.

That package follows another version of Unicode, so it is given no class by name. And it tests a
class one range at a time, so the text is first recoded to make each of our classes one range.
"""

import time
from collections.abc import Callable, Iterator
from functools import cache, cached_property
from itertools import count, pairwise

import numpy as np
import regex

from mmbpe.pretokenize import unicode
from mmbpe.pretokenize.regex import syntax
from mmbpe.pretokenize.regex.automaton import Classes
from mmbpe.pretokenize.regex.cursor import BadPattern
from mmbpe.runtime.arrays import Int32s, bounds_of

# A timeout only interrupts. Its clock counts other threads too, and on Windows even sleep.
_SECONDS_A_TURN = 0.25
_WINDOW = 256
_SHOWN = 60

# In seconds of this thread's CPU time, which leaves out sleep, suspension and others' work.
_GRACE = 2.0
_PER_CHARACTER_PASSED = 30e-6  # a hundred times what an ordinary regex takes
_PER_CHARACTER_AND_NODE = 0.1e-6
_PER_CHARACTER_AHEAD = 2e-6  # one attempt may read all the rest, and be started over
_SECONDS_BETWEEN_CHECKS = 0.1
_YARDSTICK_ADDITIONS, _YARDSTICK_SECONDS = 10**6, 0.025


class WorkAllowance:
    """How much work a regex may do, which is in proportion to the text that it passes.

    For one batch, in one thread. Quick text saves up nothing, so a stall shows at once.
    """

    def __init__(self) -> None:
        self._debt = self._earned = 0.0
        self._cpu_time: float | None = None
        self._next_check = time.monotonic() + _SECONDS_BETWEEN_CHECKS

    def earn(self, characters: int, nodes: int) -> None:
        """A regex with so many nodes in its tree has passed so many characters."""
        self._earned += characters * (_PER_CHARACTER_PASSED + nodes * _PER_CHARACTER_AND_NODE)

    def is_spent(self, characters_ahead: int) -> bool:
        if time.monotonic() < self._next_check:  # the CPU's clock costs a system call
            return False
        before, self._cpu_time = self._cpu_time, time.thread_time()
        if before is not None:
            self._debt = max(0, self._debt + (self._cpu_time - before) / _slowness() - self._earned)
        self._earned = 0
        self._next_check = time.monotonic() + _SECONDS_BETWEEN_CHECKS
        return self._debt > _GRACE + characters_ahead * _PER_CHARACTER_AHEAD


@cache
def _slowness() -> float:
    """How many times slower this machine is than one that the limits were chosen for."""
    started = time.thread_time()
    sum(range(_YARDSTICK_ADDITIONS))
    return max(1, (time.thread_time() - started) / _YARDSTICK_SECONDS)


class Backtracker:
    def __init__(self, source: str, tree: syntax.Node, classes: Classes) -> None:
        self._source = source
        self._nodes = sum(1 for _ in syntax.walk(tree))
        self._classes = classes
        order = np.argsort(classes.run_classes, kind="stable")
        if any(isinstance(n, syntax.Backreference) and n.ignore_case for n in syntax.walk(tree)):
            order.sort()  # only the real characters have cases
        self._run_lengths = np.diff(classes.run_bounds)
        self._new_starts = np.empty(len(order), np.int32)
        self._new_starts[order] = bounds_of(self._run_lengths[order], np.int32)[:-1]
        self._rounds = count()
        self._spelled = {each: self._spell_set(each) for each in classes.members}
        self._regex = regex.compile(self._spell(tree), regex.V0)

    def _spell_set(self, characters: unicode.CharacterSet) -> str:
        runs = np.isin(self._classes.run_classes, list(self._classes.members[characters]))
        starts = self._new_starts[runs]
        ends = starts + self._run_lengths[runs]
        recoded = unicode.union(*zip(starts.tolist(), ends.tolist(), strict=True))
        members = [rf"\U{low:08x}-\U{high - 1:08x}" for low, high in unicode.ranges(recoded)]
        return f"[{''.join(members)}]" if members else "(?!)"

    def _spell(self, node: syntax.Node) -> str:
        match node:
            case syntax.OneOf(characters):
                return self._spelled[characters]
            case syntax.Chain(parts):
                return "".join(map(self._spell, parts))
            case syntax.Choice(parts):
                return f"(?:{'|'.join(map(self._spell, parts))})"
            case syntax.Repeat(body, least, most, lazy) if least > 1 and not syntax.widths(body)[0]:
                # To Oniguruma a round that takes nothing is the last, even of those required.
                name = f"round{next(self._rounds)}"
                was_empty = f"(?s:.*+)(?P={name})"
                rest = self._spell(syntax.Repeat(body, least - 1, most and most - 1, lazy))
                return f"(?P<{name}>{self._spell(body)})(?:(?={was_empty})|(?!{was_empty}){rest})"
            case syntax.Repeat(body, least, most, lazy):
                limit = "" if most is None else most
                return f"(?:{self._spell(body)}){{{least},{limit}}}{'?' * lazy}"
            case syntax.Atomic(body):
                return f"(?>{self._spell(body)})"
            case syntax.Look(body, behind, negated):
                return f"(?{'<' * behind}{'!' if negated else '='}{self._spell(body)})"
            case syntax.Capture(body, number):
                return f"(?P<g{number}>{self._spell(body)})"
            case syntax.Backreference(number, ignore_case):
                return f"(?{'i' * ignore_case}:(?P=g{number}))"

    def _recode(self, data: bytes) -> tuple[str, Int32s]:
        """The recoded text, and the position in `data` of each character and of the end."""
        text = data.decode("utf-8", "surrogateescape")
        codes = np.frombuffer(text.encode("utf-32-le", "surrogatepass"), "<i4")
        sizes = np.ones(len(codes), np.uint8) + (codes > 0x7F) + (codes > 0x7FF) + (codes > 0xFFFF)
        sizes[(codes >= 0xDC80) & (codes <= 0xDCFF)] = 1  # a byte of invalid UTF-8
        shifts = self._new_starts - self._classes.run_bounds[:-1]
        codes = codes + shifts[np.searchsorted(self._classes.run_bounds, codes, "right") - 1]
        recoded = codes.astype("<i4").tobytes().decode("utf-32-le", "surrogatepass")
        return recoded, bounds_of(sizes, np.int32)

    def _original(self, recoded: str) -> str:
        codes = np.array([*map(ord, recoded)], np.int32)
        order = np.argsort(self._new_starts)
        runs = order[np.searchsorted(self._new_starts[order], codes, "right") - 1]
        return "".join(map(chr, codes - self._new_starts[runs] + self._classes.run_bounds[runs]))

    def _matches(self, text: str, allowance: WorkAllowance) -> Iterator[tuple[int, int]]:
        """The engine is stopped now and then, to see whether it gets on."""
        at = 0
        while at < len(text):
            before = at
            try:
                for found in self._regex.finditer(text, at, timeout=_SECONDS_A_TURN):
                    start, at = span = found.span()
                    yield span
                    if at == start:  # Oniguruma moves on, where Python would try for a longer one
                        at += 1
                        break
                else:
                    at = len(text)
            except TimeoutError:
                if at == before:
                    if late := self._next_match(text, at, allowance):
                        yield late
                    at = before = max(late[1], late[0] + 1) if late else len(text)
            self._account(allowance, at - before, text, at if at < len(text) else before)

    def _next_match(
        self, text: str, start: int, allowance: WorkAllowance
    ) -> tuple[int, int] | None:
        """Searches a window at a time, which tells a long gap from an attempt that never ends."""
        at, seconds = start, _SECONDS_A_TURN
        while at < len(text):
            try:
                found = self._in_window.match(text, at, timeout=seconds)
            except TimeoutError:
                self._account(allowance, 0, text, at)
                seconds *= 2
                continue
            self._account(allowance, found.end() - at if found else _WINDOW, text, at)
            if found:
                return found.start(1), found.end(1)
            at += _WINDOW
        return None

    @cached_property
    def _in_window(self) -> "regex.Pattern[str]":
        return regex.compile(f"(?s:.){{0,{_WINDOW - 1}}}?({self._regex.pattern})", regex.V0)

    def _account(self, allowance: WorkAllowance, passed: int, text: str, at: int) -> None:
        allowance.earn(passed, self._nodes)
        if allowance.is_spent(len(text) - at):
            raise BadPattern(
                f"The regex {self._source[:_SHOWN]!r} backtracks too much on the text from "
                f"{self._original(text[at : at + _SHOWN])!r} on. Rewrite it so that a text can "
                "match in only one way, or make its repeats possessive (++) or bounded."
            )

    def _word_ends(self, text: str, allowance: WorkAllowance) -> Iterator[int]:
        done = 0
        for start, end in self._matches(text, allowance):
            if start > done:
                yield start
            if end > start:
                yield end
            done = end
        if done < len(text):
            yield len(text)

    def match_spans(self, text: str) -> Iterator[tuple[int, int]]:
        """Where each match starts and ends, in characters. `split` does not tell them from gaps."""
        return self._matches(self._recode(text.encode())[0], WorkAllowance())

    def replacing(self, new: str) -> Callable[[str], str]:
        """Replaces each match in a text by `new`. The texts share one allowance of work."""
        allowance = WorkAllowance()

        def replace(text: str) -> str:
            spans = self._matches(self._recode(text.encode())[0], allowance)
            edges = [0, *(edge for span in spans for edge in span)]
            gaps = zip(edges[::2], [*edges[1::2], len(text)], strict=True)
            return new.join(text[start:end] for start, end in gaps)

        return replace

    def split(self, data: bytes, bounds: Int32s) -> tuple[Int32s, Int32s]:
        text, positions = self._recode(data)
        text_bounds = np.searchsorted(positions, bounds).tolist()
        allowance = WorkAllowance()
        ends = [
            start + end
            for start, stop in pairwise(text_bounds)
            for end in self._word_ends(text[start:stop], allowance)
        ]
        is_bound = np.zeros(len(data) + 1, np.bool_)
        is_bound[positions[ends]] = True
        is_bound[: bounds[0]] = is_bound[bounds[-1] :] = False
        is_bound[bounds] = True
        words = np.flatnonzero(is_bound).astype(np.int32)
        return words, np.searchsorted(words, bounds).astype(np.int32)
