"""Finds where a long document can be cut in two without changing its words."""

from dataclasses import replace
from functools import cached_property

import numpy as np

from mmbpe.kernels.seam_search import SeamSearch
from mmbpe.pretokenize import unicode
from mmbpe.pretokenize.regex.classes import MOST_CLASSES, Classes
from mmbpe.pretokenize.regex.pattern import Pattern, compiled
from mmbpe.pretokenize.rules import MarkSpaces, Split, SplitAtWhitespace, acts_on_the_start
from mmbpe.pretokenize.seams import SeamProver, seam_at, steps_allow
from mmbpe.pretokenize.splitter import Splitter
from mmbpe.runtime.arrays import Int32s
from mmbpe.runtime.pickling import PickledWithoutCaches

_MOST_SEAMS_TRIED = 100
_MOST_BOUNDS_OFFERED = 256
_MOST_BOUNDS_CHECKED = 8  # each check splits the text again
_MOST_SPECIAL_TOKENS = 16  # and so does each special token that occurs in it


class Cutter(PickledWithoutCaches):
    """Its cuts hold whichever special tokens are allowed.

    The part after a cut must be split as `continued`. With `needs_parts_in_order`, one worker must
    get all the parts of a document.
    """

    def __init__(self, splitter: Splitter, *, needs_parts_in_order: bool = False) -> None:
        self.needs_parts_in_order = needs_parts_in_order
        self.splitter = splitter
        self.rules = splitter.rules

    def cut_within(self, window: bytes) -> int | None:
        """A late position that is safe whatever lies outside `window`, or None.

        The window is any stretch of a document, and may begin or end inside a character.
        Another worker may get what follows it.
        """
        return None if self.needs_parts_in_order else self.last_seam(window)

    def last_seam(self, text: bytes) -> int | None:
        """As `cut_within`, for parts that stay with one worker."""
        if self._search is None:
            return None
        before = len(text)
        for tries in range(_MOST_SEAMS_TRIED):
            at = self._search.last_seam(text, before)
            if not at:
                break
            if self.prover.allows(seam_at(text, at)):
                return at
            before = at - _stride(tries)
        return None

    def last_cut(self, text: bytes) -> int | None:
        """A late safe position in `text`, which begins at a document's start or at a cut.

        Knowing the start, this also cuts where the words depend on it, as in a run of digits
        that is taken three at a time.
        """
        if cut := self.last_seam(text):
            return cut
        if any(map(acts_on_the_start, self.rules.normalizers)):
            return None  # it is not known which of the two starts this is
        for index, step in enumerate(self.rules.steps):
            if isinstance(step, Split) and (cut := self._settled_cut(text, index, step)):
                return cut
        return None

    @cached_property
    def prover(self) -> SeamProver:
        return SeamProver(self.rules)

    @cached_property
    def _search(self) -> SeamSearch | None:
        """Finds the seams that the steps allow. Normalizers and added tokens may still object."""
        sets = []
        for step in self.rules.steps:
            if isinstance(step, MarkSpaces):
                sets += [unicode.set_of(" "), unicode.set_of(step.mark)]
            elif isinstance(step, SplitAtWhitespace):
                sets.append(unicode.property_set("White_Space"))
            elif isinstance(step, Split):
                sets += compiled(step.pattern).classes.members
        classes = Classes(sets)
        if classes.count > MOST_CLASSES:
            return None
        examples, steps = classes.examples(), self.rules.steps
        allowed = [steps_allow(steps, left, right, None) for left in examples for right in examples]
        return SeamSearch(classes.by_code_point(), classes.count, np.array(allowed, np.uint8))

    def _settled_cut(self, text: bytes, index: int, step: Split) -> int | None:
        """A bound of this step's words that nothing after `text` can move.

        The text is first ended at a seam that all before the step allows. The last piece that the
        step is then given is how a true piece begins.
        """
        end = len(text)
        for tries in range(_MOST_SEAMS_TRIED):
            end -= 1 + _stride(tries)
            while end > 0 and 0x80 <= text[end] < 0xC0:
                end -= 1
            if end <= 0:
                return None
            if self.prover.allows(seam_at(text, end), parted_by=index):
                break
        else:
            return None
        known = text[:end]
        earlier = Splitter(replace(self.rules, steps=self.rules.steps[:index]))
        choices = self._choices_of_special(earlier, known)
        pieces = {
            choice: _OpenPiece(compiled(step.pattern), _last_piece(earlier, known, choice))
            for choice in choices
        }
        offers = [piece.offers() for piece in pieces.values()]
        checked = 0
        # Normalizing mostly keeps the number of characters, so that is how to guess the position.
        for characters in sorted(set(offers[0]).intersection(*offers) if offers else ()):
            cut = _before_last(known, characters)
            if not cut or not self.prover.allows(seam_at(text, cut), parted_by=index):
                continue
            if all(
                piece.is_cut_before(_last_piece(earlier, known[cut:], choice, only=True))
                for choice, piece in pieces.items()
            ):
                return cut
            if (checked := checked + 1) == _MOST_BOUNDS_CHECKED:
                break
        return None

    def _choices_of_special(self, splitter: Splitter, text: bytes) -> list[bool | frozenset[str]]:
        """Values of `allow_special` that give every last piece there can be; none if too many."""
        found = np.unique(splitter.split(text, _whole(text), True).run_tokens).tolist()
        tokens = [self.rules.added_tokens[index] for index in found if index >= 0]
        alone = [frozenset([token.content]) for token in tokens if token.special]
        if len(alone) > _MOST_SPECIAL_TOKENS:
            return []
        return [False, True, *alone] if alone else [False]


