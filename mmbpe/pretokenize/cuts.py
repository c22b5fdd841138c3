"""Finds where a long document can be cut in two without changing its words.

A cut is proved from the few characters around it. Each part of the rules is asked in turn: added
tokens, normalizers, then the steps. All that is known of the text is a `Seam`; a proof holds
whatever lies beyond it, and whichever special tokens are allowed. Where an added token borders on
the seam, the text is parted there in any case.
"""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import cached_property, lru_cache
from itertools import pairwise
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from mmbpe.kernels.seam_search import SeamSearch
from mmbpe.pretokenize import unicode
from mmbpe.pretokenize.normalizers import class_mask, later_bytes, normalize_texts, token_spellings
from mmbpe.pretokenize.regex.automaton import DEAD, MOST_CLASSES, Automaton, Classes
from mmbpe.pretokenize.regex.pattern import Pattern, compiled
from mmbpe.pretokenize.rules import (
    TRIM_END,
    TRIM_START,
    AddedToken,
    CharacterMap,
    MarkSpaces,
    Normalizer,
    Prepend,
    Replace,
    Split,
    SplitAtWhitespace,
    SplitByteNames,
    SplitRules,
    Step,
    Transform,
    acts_on_the_start,
)
from mmbpe.pretokenize.splitter import Splitter
from mmbpe.runtime.arrays import Int32s
from mmbpe.runtime.pickling import PickledWithoutCaches

_SEAM_BYTES = 128  # what a proof sees on each side
_NORMALIZED_CHARACTERS = 12  # on each side; every normalizer costs one
_HANGUL_VOWELS_AND_TAILS = (0x1160, 0x1200)

_MOST_SEAMS_TRIED = 100
_MOST_BOUNDS_OFFERED = 256
_MOST_BOUNDS_CHECKED = 8  # each check splits the text again
_MOST_SPECIAL_TOKENS = 16  # and so does each special token that occurs in it


class Seam(NamedTuple):
    """What is known of the text on each side of a position."""

    left: str
    right: str


def seam_at(text: bytes, at: int) -> Seam:
    left, right = text[max(0, at - _SEAM_BYTES) : at], text[at : at + _SEAM_BYTES]
    return Seam(left.decode(errors="ignore"), right.decode(errors="ignore"))  # parts of characters


class _PairProofs(NamedTuple):
    """By the classes of the characters before and after a position."""

    independent: NDArray[np.bool_]  # a cut changes no match, though it may part a gap
    parted: NDArray[np.bool_]  # and a word surely ends here


def _prove_pairs(automaton: Automaton) -> _PairProofs:
    starts, moves, accepts = map(np.array, automaton)
    edge = automaton.edge
    # After the right character an attempt is dead, and it made of it what it makes of the end.
    ends_alike = (moves == DEAD) & (accepts == accepts[:, edge:])
    independent = np.array([ends_alike[after_left].all(axis=0) for after_left in moves.T])
    # And a new attempt makes of the left character what it makes of the start.
    independent &= (moves[starts] == moves[starts[edge]]) & (
        accepts[starts] == accepts[starts[edge]]
    )
    right_matches = accepts[starts] | np.isin(moves[starts], list(automaton.sure_states()))
    left_matches = accepts[moves[np.unique(starts)]].all(axis=0)
    return _PairProofs(independent, independent & (left_matches | right_matches))


@lru_cache(maxsize=32)
def _pair_proofs(source: str) -> _PairProofs | None:
    automaton = compiled(source).automaton
    return _prove_pairs(automaton) if automaton else None


def _proven(source: str, left: str, right: str) -> tuple[bool, bool]:
    """Whether a regex is independent between two characters, and whether it parts them."""
    proofs, classes = _pair_proofs(source), compiled(source).classes
    pair = classes.of(left), classes.of(right)
    return (proofs.independent[pair], proofs.parted[pair]) if proofs else (False, False)


def _steps_allow(steps: Sequence[Step], left: str, right: str, parted_by: int | None) -> bool:
    """Whether the steps make the same words if the text is cut between two characters.

    `parted_by` is the index of a step that the caller will show to end a word there.
    """
    parted = False
    for index, step in enumerate(steps):
        if isinstance(step, MarkSpaces):
            left, right = (step.mark if side == " " else side for side in (left, right))
            gains_prefix = step.prefix == "first" or (step.prefix == "always" and not parted)
            if gains_prefix and right != step.mark:
                return False
            right = step.mark if step.prefix == "always" else right
        elif index == parted_by:
            parted = True
        elif isinstance(step, SplitAtWhitespace):
            parted = parted or _is_space(left) or _is_space(right)
        elif isinstance(step, SplitByteNames):
            if not parted:
                return False
        elif not parted:
            independent, parted = _proven(step.pattern, left, right)
            if not independent:
                return False
    return parted


