"""`mmbpe.train`: learns a tokenizer from stores."""

import logging
from collections.abc import Iterable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, replace
from itertools import chain
from pathlib import Path
from typing import Unpack, overload

from mmbpe.corpus.outputs.destination import Destination
from mmbpe.errors import Error, UsageError, require_at_least
from mmbpe.keywords import keywords_checked
from mmbpe.pretokenize.rules import SplitRules
from mmbpe.runtime.budget import RunOptions
from mmbpe.runtime.files import (
    StrPath,
    delete,
    require_writable_file,
    user_path,
)
from mmbpe.runtime.integrity import json_checksum
from mmbpe.runtime.pool.pool import Pool
from mmbpe.runtime.pool.processes import start_workers
from mmbpe.runtime.profiling import MemoryGauge, profiled
from mmbpe.runtime.progress import show_progress
from mmbpe.runtime.sizes import counted
from mmbpe.tokenizer.loading_budget import LoadingBudget
from mmbpe.tokenizer.model import Model
from mmbpe.tokenizer.tokenizer import Tokenizer, as_tokenizer, model_of
from mmbpe.training import workspace
from mmbpe.training.bpe.checkpoint import Learned
from mmbpe.training.bpe.rounds import Rounds, TokenMemory
from mmbpe.training.characters import frequent_characters
from mmbpe.training.languages import Languages, Parity, dev_paths
from mmbpe.training.mix import Mix, Stores
from mmbpe.training.outcome import Outcome, recorded
from mmbpe.training.rare_words import drop_rare_words
from mmbpe.training.report import Report
from mmbpe.training.settings import Settings, TrainKeywords, asked_sizes, check_combination
from mmbpe.training.start import require_same_splitting, starting_model
from mmbpe.training.unigram import narrowed

log = logging.getLogger(__name__)


@overload
def train(
    stores: Stores,
    output: StrPath | None = None,
    *,
    vocab_size: int | None = None,
    **options: Unpack[TrainKeywords],
) -> Tokenizer: ...
@overload
def train(
    stores: Stores,
    output: StrPath | None = None,
    *,
    vocab_size: Sequence[int],
    **options: Unpack[TrainKeywords],
) -> list[Tokenizer]: ...
@keywords_checked
@profiled
def train(
    stores: Stores,
    output: StrPath | None = None,
    *,
    vocab_size: int | Sequence[int] | None = None,
    **options: Unpack[TrainKeywords],
) -> Tokenizer | list[Tokenizer]:
    """Learn a tokenizer from a store, or from several, each alone or as `(store, weight)`.

    A list of sizes gives a list of tokenizers from one run. With `output`, the result is also
    saved there, as `mmbpe train` saves it. The other keywords are that command's options.

    >>> store = mmbpe.ingest(texts=["low lower lowest"], output="low.store")
    >>> tokenizer = mmbpe.train(store, vocab_size=260)
    >>> [tokenizer.decode([id_]) for id_ in tokenizer.encode("low lower")]
    ['low', ' low', 'e', 'r']
    """
    check_combination(options)
    extend, add_tokens = options.get("extend"), options.get("add_tokens")
    sizes = asked_sizes(vocab_size, add_tokens)
    dev = dev_paths(options.get("parity_dev", ()))
    is_fair = options.get("parity", False)
    mix = Mix(stores, options.get("balance"), weigh=not is_fair or bool(dev))
    # That of the template, unless an option is for BPE alone.
    usual = "bpe" if extend is not None or is_fair else mix.defaults.get("algorithm", "bpe")
    settings = Settings.of(
        options,
        vocab_sizes=sizes,
        algorithm=options.get("algorithm") or usual,
        parity=Parity.of(mix, dev, options.get("global_merges", 0)) if is_fair else None,
    )
    settings.check_weights(mix)
    run = RunOptions(
        memory=options.get("memory"),
        workers=options.get("workers"),
        ray=options.get("ray"),
        progress=options.get("progress", False),
    )
    require_at_least(1, "--hot-pairs", hot_pairs := options.get("hot_pairs"))
    storage = options.get("storage_options") or {}
    base, pattern = None, options.get("pattern")
    if extend is None:
        settings = settings.with_defaults(mix.defaults)
        if pattern is not None and not SplitRules.from_pattern(pattern).splits_like(mix.rules):
            raise UsageError(
                "--pattern is only for the tokenizer of --extend, since a store's words are split "
                "already. Leave it out, and MMBPE_PATTERN too, or give it to `mmbpe ingest`."
            )
    else:
        budget = LoadingBudget(run, workspace.memory_needs(mix, settings.vocab_sizes, None).total)
        base = model_of(
            as_tokenizer(extend, pattern, budget, for_ids=False, storage_options=storage)
        )
        if not options.get("change_splitting"):
            require_same_splitting(base, mix.rules)
        if add_tokens is not None:
            settings = replace(settings, vocab_sizes=asked_sizes(None, add_tokens, base.vocab_size))
    settings.check_base(base)
    folder = None
    if output is not None:
        overwrite = options.get("overwrite", False)
        folder = Destination.of(
            output, storage, overwrite=overwrite, progress=run.progress
        ).absolute()
    for size, place in zip(
        settings.vocab_sizes, _destinations(folder, settings.vocab_sizes), strict=False
    ):
        asked = recorded(settings, size) | {"extend": base.fingerprint if base else None}
        del asked["unit"]  # which may be left to the store
        workspace.check_output(place, mix, asked)
    report, work_dir = options.get("report"), options.get("work_dir")
    report_path = None if report is None else user_path(report)
    if report_path is not None:
        require_writable_file(report_path)

    with MemoryGauge() if report else nullcontext() as gauge:
        training = _Training(
            settings, mix, base, add_tokens, hot_pairs, run, Report(gauge, mix.scale), dev
        )
        tokenizers = training.run(work_dir, folder, report_path)
    return tokenizers if isinstance(vocab_size, Iterable) else tokenizers[0]


