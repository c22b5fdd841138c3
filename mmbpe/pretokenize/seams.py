"""Proves, from the few characters around a position, that cutting there changes nothing.

Each part of the rules is asked in turn: added tokens, normalizers, then the steps. All that is
known of the text is a `Seam`; a proof holds whatever lies beyond it, and whichever special tokens
are allowed. Where an added token borders on the seam, the text is parted there in any case.
"""

from collections.abc import Iterable, Sequence
from functools import lru_cache
from itertools import pairwise
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from mmbpe.pretokenize import unicode
from mmbpe.pretokenize.normalizers import normalize_texts
from mmbpe.pretokenize.regex.automaton import DEAD, Automaton
from mmbpe.pretokenize.regex.pattern import compiled
from mmbpe.pretokenize.rules import (
    AddedToken,
    MarkSpaces,
    Normalizer,
    Replace,
    SplitRules,
    Step,
    Transform,
)

_NORMALIZED_CHARACTERS = 12  # on each side; every normalizer costs one
_HANGUL_VOWELS_AND_TAILS = (0x1160, 0x1200)


class Seam(NamedTuple):
    """What is known of the text on each side of a position."""

    left: str
    right: str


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
        elif not parted:
            independent, parted = _proven(step.pattern, left, right)
            if not independent:
                return False
    return parted


class SeamProver:
    def __init__(self, rules: SplitRules) -> None:
        self._rules = rules
        raw = [token for token in rules.added_tokens if not token.normalized]
        normalized = [token for token in rules.added_tokens if token.normalized]
        spellings = normalize_texts(rules.normalizers, (token.content for token in normalized))
        self._raw_tokens = _TokenReach((token, token.content) for token in raw)
        self._normalized_tokens = _TokenReach(
            zip(normalized, map(bytes.decode, spellings), strict=True)
        )

    def allows(self, seam: Seam, parted_by: int | None = None) -> bool:
        """Whether a cut here leaves the words as they are. See `steps_allow` for `parted_by`."""
        if not all(seam) or self._raw_tokens.may_cross(seam):
            return False
        for normalizer in self._rules.normalizers:
            seam = _normalized(normalizer, seam)
            if not all(seam):
                return False
        return not self._normalized_tokens.may_cross(seam) and steps_allow(
            self._rules.steps, seam.left[-1], seam.right[0], parted_by
        )


class _TokenReach:
    """Where an added token, the whitespace it strips or the neighbours it checks could lie."""

    def __init__(self, tokens: Iterable[tuple[AddedToken, str]]) -> None:
        self._halves: dict[str, list[tuple[str, str]]] = {}  # by the two characters at the break
        self._looking_left: list[tuple[AddedToken, str]] = []
        self._looking_right: list[tuple[AddedToken, str]] = []
        for token, text in tokens:
            for at in range(1, len(text)):
                self._halves.setdefault(text[at - 1 : at + 1], []).append((text[:at], text[at:]))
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

        for head, tail in self._halves.get(left[-1] + right[0], ()):
            if may_end_left(head) and may_begin_right(tail):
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
    return False  # Prepend would add its text again


def _is_space(character: str) -> bool:
    return unicode.contains(unicode.property_set("White_Space"), ord(character))
