"""`mmbpe.train`: learns a tokenizer from stores."""

import logging
from collections.abc import Iterable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, replace
from itertools import chain
from os import PathLike
from pathlib import Path
from typing import Unpack, overload

from mmbpe.errors import Error, require_at_least, warn
from mmbpe.keywords import keywords_checked
from mmbpe.pretokenize.rules import SplitRules
from mmbpe.runtime.files import (
    StrPath,
    require_writable_file,
    require_writable_folder,
    user_cache_folder,
    user_path,
)
from mmbpe.runtime.integrity import json_checksum
from mmbpe.runtime.pool.pool import Pool
from mmbpe.runtime.pool.start import start_workers
from mmbpe.runtime.profiling.gauge import MemoryGauge
from mmbpe.runtime.profiling.profiles import profiled
from mmbpe.runtime.progress import show_progress
from mmbpe.runtime.run_options import RunOptions, strings
from mmbpe.runtime.sizes import counted
from mmbpe.tokenizer.chat_templates import read_chat_template
from mmbpe.tokenizer.formats.folder import check_can_save
from mmbpe.tokenizer.loading_budget import LoadingBudget
from mmbpe.tokenizer.model import Model
from mmbpe.tokenizer.token_names import Unit
from mmbpe.tokenizer.tokenizer import Tokenizer, TokenizerSource, as_tokenizer, model_of
from mmbpe.training import workspace
from mmbpe.training.bpe.checkpoint import Learned
from mmbpe.training.bpe.limits import Limits
from mmbpe.training.bpe.rounds import Rounds
from mmbpe.training.bpe.scripts import script_names
from mmbpe.training.bpe.token_room import TokenRoom
from mmbpe.training.languages import Languages, Parity
from mmbpe.training.mix import Mix, Stores
from mmbpe.training.outcome import Outcome
from mmbpe.training.rare_words import prune
from mmbpe.training.report import Report
from mmbpe.training.settings import Algorithm, Settings, TrainKeywords, asked_sizes, check_algorithm
from mmbpe.training.start import frequent_characters, starting_model, warn_of_other_splitting
from mmbpe.training.unigram.outcome import narrowed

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
    algorithm: Algorithm | None = None,
    unit: Unit | None = None,
    alphabet_size: int | None = None,
    special: str | Sequence[str] = (),
    added_token: str | Sequence[str] = (),
    eos_token: str | None = None,
    bos_token: str | None = None,
    pad_token: str | None = None,
    chat_template: StrPath | None = None,
    auto_bos: bool = False,
    auto_eos: bool = False,
    max_length: int | None = None,
    min_frequency: int = 0,
    max_token_bytes: int | None = None,
    max_token_words: int | None = None,
    forbid: str | Sequence[str] = (),
    min_word_count: int | None = None,
    max_words: int | None = None,
    extend: TokenizerSource | None = None,
    keep_merges: int | None = None,
    add_tokens: int | None = None,
    script: str | Sequence[str] = (),
    balance: float | None = None,
    parity: bool = False,
    parity_dev: StrPath | Sequence[StrPath] = (),
    global_merges: int = 0,
    pattern: str | None = None,
    hot_pairs: int | None = None,
    report: StrPath | None = None,
    work_dir: StrPath | None = None,
    memory: int | str | None = None,
    workers: int | None = None,
    ray: str | None = None,
    progress: bool = False,
    cpu_profile: StrPath | None = None,
    memory_profile: StrPath | None = None,
) -> Tokenizer | list[Tokenizer]:
    """Learn a tokenizer from a store, or from several, each alone or as `(store, weight)`.

    A list of sizes gives a list of tokenizers from one run. With `output`, the result is also
    saved there, as `mmbpe train` saves it. The other keywords are that command's options.

    >>> store = mmbpe.ingest(texts=["low lower lowest"], output="low.store")
    >>> tokenizer = mmbpe.train(store, vocab_size=260)
    >>> [tokenizer.decode([id_]) for id_ in tokenizer.encode("low lower")]
    ['low', ' low', 'e', 'r']
    """
    check_algorithm(
        "bpe" if algorithm is None else algorithm,
        extend=extend is not None,
        keep_merges=keep_merges is not None,
        add_tokens=add_tokens is not None,
        script=script,
        parity=parity,
        parity_dev=parity_dev,
        global_merges=global_merges,
    )
    sizes = asked_sizes(vocab_size, add_tokens, extends=extend is not None)
    dev = [*map(user_path, [parity_dev] if isinstance(parity_dev, str | PathLike) else parity_dev)]
    mix = Mix(stores, balance, weigh=not parity or bool(dev))
    if algorithm is None:  # that of the template, unless an option is for BPE alone
        needs_bpe = extend is not None or parity
        algorithm = "bpe" if needs_bpe else mix.defaults.get("algorithm", "bpe")
    settings = Settings(
        vocab_sizes=sizes,
        algorithm=algorithm,
        unit=unit,
        alphabet_size=alphabet_size,
        special=strings(special),
        added_token=strings(added_token),
        eos_token=eos_token,
        bos_token=bos_token,
        pad_token=pad_token,
        chat_template=None if chat_template is None else read_chat_template(chat_template),
        auto_bos=auto_bos,
        auto_eos=auto_eos,
        max_length=max_length,
        min_frequency=min_frequency,
        limits=Limits(
            max_token_bytes=max_token_bytes, max_token_words=max_token_words, forbid=strings(forbid)
        ),
        min_word_count=min_word_count,
        max_words=max_words,
        keep_merges=keep_merges,
        script=script_names(strings(script)),
        balance=balance,
        parity=Parity.of(mix, parity, dev, global_merges),
    )
    run = RunOptions(memory=memory, workers=workers, ray=ray, progress=progress)
    require_at_least(1, "--hot-pairs", hot_pairs)
    budget = LoadingBudget(run, workspace.memory_needs(mix, settings.vocab_sizes, None).total)
    base = (
        None if extend is None else model_of(as_tokenizer(extend, pattern, budget, for_ids=False))
    )
    if base is None:
        settings = settings.with_defaults(mix.defaults)
        if pattern is not None and not SplitRules.from_pattern(pattern).splits_like(mix.rules):
            warn("--pattern is only for the tokenizer of --extend. The store's rules are used.")
    else:
        warn_of_other_splitting(base, mix.rules)
        if add_tokens is not None:
            settings = replace(settings, vocab_sizes=(base.vocab_size + add_tokens,))
    settings.check_base(base)
    folder = None if output is None else user_path(output).absolute()
    if folder is not None:
        require_writable_folder(folder)
    for destination in _destinations(folder, settings.vocab_sizes):
        check_can_save(destination)
    report_path = None if report is None else user_path(report)
    if report_path is not None:
        require_writable_file(report_path)
    if work_dir is None:
        work_dir = folder.parent if folder else user_cache_folder()

    with MemoryGauge() if report else nullcontext() as gauge:
        training = _Training(settings, mix, base, hot_pairs, run, Report(gauge, mix.scale), dev)
        tokenizers = training.run(user_path(work_dir), folder, report_path)
    return tokenizers if isinstance(vocab_size, Iterable) else tokenizers[0]


