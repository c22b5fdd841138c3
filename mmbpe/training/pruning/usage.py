"""How often a tokenizer uses each of its tokens on the words of some stores."""

import base64
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from mmbpe.corpus.batch import Batch
from mmbpe.errors import Error, warn
from mmbpe.pretokenize.rules import MarkSpaces, Prepend, Split, SplitRules
from mmbpe.pretokenize.wording import contrasted
from mmbpe.runtime import progress
from mmbpe.runtime.arrays import Int64s
from mmbpe.runtime.budget import table_memory
from mmbpe.runtime.integrity import StoredFormat
from mmbpe.runtime.pool.pool import Pool
from mmbpe.runtime.sizes import MIB
from mmbpe.tokenizer.encoder import BatchEncoder
from mmbpe.tokenizer.model import Model
from mmbpe.tokenizer.word_rules import rules_for_training
from mmbpe.training.mix import Mix
from mmbpe.training.weighted_chunks import WeightedChunk, shared_out

USAGE = StoredFormat("mmbpe token usage", 1, "Delete it, and the tokens are counted again.")

_MOST_CACHE_BYTES = 16 * MIB  # a store's words never come twice, but their parts do


def rules_for_words(model: Model, store: SplitRules) -> SplitRules:
    """What a store's words still have to go through to become the tokenizer's words."""
    tokenizer = model.rules
    if tokenizer.splits_like(store) or rules_for_training(model).splits_like(store):
        return replace(tokenizer, normalizers=(), steps=())
    own, of_store = contrasted(tokenizer, store)
    difference = f"The tokenizer's splitting ({own}) is not the store's ({of_store})"
    remedy = "Ingest the text with this tokenizer as --template"
    if store.normalizers or not all(isinstance(step, Split) for step in store.steps):
        raise Error(f"{difference}, which changes the text. {remedy}.")
    warn(f"{difference}, so the counts of its tokens are estimates. {remedy} for exact ones.")
    return replace(  # a word is not the start of a text
        tokenizer,
        normalizers=tuple(part for part in tokenizer.normalizers if not isinstance(part, Prepend)),
        steps=tuple(
            replace(step, prefix="never") if isinstance(step, MarkSpaces) else step
            for step in tokenizer.steps
        ),
    )


@dataclass
class Usage:
    """Every count goes to the `checkpoint`, so that a restart makes none of them again."""

    mix: Mix
    rules: SplitRules  # from `rules_for_words`
    pool: Pool
    checkpoint: Path
    show_progress: bool

    def of(self, model: Model) -> Int64s:
        """By id, in the weighted counts of the mix."""
        known = USAGE.read(self.checkpoint) if self.checkpoint.exists() else {}
        if model.fingerprint not in known:
            uses = self._count(replace(model, rules=self.rules))
            known[model.fingerprint] = base64.b64encode(uses.astype("<i8").data).decode()
            USAGE.write(self.checkpoint, known)
        return np.frombuffer(base64.b64decode(known[model.fingerprint]), "<i8").astype(np.int64)

    def _count(self, model: Model) -> Int64s:
        total = np.zeros(model.vocab_size, np.int64)
        symbols = sum(source.chunk.symbols for source in self.mix.sources)
        shares = shared_out(self.mix.sources, self.pool.shares.workers, lambda source: source)
        with progress.show_progress(
            "Counting", symbols, progress.BYTES, enabled=self.show_progress
        ):
            for _, uses in self.pool.map(_CountTokens(model), shares):
                total += uses
        return total


@dataclass(frozen=True)
class _CountTokens:
    model: Model

    def __call__(self, sources: list[WeightedChunk]) -> Int64s:
        encoder = BatchEncoder(self.model, min(table_memory(), _MOST_CACHE_BYTES))
        uses = np.zeros(self.model.vocab_size, np.int64)
        for source in sources:
            for words in source.read():
                ids, ends = encoder.encode(Batch(words.data, words.bounds), allow_special=False)
                np.add.at(uses, ids, np.repeat(words.counts, np.diff(ends)))
            progress.advance(source.chunk.symbols)
        return uses