class SeamProver:
    def __init__(self, rules: SplitRules) -> None:
        self._rules = rules
        tokens = rules.added_tokens
        splits = not all(isinstance(step, MarkSpaces) for step in rules.steps)
        if not splits or any(map(acts_on_the_start, rules.normalizers)):
            # What follows a token is a new start, and what follows a cut is none: keep them apart.
            tokens = tuple(replace(token, single_word=True) for token in tokens)
        self._raw_tokens, self._normalized_tokens = (
            _TokenReach((t, text.decode()) for t, text in zip(tokens, texts, strict=True) if text)
            for texts in token_spellings(rules)
        )

    def allows(self, seam: Seam, parted_by: int | None = None) -> bool:
        """Whether a cut here leaves the words as they are. See `_steps_allow` for `parted_by`."""
        pair = self.meeting(seam)
        return pair is not None and _steps_allow(self._rules.steps, *pair, parted_by)

    def meeting(self, seam: Seam) -> tuple[str, str] | None:
        """The characters that the steps get on each side, if all before them allows a cut."""
        if not all(seam) or self._raw_tokens.may_cross(seam):
            return None
        for normalizer in self._rules.normalizers:
            seam = _normalized(normalizer, seam)
            if not all(seam):
                return None
        return None if self._normalized_tokens.may_cross(seam) else (seam.left[-1], seam.right[0])


class _TokenReach:
    """Where an added token, the whitespace it strips or the neighbours it checks could lie."""

    def __init__(self, tokens: Iterable[tuple[AddedToken, str]]) -> None:
        self._breaks: dict[str, list[tuple[str, int]]] = {}  # by the two characters at the break
        self._looking_left: list[tuple[AddedToken, str]] = []
        self._looking_right: list[tuple[AddedToken, str]] = []
        for token, text in tokens:
            for at in range(1, len(text)):
                self._breaks.setdefault(text[at - 1 : at + 1], []).append((text, at))
            if token.lstrip or token.single_word:
                self._looking_left.append((token, text))
            if token.rstrip or token.single_word:
                self._looking_right.append((token, text))

    def may_cross(self, seam: Seam) -> bool:
        left, right = seam

        def may_end_left(text: str) -> bool:
            return left.endswith(text[-len(left) :])

        def may_begin_right(text: str) -> bool:
            return right.startswith(text[: len(right)])

        for text, at in self._breaks.get(left[-1] + right[0], ()):
            if may_end_left(text[:at]) and may_begin_right(text[at:]):
                return True
        space_left, space_right = _is_space(left[-1]), _is_space(right[0])
        for token, text in self._looking_left:
            strips = token.lstrip and space_left
            if (strips and space_right) or (
                (strips or token.single_word) and may_begin_right(text)
            ):
                return True
        for token, text in self._looking_right:
            strips = token.rstrip and space_right
            if (strips and space_left) or ((strips or token.single_word) and may_end_left(text)):
                return True
        return False


def _normalized(normalizer: Normalizer, seam: Seam) -> Seam:
    """What is known after normalizing: the characters that are rewritten each on its own."""
    if isinstance(normalizer, Prepend):  # which passes over the part after a cut
        return seam
    if normalizer in (TRIM_START, TRIM_END):
        return Seam("", "") if seam.left[-1] in " ▁" else seam
    if not _keeps_apart(normalizer, seam.left[-1], seam.right[0]):
        return Seam("", "")
    sides = []
    for step, outwards in (-1, seam.left[::-1]), (1, seam.right):
        alone = []
        for near, far in pairwise(outwards[:_NORMALIZED_CHARACTERS]):
            if not _keeps_apart(normalizer, *(near, far)[::step]):
                break
            if not (rewritten := _rewritten(normalizer, near)):
                break
            alone.append(rewritten)
        sides.append("".join(alone[::step]))
    return Seam(*sides)


@lru_cache(maxsize=4096)
def _rewritten(normalizer: Normalizer, character: str) -> str:
    return normalize_texts([normalizer], [character])[0].decode()


def _keeps_apart(normalizer: Normalizer, left: str, right: str) -> bool:
    """Whether two texts that meet in these characters normalize alike, joined or apart."""
    match normalizer:
        case Transform("Lowercase" | "StripAccents"):
            return True
        case Transform("StripLeft"):
            return not _is_space(right)
        case Transform("StripRight"):
            return not _is_space(left)
        case Transform("NFC" | "NFD" | "NFKC" | "NFKD"):
            # Only marks and some Hangul letters combine with, or move past, what is before them.
            code = ord(_rewritten(Transform("NFKD"), right)[0])
            joiners = unicode.property_set("M"), _HANGUL_VOWELS_AND_TAILS
            return not any(unicode.contains(characters, code) for characters in joiners)
        case Replace(old, is_regex=False):
            return bool(old) and left + right not in old
        case Replace(old):
            return not compiled(old).can_be_empty and _proven(old, left, right)[0]
        case CharacterMap(kept=kept):
            return not (
                right.encode()[0] in later_bytes(normalizer)
                or any(left + right in text for text in kept)
                or left + right == "\r\n"
                or class_mask("prepend")[ord(left)]
                or class_mask("extend")[ord(right)]
            )
    return False


def _is_space(character: str) -> bool:
    return unicode.contains(unicode.property_set("White_Space"), ord(character))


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
        allowed = [
            _steps_allow(steps, left, right, None) for left in examples for right in examples
        ]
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
