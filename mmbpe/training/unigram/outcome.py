"""Turns the outcome of BPE into Unigram tokenizers."""

import logging
import shutil
from dataclasses import dataclass

from mmbpe.errors import warn
from mmbpe.runtime.integrity import Json
from mmbpe.runtime.pool.pool import Pool
from mmbpe.runtime.sizes import counted
from mmbpe.tokenizer.model import Model
from mmbpe.training.outcome import Outcome
from mmbpe.training.report import Report
from mmbpe.training.unigram.narrowing import Narrowing
from mmbpe.training.unigram.seed import Seed
from mmbpe.training.workspace import Workspace

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class UnigramOutcome(Outcome):
    """`learned` holds the merges of the seed."""

    by_size: dict[int, tuple[Model, Json]]  # with its figures

    def model(self, vocab_size: int) -> Model:
        return self.by_size[vocab_size][0]

    def figures(self, vocab_size: int) -> Json:
        return self.by_size[vocab_size][1]

    def report(self, rounds: int) -> None:
        vocab_size = max(self.by_size)
        model, figures = self.by_size[vocab_size]
        log.info(
            "Chose %s of %s in %s.",
            f"{model.vocab_size - self.start.vocab_size:,}",
            counted(figures["candidates"], "candidate piece"),
            counted(figures["em_steps"], "EM step"),
        )
        self.report_words()
        if model.vocab_size < vocab_size:
            limited = self.settings.min_frequency > 1
            warn(
                f"The candidates{' that reach --min-frequency' if limited else ''} ran out, so "
                f"the vocabulary has {model.vocab_size:,} tokens, not {vocab_size:,}."
            )


def narrowed(
    bpe: Outcome, pool: Pool, place: Workspace, report: Report, progress: bool
) -> UnigramOutcome:
    """Each size has its own EM steps, so that it does not depend on the others."""
    bpe.learned.save(place.checkpoint)
    shutil.rmtree(place.words, ignore_errors=True)
    sources = bpe.pruned.sources if bpe.pruned else bpe.mix.sources
    by_size = {}
    for size in bpe.settings.vocab_sizes:
        seed = Seed.of(bpe.start, bpe.learned, size, bpe.settings.limits)
        checkpoint = place.checkpoint.with_name(f"unigram-{size}.json")
        narrowing = Narrowing(seed, size, bpe.mix, sources, pool, checkpoint, report)
        figures = {"candidates": len(seed.candidates), "em_steps": narrowing.steps}
        by_size[size] = bpe.start.with_pieces(narrowing.run(show=progress)), figures
    return UnigramOutcome(**vars(bpe), by_size=by_size)
