"""Which tokens stay: those that must, and those that would be missed most, with their parts."""

import heapq
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from mmbpe.kernels.merge_list import MergeList
from mmbpe.kernels.pairs import BREAK
from mmbpe.runtime.arrays import Int64s, bounds_of, view
from mmbpe.tokenizer.decoder import space_mark
from mmbpe.tokenizer.model import Model
from mmbpe.tokenizer.post_processor import named_ids
from mmbpe.tokenizer.segmenters import Bpe, Unigram

Parts = list[tuple[int, ...]]  # by id, the tokens that it is built from


def parts_of(model: Model) -> Parts:
    """The two halves of a merge, or the characters of a Unigram piece."""
    parts: Parts = [()] * model.vocab_size
    if isinstance(model.segmenter, Unigram):
        for id_, spelling in enumerate(model.spellings()):
            if spelling and len(name := model.names[id_] or "") > 1:
                parts[id_] = tuple(model.ids[unit] for unit in name if unit in model.ids)
        return parts
    merges = model.segmenter.merges
    for left, right, merged in zip(*(column.data for column in merges.T), strict=True):
        parts[merged] = left, right
    # Converted vocabularies list every way to split a token, of which encoding takes only one.
    # It is what becomes of the token's text under the merges that make shorter tokens.
    lengths, spellings, alphabet = model.name_lengths, model.spellings(), model.alphabet()
    ambiguous = np.flatnonzero(np.bincount(merges[:, 2], minlength=model.vocab_size) > 1)
    for length in np.unique(lengths[ambiguous]):
        ids = ambiguous[lengths[ambiguous] == length].tolist()
        bounds = bounds_of([len(spellings[id_]) for id_ in ids], np.int32)
        symbols = alphabet.spell_words(b"".join(spellings[id_] for id_ in ids), bounds)
        shorter = MergeList(merges[lengths[merges[:, 2]] < length].ravel())
        stream, owners = shorter.merge_words(view(symbols, np.int32), np.array(ids, np.int64))
        halves = view(stream, np.int32).tolist()
        start = 0
        for id_ in view(owners, np.int64).tolist():
            end = halves.index(BREAK, start)
            parts[id_], start = tuple(halves[start:end]), end + 1
    return parts


def required_ids(model: Model, parts: Parts) -> set[int]:
    """The bytes, the added tokens, those with a role, and characters that have no fallback."""
    marking, has_fallback = space_mark(model.rules), min(model.byte_ids) >= 0
    characters = [
        id_
        for character, id_ in model.character_ids.items()
        if not has_fallback or character.isascii() or (marking and character == marking.mark)
    ]
    conventions = model.conventions
    names = [model.unknown or "", *conventions.roles.values(), *conventions.extra_special_tokens]
    names += [name for name, _ in named_ids(conventions.post_processor)]
    named = [model.ids.get(name, -1) for name in names]
    required: set[int] = set()
    waiting = [*model.byte_ids, *model.added_ids, *characters, *named]
    while waiting:
        if (id_ := waiting.pop()) >= 0 and id_ not in required:
            required.add(id_)
            waiting += parts[id_]
    return required


def choose(model: Model, parts: Parts, uses: Int64s, vocab_size: int) -> NDArray[np.bool_]:
    """By id, whether it stays.

    Again and again, the cheapest token goes that no other is built from, and its parts take over
    its uses. A use costs one more token, or for a character as many as it has further bytes.
    """
    required, counts = required_ids(model, parts), uses.tolist()
    extra = {id_: len(character.encode()) - 1 for character, id_ in model.character_ids.items()}
    dependents = [0] * model.vocab_size
    for some in parts:
        for part in some:
            dependents[part] += 1

    def entry(id_: int) -> tuple[int, int]:
        return counts[id_] * extra.get(id_, 1), -id_  # of equals, the later token goes

    stays = np.array([name is not None for name in model.names])
    free = (id_ for id_ in model.ids.values() if not dependents[id_] and id_ not in required)
    heap = sorted(map(entry, free))
    for _ in range(int(stays.sum()) - vocab_size):
        id_ = -heapq.heappop(heap)[1]
        stays[id_] = False
        for part in parts[id_]:
            counts[part] += counts[id_]
            dependents[part] -= 1
            if not dependents[part] and part not in required:
                heapq.heappush(heap, entry(part))
    return stays


def restricted(model: Model, stays: NDArray[np.bool_]) -> Model:
    """`model` with only these tokens, in their old order and with no gaps."""
    segmenter = model.segmenter
    if isinstance(segmenter, Bpe):
        new_ids = (np.cumsum(stays) - 1).astype(np.int32)
        merges = segmenter.merges[stays[segmenter.merges].all(axis=1)]
        segmenter = replace(segmenter, merges=new_ids[merges])
    else:
        segmenter = replace(segmenter, scores=segmenter.scores[stays[: len(segmenter.scores)]])
    names = tuple(model.names[id_] for id_ in np.flatnonzero(stays).tolist())
    return replace(model, names=names, segmenter=segmenter)
