"""The tokenizer that training starts from: its special tokens and alphabet, or a base to extend."""

import numpy as np

from mmbpe.errors import warn
from mmbpe.kernels.alphabet import count_characters
from mmbpe.pretokenize.rules import AddedToken, SplitRules
from mmbpe.runtime.arrays import Int64s, view
from mmbpe.runtime.pool.pool import Pool
from mmbpe.store.words import WordList
from mmbpe.tokenizer.extension import base_for_extension
from mmbpe.tokenizer.model import Model
from mmbpe.training.settings import Settings
from mmbpe.training.weighted_chunks import WeightedChunk, shared_out

_CODE_POINTS = 0x110000


def starting_model(
    settings: Settings, base: Model | None, rules: SplitRules, characters: list[int]
) -> Model:
    """`characters` is the alphabet of the Unicode unit, or what to add to that of `base`."""
    roles = {"eos": settings.eos_token, "bos": settings.bos_token, "pad": settings.pad_token}
    tokens = list(rules.added_tokens)
    tokens += [AddedToken(content, special=True) for content in settings.special]
    tokens += [AddedToken(content, special=False) for content in settings.added_token]
    known = {token.content for token in (*tokens, *(base.rules.added_tokens if base else ()))}
    tokens += [
        AddedToken(content, special=True)
        for content in roles.values()
        if content is not None and content not in known
    ]
    rules = rules.with_tokens(tokens)
    if base is None:
        return Model.initial(rules, settings.unit or "byte", characters).with_roles(**roles)
    return base_for_extension(base, rules, settings.keep_merges, characters).with_roles(**roles)


def warn_of_other_splitting(base: Model, rules: SplitRules) -> None:
    if not base.rules.splits_like(rules):
        warn(
            f"The base tokenizer splits by {base.rules.describe()}, and the store by "
            f"{rules.describe()}. The result splits as the store does."
        )


def frequent_characters(sources: list[WeightedChunk], most: int | None, pool: Pool) -> list[int]:
    counts = np.zeros(_CODE_POINTS, np.int64)
    shares = shared_out(sources, pool.shares.workers, lambda source: source)
    for _, (codes, part) in pool.map(_count_characters, shares):
        counts[codes] += part
    return most_frequent(counts, most)


def character_counts(words: WordList) -> Int64s:
    """By code point."""
    return view(count_characters(*words), np.int64)


def most_frequent(counts: Int64s, most: int | None) -> list[int]:
    """The code points with the highest counts, ascending. A tie goes to the lower one."""
    codes = np.flatnonzero(counts)
    return sorted(codes[np.argsort(-counts[codes], kind="stable")][:most].tolist())


def _count_characters(sources: list[WeightedChunk]) -> tuple[Int64s, Int64s]:
    counts = np.zeros(_CODE_POINTS, np.int64)
    for source in sources:
        for page in source.read():
            part = character_counts(page)
            counts[: len(part)] += part
    codes = np.flatnonzero(counts)
    return codes, counts[codes]
