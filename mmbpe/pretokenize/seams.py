"""Proves, from the few characters around a position, that cutting there changes nothing.

Each part of the rules is asked in turn: added tokens, normalizers, then the steps. All that is
known of the text is a `Seam`; a proof holds whatever lies beyond it, and whichever special tokens
are allowed. Where an added token borders on the seam, the text is parted there in any case.
"""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import lru_cache
from itertools import pairwise
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from mmbpe.pretokenize import unicode
from mmbpe.pretokenize.character_map import later_bytes
from mmbpe.pretokenize.normalizers import class_mask, normalize_texts, token_spellings
from mmbpe.pretokenize.regex.automaton import DEAD, Automaton
from mmbpe.pretokenize.regex.pattern import compiled
from mmbpe.pretokenize.rules import (
    TRIM_END,
    TRIM_START,
    AddedToken,
    CharacterMap,
    MarkSpaces,
    Normalizer,
    Prepend,
    Replace,
    SplitAtWhitespace,
    SplitByteNames,
    SplitRules,
    Step,
    Transform,
    acts_on_the_start,
)

_SEAM_BYTES = 128  # what a proof sees on each side
_NORMALIZED_CHARACTERS = 12  # on each side; every normalizer costs one
_HANGUL_VOWELS_AND_TAILS = (0x1160, 0x1200)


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


def steps_allow(steps: Sequence[Step], left: str, right: str, parted_by: int | None) -> bool:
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
        """Whether a cut here leaves the words as they are. See `steps_allow` for `parted_by`."""
        pair = self.meeting(seam)
        return pair is not None and steps_allow(self._rules.steps, *pair, parted_by)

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
