"""The tokenizer that training starts from: its special tokens and alphabet, or a base to extend."""

import numpy as np

from mmbpe.errors import warn
from mmbpe.kernels.alphabet import count_characters
from mmbpe.pretokenize.rules import AddedToken, SplitRules
from mmbpe.pretokenize.wording import contrasted
from mmbpe.runtime.arrays import Int64s, view
from mmbpe.runtime.pool.pool import Pool
from mmbpe.store.words import WordList
from mmbpe.tokenizer.chat_templates import CHATML, CHATML_TOKENS
from mmbpe.tokenizer.conventions import Conventions
from mmbpe.tokenizer.extension import base_for_extension
from mmbpe.tokenizer.model import Model
from mmbpe.tokenizer.post_processor import named_ids
from mmbpe.tokenizer.word_rules import rules_for_training
from mmbpe.training.bpe.scripts import mask_of
from mmbpe.training.chosen_conventions import with_chosen_conventions
from mmbpe.training.settings import Settings
from mmbpe.training.weighted_chunks import WeightedChunk, shared_out

_CODE_POINTS = 0x110000


def starting_model(
    settings: Settings,
    base: Model | None,
    rules: SplitRules,
    characters: list[int],
    of_template: Conventions,
) -> Model:
    """`characters` is the alphabet of the Unicode unit, or what to add to that of `base`."""
    roles = {"eos": settings.eos_token, "bos": settings.bos_token, "pad": settings.pad_token}
    tokens = list(rules.added_tokens)
    tokens += [AddedToken(content, special=True) for content in settings.special]
    tokens += [AddedToken(content, special=False) for content in settings.added_token]
    known = {token.content for token in (*tokens, *(base.rules.added_tokens if base else ()))}
    needed = [*roles.values(), *CHATML_TOKENS * (settings.chat_template == CHATML)]
    if base is None:  # one character would be in the alphabet
        needed += [name for name, _ in named_ids(of_template.post_processor) if len(name) > 1]
    if (settings.algorithm, settings.unit) == ("unigram", "unicode"):
        needed.append("<unk>")  # other libraries require it, even where bytes stand in for it
    tokens += [
        AddedToken(content, special=True)
        for content in needed
        if content is not None and content not in known
    ]
    if base is None:
        model = Model.initial(rules.with_tokens(tokens), settings.unit or "byte", characters)
        model = model.with_conventions(of_template)
    else:
        rules = base.rules if _splits_as_base(base, rules) else rules
        model = base_for_extension(
            base, rules.with_tokens(tokens), settings.keep_merges, characters
        )
    return with_chosen_conventions(model.with_roles(**roles), settings)


def _splits_as_base(base: Model, rules: SplitRules) -> bool:
    return base.rules.splits_like(rules) or rules_for_training(base).splits_like(rules)


def warn_of_other_splitting(base: Model, rules: SplitRules) -> None:
    if not _splits_as_base(base, rules):
        of_base, of_store = contrasted(base.rules, rules)
        warn(
            f"The base tokenizer's splitting ({of_base}) is not the store's "
            f"({of_store}). The result splits as the store does. To keep the base's, "
            "ingest the text with it as --template."
        )


def frequent_characters(
    sources: list[WeightedChunk], most: int | None, pool: Pool, scripts: tuple[str, ...] = ()
) -> list[int]:
    counts = np.zeros(_CODE_POINTS, np.int64)
    shares = shared_out(sources, pool.shares.workers, lambda source: source)
    for _, (codes, part) in pool.map(_count_characters, shares):
        counts[codes] += part
    return most_frequent(counts * mask_of(scripts) if scripts else counts, most)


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