class _OpenPiece:
    """The beginning of a piece that a pattern is to split."""

    def __init__(self, pattern: Pattern, data: bytes) -> None:
        self._pattern, self._data = pattern, data
        bounds = self._bounds_of(data)
        self._bounds = bounds[: bounds.searchsorted(np.int32(pattern.settled(data)))]
        # From this many bytes past a cut, no lookbehind sees it.
        self._shadow = 4 * pattern.reach_behind

    def _bounds_of(self, data: bytes) -> Int32s:
        return self._pattern.split(data, _whole(data))[0]

    def offers(self) -> list[int]:
        """The last settled bounds, as numbers of characters from the end."""
        offers, end, characters = [], len(self._data), 0
        for bound in self._bounds[:0:-1][:_MOST_BOUNDS_OFFERED].tolist():
            characters += len(self._data[bound:end].decode())
            end = bound
            if bound + self._shadow <= self._bounds[-1]:
                offers.append(characters)
        return offers

    def is_cut_before(self, tail: bytes) -> bool:
        """Whether `tail` ends the piece, and a cut before it changes no word, now or later."""
        cut = len(self._data) - len(tail)
        if not (tail and self._data.endswith(tail) and cut + self._shadow <= self._bounds[-1]):
            return False
        right = self._bounds_of(tail)
        right = right[right < self._pattern.settled(tail)] + cut
        left = self._bounds_of(self._data[:cut])
        # If both begin an attempt at the last settled bound, they agree from there on.
        return len(right) > 0 and np.array_equal(np.concatenate([left, right[1:]]), self._bounds)


def _whole(data: bytes) -> Int32s:
    return np.array([0, len(data)], np.int32)


def _last_piece(
    splitter: Splitter, text: bytes, allow_special: bool | frozenset[str], *, only: bool = False
) -> bytes:
    """The last word of `text`; with `only`, nothing unless it is all that `text` splits into."""
    words = splitter.split(text, _whole(text), allow_special)
    if len(words.bounds) < 2 or (only and (len(words.bounds) > 2 or len(words.run_ends) > 1)):
        return b""
    return words.data[words.bounds[-2] :]


def _before_last(text: bytes, characters: int) -> int:
    """Where the last so many characters begin."""
    tail = text[-4 * characters :].decode(errors="ignore")[-characters:]
    return len(text) - len(tail.encode())


def _stride(tries: int) -> int:
    """How many bytes to pass over after so many refusals: none at first, then ever more."""
    return int(1.15**tries) // 16