@dataclass
class _Training:
    settings: Settings
    mix: Mix
    base: Model | None
    hot_pairs: int | None
    options: RunOptions
    report: Report
    dev: list[Path]
    languages: Languages | None = None

    def run(self, work_dir: Path, output: Path | None, report: Path | None) -> list[Tokenizer]:
        sizes = self.settings.vocab_sizes
        first_size = self.base.vocab_size if self.base else 0
        disk_bytes = workspace.disk_needs(self.mix, first_size, prunes=self.settings.prunes)
        with workspace.entered(work_dir, self._name(output), disk_bytes) as place:
            if parity := self.settings.parity:
                self.languages = Languages.of(
                    self.mix, parity, self.dev, place.scratch, self.options
                )
            parallel = chain(*self.languages.parallel) if self.languages else ()
            needs = workspace.memory_needs(self.mix, self.settings.bpe_sizes, self.base, parallel)
            with start_workers(self.options, needs) as pool:
                outcome = self._learn(pool, place)
                if self.settings.algorithm == "unigram":
                    outcome = narrowed(outcome, pool, place, self.report, self.options.progress)
            with self.report.phase("save"):
                tokenizers = [outcome.tokenizer(size) for size in sizes]
                for tokenizer, folder in zip(
                    tokenizers, _destinations(output, sizes), strict=False
                ):
                    tokenizer.save(folder)
            if report is not None:
                self.report.write(report, outcome.figures(max(sizes)))
        outcome.report(len(self.report.rounds))
        return tokenizers

    def _name(self, output: Path | None) -> str:
        """Equal for two runs only if one may go on from the other's checkpoint."""
        base = self.base.fingerprint if self.base else None
        words = [self.mix.identity, self.mix.scale, self.mix.rules.to_json()]
        return json_checksum([words, self.settings.identity, base, str(output)])[:16]

    def _learn(self, pool: Pool, place: workspace.Workspace) -> Outcome:
        settings, mix, vocab_size = self.settings, self.mix, max(self.settings.bpe_sizes)
        with self.report.phase("prepare"):
            pruned = None
            if settings.prunes:
                least = settings.min_word_count or 1
                pruned = prune(mix, least, settings.max_words, pool, place.scratch)
            sources = pruned.sources if pruned else mix.sources
            characters = []
            if (self.base.unit if self.base else settings.unit) == "unicode":
                characters = frequent_characters(
                    sources, settings.alphabet_size, pool, settings.script
                )
            start = starting_model(settings, self.base, mix.rules, characters, mix.conventions)
            _require_room(start, min(settings.vocab_sizes), extends=self.base is not None)
            learned = Learned.load(place.checkpoint)
            if learned:
                log.info("Resuming after %s.", counted(len(learned), "merge"))
            standing = workspace.standing_memory(mix, settings.bpe_sizes, self.base)
            rounds = Rounds(
                model=start,
                vocabulary=settings.bpe_limits.vocabulary(start, settings.script),
                learned=learned,
                sources=sources,
                vocab_size=vocab_size,
                least_count=max(settings.min_frequency * mix.scale, 1),
                most_hot_pairs=self.hot_pairs,
                room=TokenRoom(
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
        if self.languages and rounds.tokens:
            self.languages.report(mix, rounds.tokens)
        return Outcome(settings, mix, self.base, start, pruned, learned)


def _destinations(output: Path | None, sizes: Sequence[int]) -> list[Path]:
    if output is None:
        return []
    return [output / str(size) for size in sizes] if len(sizes) > 1 else [output]


def _require_room(start: Model, vocab_size: int, *, extends: bool) -> None:
    if vocab_size < start.vocab_size:
        base = "the tokenizer to extend, " * extends
        lower = ", or lower --keep-merges" * extends
        lower += ", or lower --alphabet-size" * (start.unit == "unicode")
        asked = f"A vocabulary of {vocab_size}" if extends else f"--vocab-size {vocab_size}"
        raise Error(
            f"{asked} is too small: {base}the alphabet and the special tokens "
            f"take {start.vocab_size} ids. Ask for at least that many{lower}."
        )