@dataclass
class _Training:
    settings: Settings
    mix: Mix
    base: Model | None
    add_tokens: int | None
    hot_pairs: int | None
    options: RunOptions
    report: Report
    dev: list[Path | None]
    languages: Languages | None = None

    def run(
        self, work_dir: StrPath | None, output: Destination | None, report: Path | None
    ) -> list[Tokenizer]:
        sizes = self.settings.vocab_sizes
        first_size = self.base.vocab_size if self.base else 0
        disk_bytes = workspace.disk_needs(self.mix, first_size, prunes=self.settings.prunes)
        with workspace.entered(work_dir, output, self._name(output), disk_bytes) as place:
            if parity := self.settings.parity:
                self.languages = Languages.of(
                    self.mix, parity, self.dev, place.scratch, self.options
                )
            parallel = chain(*self.languages.parallel) if self.languages else ()
            needs = workspace.memory_needs(self.mix, self.settings.bpe_sizes, self.base, parallel)
            client = output.memory if output else 0
            with start_workers(self.options, replace(needs, driver=needs.driver + client)) as pool:
                outcome = self._learn(pool, place, client)
                if self.settings.algorithm == "unigram":
                    outcome = narrowed(outcome, pool, place, self.report, self.options.progress)
            with self.report.phase("save"):
                tokenizers = [outcome.tokenizer(size) for size in sizes]
                place.save(tokenizers, _destinations(output, sizes))
            if report is not None:
                self.report.write(report, outcome.figures(max(sizes)))
        outcome.report(len(self.report.rounds))
        return tokenizers

    def _name(self, output: Destination | None) -> str:
        """Equal for two runs only if one may go on from the other's checkpoint."""
        base = self.base.fingerprint if self.base else None
        words = [self.mix.identity, self.mix.scale, self.mix.rules.to_json()]
        return json_checksum([words, self.settings.identity, base, str(output)])[:16]

    def _learn(self, pool: Pool, place: workspace.Workspace, client_memory: int) -> Outcome:
        settings, mix, vocab_size = self.settings, self.mix, max(self.settings.bpe_sizes)
        with self.report.phase("prepare"):
            pruned = None
            if settings.prunes:
                least = settings.min_word_count or 1
                pruned = drop_rare_words(mix, least, settings.max_words, pool, place.scratch)
            sources = pruned.sources if pruned else mix.sources
            characters = []
            if (self.base.unit if self.base else settings.unit) == "unicode":
                characters = frequent_characters(
                    sources, settings.alphabet_size, pool, settings.script
                )
            start = starting_model(settings, self.base, mix, characters)
            _require_room(
                start, min(settings.vocab_sizes), self.add_tokens, extends=self.base is not None
            )
            learned = Learned.load(place.checkpoint)
            if learned:
                log.info("Resuming after %s.", counted(len(learned), "merge"))
            standing = workspace.standing_memory(mix, settings.bpe_sizes, self.base) + client_memory
            rounds = Rounds(
                model=start,
                vocabulary=settings.bpe_limits.vocabulary(start, settings.script),
                learned=learned,
                sources=sources,
                vocab_size=vocab_size,
                least_count=max(settings.min_frequency * mix.scale, 1),
                most_hot_pairs=self.hot_pairs,
                room=TokenMemory(
                    pool.shares.driver - standing, vocab_size, len(settings.vocab_sizes)
                ),
                pool=pool,
                place=place,
                report=self.report,
                scripts=settings.script,
                languages=self.languages,
            )
        left = max(vocab_size - len(rounds.vocabulary), 0)
        with show_progress("Training", left, "merges", enabled=self.options.progress):
            rounds.run()
        self.report.close_bucket()
        error = self.languages.starvation(mix, learned.counts) if self.languages else None
        if error and not settings.min_frequency and len(rounds.vocabulary) == vocab_size:
            delete(place.checkpoint)  # no run goes on from it
            raise error
        if self.languages and rounds.tokens:
            self.languages.report(rounds.tokens)
        return Outcome(settings, mix, self.base, start, pruned, learned)


def _destinations(output: Destination | None, sizes: Sequence[int]) -> list[Destination]:
    if output is None:
        return []
    return [output / str(size) for size in sizes] if len(sizes) > 1 else [output]


def _require_room(start: Model, vocab_size: int, add_tokens: int | None, *, extends: bool) -> None:
    if vocab_size < start.vocab_size:
        base = "the tokenizer to extend, " * extends
        lower = ", or lower --keep-merges" * extends
        lower += ", or lower --alphabet-size" * (start.unit == "unicode")
        asked, least = f"--vocab-size {vocab_size}", start.vocab_size
        if add_tokens is not None:
            asked, least = f"--add-tokens {add_tokens}", least - vocab_size + add_tokens
        raise Error(
            f"{asked} is too small: {base}the alphabet and the special tokens "
            f"take {start.vocab_size} ids. Ask for at least {least}{lower}."
        )
