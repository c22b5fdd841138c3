"""Where a token must end, by the vocabulary alone: between characters that no token joins.

Llama 2, Mistral, Gemma and every SentencePiece file have no splitting step, so a document is one
word. These bounds give the word cache words to remember, a long document places to be cut, and
training words to count.
"""

import re
from dataclasses import replace

import numpy as np

from mmbpe.pretokenize.cuts import Cutter, seam_at
from mmbpe.pretokenize.normalizers import code_points
from mmbpe.pretokenize.regex.pattern import compiled
from mmbpe.pretokenize.rules import MarkSpaces, Split, SplitRules
from mmbpe.pretokenize.splitter import Splitter
from mmbpe.runtime.arrays import Int64s
from mmbpe.tokenizer.decoder import space_mark
from mmbpe.tokenizer.model import Model, short_slices
from mmbpe.tokenizer.segmenters import Bpe, Unigram
from mmbpe.tokenizer.token_names import name_of, spelling_of

_MARK = "▁"
_BEFORE_A_MARK = re.compile(f"(?<=([^{_MARK}])){_MARK}")
_MOST_JOINED_TO_MARKS = 100
_BYTES_SEARCHED_AT_A_TIME = 4096
_MOST_SEAMS_TRIED = 200

_MOST_SPANNING = 0.01  # of the tokens. Gemma has one that spans words.


def encoding_rules(model: Model) -> SplitRules:
    """Rules that give the model's ids. If it splits nothing, they split before `▁`."""
    if not _has_token_bounds(model) or _MARK not in model.character_ids:
        return model.rules
    names = (name for name in model.names if name and name.find(_MARK, 1) > 0)
    joined = {before for name in names for before in _BEFORE_A_MARK.findall(name)}
    if len(joined) > _MOST_JOINED_TO_MARKS:
        return model.rules
    # A word is its marks and what follows them, where a character of `joined` takes more along.
    joiners = "".join(rf"\x{{{ord(character):X}}}" for character in sorted(joined))
    other = f"(?:[{joiners}]{_MARK}+|[^{_MARK}])" if joined else f"[^{_MARK}]"
    split = Split(compiled(f"{_MARK}+{other}*|{other}+").portable)
    return replace(model.rules, steps=(*model.rules.steps, split))


def cutter_of(model: Model) -> Cutter:
    """Finds where a long document can be cut without changing its ids."""
    # SentencePiece rounds one running sum of scores through the whole document.
    in_order = isinstance(model.segmenter, Unigram) and model.segmenter.single_precision
    if _has_token_bounds(model):
        return _TokenCutter(model, needs_parts_in_order=in_order)
    return Cutter(Splitter(model.rules), needs_parts_in_order=in_order)


def _has_token_bounds(model: Model) -> bool:
    if not all(isinstance(step, MarkSpaces) for step in model.rules.steps):
        return False
    if not isinstance(segmenter := model.segmenter, Bpe):
        # Hugging Face's sums must be exact, or it would matter where they start.
        scores = segmenter.summed_scores
        return segmenter.single_precision or bool((scores == scores.astype(np.float32)).all())
    # These tokens' names are not their text.
    stand_ins = [model.unknown_id or -1, *(model.byte_ids if model.unit == "unicode" else [])]
    return not segmenter.ignore_merges and not np.isin(segmenter.merges[:, :2], stand_ins).any()


class _TokenCutter(Cutter):
    """It holds the pairs of characters that tokens join, and not the model."""

    def __init__(self, model: Model, *, needs_parts_in_order: bool) -> None:
        super().__init__(Splitter(model.rules), needs_parts_in_order=needs_parts_in_order)
        self._unit = model.unit
        self._joined = _joined_pairs(model)
        # Unknown characters are fused or dropped, so those on both sides must have tokens.
        self._known = None if model.byte_coverage == 256 else _alphabet_of(model)

    def last_seam(self, text: bytes) -> int | None:
        tries = 0
        for end in range(len(text), 0, -_BYTES_SEARCHED_AT_A_TIME):
            for at in self._candidates(text, max(0, end - _BYTES_SEARCHED_AT_A_TIME), end)[::-1]:
                if (pair := self.prover.meeting(seam_at(text, at))) and self._are_apart(*pair):
                    return at
                if (tries := tries + 1) == _MOST_SEAMS_TRIED:
                    return None
        return None

    def _candidates(self, text: bytes, start: int, end: int) -> list[int]:
        """A few positions between characters that look apart before they are normalized."""
        while start < end and text[start] & 0xC0 == 0x80:
            start += 1
        part = text[start:end].decode(errors="ignore")
        codes = code_points(part.replace(" ", _MARK)).astype(np.int64)
        is_apart = ~self._joins(codes[:-1] << 32 | codes[1:]) & (codes[:-1] != codes[1:])
        return [start + len(part[: at + 1].encode()) for at in np.flatnonzero(is_apart)[-20:]]

    def _are_apart(self, left: str, right: str) -> bool:
        for step in self.rules.steps:
            assert isinstance(step, MarkSpaces)
            left, right = (step.mark if side == " " else side for side in (left, right))
        left = (name_of(left.encode(), self._unit) or "")[-1]
        right = (name_of(right.encode(), self._unit) or "")[0]
        if self._known is not None and not (left in self._known and right in self._known):
            return False
        return not self._joins(np.array([ord(left) << 32 | ord(right)]))[0]

    def _joins(self, pairs: Int64s) -> np.ndarray:
        return np.equal(self._joined[self._joined.searchsorted(pairs)], pairs)


def _joined_pairs(model: Model) -> Int64s:
    """`left << 32 | right` of the neighbours in every name, sorted, and then a higher number."""
    pairs = [np.array([1 << 62])]
    for part in short_slices(model.name_lengths):
        codes = code_points("\0".join(filter(None, model.names[part]))).astype(np.int64)
        pairs.append(np.unique(codes[:-1] << 32 | codes[1:]))
    return np.unique(np.concatenate(pairs))


def _alphabet_of(model: Model) -> str:
    names = (name for name in model.ids if len(name) == 1 and name not in model.special_ids)
    return "".join(name for name in names if spelling_of(name, model.unit))


def rules_for_training(model: Model) -> SplitRules:
    """The model's rules, and a cut before each word if only its vocabulary keeps words apart.

    So it is with Llama 2: SentencePiece cut words while training, and needs no cut to encode.
    """
    rules, probe = model.rules, b"ab cd"
    # A search for all the added tokens may take more memory than the job has yet been granted.
    short = (token for token in rules.added_tokens if len(token.content) <= len(probe))
    splitter = Splitter(rules.with_tokens(short))
    if len(splitter.split(probe, np.array([0, len(probe)], np.int32)).bounds) > 2:
        return rules
    mark = marking.mark if (marking := space_mark(rules)) else " "
    texts = (token.decode(errors="replace") for token in model.spellings())
    spanning = sum(mark in text.lstrip(mark) for text in texts)
    if spanning > _MOST_SPANNING * model.vocab_size:
        return rules
    return replace(rules, steps=(*rules.steps, cut_between_words(mark)))


def cut_between_words(mark: str) -> Split:
    """Before the `mark` that stands for each word's space, and around other whitespace."""
    space = mark if mark == " " else re.escape(mark)
    letter = rf"[^{space}\s]"
    words = compiled(rf"{space}?{letter}+|{space}+(?!{letter})|{space}+|\s+")
    return Split(words.portable)
