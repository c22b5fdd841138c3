"""Splits by a regex that no automaton expresses, through the `regex` package.

That package follows another version of Unicode, so it is given no class by name. And it tests a
class one range at a time, so the text is first recoded to make each of our classes one range.
"""

from collections.abc import Iterator
from itertools import count, pairwise

import numpy as np
import regex

from mmbpe.pretokenize import unicode
from mmbpe.pretokenize.regex import syntax
from mmbpe.pretokenize.regex.classes import Classes
from mmbpe.runtime.arrays import Int32s, bounds_of


class Backtracker:
    def __init__(self, tree: syntax.Node, classes: Classes) -> None:
        self._classes = classes
        order = np.argsort(classes.run_classes, kind="stable")
        if any(isinstance(n, syntax.Backreference) and n.ignore_case for n in syntax.walk(tree)):
            order.sort()  # only the real characters have cases
        self._run_lengths = np.diff(classes.run_bounds)
        self._new_starts = np.empty(len(order), np.int32)
        self._new_starts[order] = bounds_of(self._run_lengths[order], np.int32)[:-1]
        self._rounds = count()
        self._regex = regex.compile(self._spell(tree), regex.V0)

    def _spell(self, node: syntax.Node) -> str:
        match node:
            case syntax.OneOf(characters):
                runs = np.isin(self._classes.run_classes, list(self._classes.members[characters]))
                starts = self._new_starts[runs]
                ends = starts + self._run_lengths[runs]
                recoded = unicode.union(*zip(starts.tolist(), ends.tolist(), strict=True))
                members = [
                    rf"\U{low:08x}-\U{high - 1:08x}" for low, high in unicode.ranges(recoded)
                ]
                return f"[{''.join(members)}]" if members else "(?!)"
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

    def _word_ends(self, text: str) -> Iterator[int]:
        done = at = 0
        while at < len(text) and (found := self._regex.search(text, at)):
            start, end = found.span()
            if start > done:
                yield start
            if end > start:
                yield end
            done = end
            # After an empty match Oniguruma moves on, where Python would try for a longer one.
            at = max(end, start + 1)
        if done < len(text):
            yield len(text)

    def match_spans(self, text: str) -> Iterator[tuple[int, int]]:
        """Where each match starts and ends, in characters. `split` does not tell them from gaps."""
        recoded, _ = self._recode(text.encode())
        return (match.span() for match in self._regex.finditer(recoded))

    def split(self, data: bytes, bounds: Int32s) -> tuple[Int32s, Int32s]:
        text, positions = self._recode(data)
        text_bounds = np.searchsorted(positions, bounds).tolist()
        ends = [
            start + end
            for start, stop in pairwise(text_bounds)
            for end in self._word_ends(text[start:stop])
        ]
        is_bound = np.zeros(len(data) + 1, np.bool_)
        is_bound[positions[ends]] = True
        is_bound[: bounds[0]] = is_bound[bounds[-1] :] = False
        is_bound[bounds] = True
        words = np.flatnonzero(is_bound).astype(np.int32)
        return words, np.searchsorted(words, bounds).astype(np.int32)
