"""Turns the learned merges into tokenizers, and says what a user should know about them."""

import logging
from dataclasses import asdict, dataclass
from fractions import Fraction

from mmbpe.errors import warn
from mmbpe.runtime.integrity import Json
from mmbpe.runtime.sizes import counted
from mmbpe.tokenizer.model import Model
from mmbpe.tokenizer.tokenizer import Tokenizer
from mmbpe.training.bpe.checkpoint import Learned
from mmbpe.training.mix import Mix
from mmbpe.training.rare_words import KeptWords
from mmbpe.training.report import as_number
from mmbpe.training.settings import Settings

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Outcome:
    settings: Settings
    mix: Mix
    base: Model | None
    start: Model
    pruned: KeptWords | None
    learned: Learned

    def model(self, vocab_size: int) -> Model:
        return self.start.with_merges(self.learned.pairs(0, self._merges(vocab_size)))

    def tokenizer(self, vocab_size: int) -> Tokenizer:
        model = self.model(vocab_size)
        extend = self.base.fingerprint if self.base else None
        settings = recorded(self.settings, vocab_size) | {"unit": model.unit, "extend": extend}
        meta = {
            "settings": settings,
            "stores": self.mix.describe(),
            "bytes": sum(part.store.read.bytes for part in self.mix.parts),
            "pruned_share": self.pruned.dropped_share if self.pruned else 0.0,
            **self.figures(vocab_size),
        }
        return Tokenizer(model, meta=meta)

    def figures(self, vocab_size: int) -> Json:
        count = self._last_count(vocab_size)
        return {"merges": self._merges(vocab_size), "last_merge_count": count and as_number(count)}

    def report(self, rounds: int) -> None:
        vocab_size = max(self.settings.vocab_sizes)
        log.info(
            "Learned %s in %s.",
            counted(self._merges(vocab_size), "merge"),
            counted(rounds, "round"),
        )
        self.report_words()
        if (reached := self.start.vocab_size + len(self.learned)) < vocab_size:
            limited = self.settings.min_frequency > 1
            warn(
                f"The pairs{' that reach --min-frequency' if limited else ''} ran out after "
                f"{counted(len(self.learned), 'merge')}, so the vocabulary has {reached:,} tokens, "
                f"not {vocab_size:,}."
            )
        count, cutoff = self._last_count(vocab_size), self.mix.cutoff
        if count is not None and cutoff is not None:
            figures = f"The last merge's count, {float(count):.15g},"
            if count >= cutoff:
                log.info("%s stayed at or above the counts' cutoff, %.15g.", figures, cutoff)
            else:
                warn(
                    f"{figures} is below the imported counts' cutoff, {float(cutoff):.15g}, so "
                    "the merges below it may differ from those of the whole corpus."
                )

    def report_words(self) -> None:
        if len(self.mix.parts) > 1 and not self.settings.parity:
            for part in self.mix.parts:
                log.info(
                    "%s: %.1f%% of the weighted text.", part.name, 100 * self.mix.share_of(part)
                )
        if self.pruned:
            log.info(
                "Pruning dropped %s, %.2f%% of the text.",
                counted(self.pruned.dropped_words, "distinct word"),
                100 * self.pruned.dropped_share,
            )

    def _merges(self, vocab_size: int) -> int:
        return min(vocab_size - self.start.vocab_size, len(self.learned))

    def _last_count(self, vocab_size: int) -> Fraction | None:
        merges = self._merges(vocab_size)
        return Fraction(self.learned.counts[merges - 1], self.mix.scale) if merges else None


def recorded(settings: Settings, vocab_size: int) -> Json:
    """As meta.json has them."""
    record = asdict(settings)
    record |= record.pop("limits") | {"vocab_size": vocab_size}
    del record["vocab_sizes"]
    return record
