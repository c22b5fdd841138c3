"""`mmbpe.select`"""

import logging
import os
import shutil
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, Unpack

from mmbpe.cache import layout
from mmbpe.cache.info import is_cache
from mmbpe.cache.locks import clear_up_after
from mmbpe.cache.read.token_cache import TokenCache, as_cache, manifest_of
from mmbpe.cache.select.documents import ChosenDocuments
from mmbpe.cache.select.duplicates import Deduplication
from mmbpe.cache.select.passes import Kept, Parts, Passes
from mmbpe.cache.select.split import HashSplit
from mmbpe.cache.select.step import SelectionStep
from mmbpe.cache.select.summary import summary_lines
from mmbpe.cache.view import holding, refuse_unlike, view_path, write_view
from mmbpe.corpus.options import FormatKeywords
from mmbpe.corpus.sources.remote.addresses import is_address, shown
from mmbpe.errors import Error, UsageError, warn
from mmbpe.keywords import keywords_checked
from mmbpe.runtime import budget, files, progress
from mmbpe.runtime.arrays import Int64s
from mmbpe.runtime.budget import Needs, RunOptions
from mmbpe.runtime.files import StrPath
from mmbpe.runtime.integrity import Damaged, Json, json_checksum
from mmbpe.runtime.pool.processes import start_workers
from mmbpe.runtime.profiling import profiled
from mmbpe.runtime.sizes import MIB, counted

if TYPE_CHECKING:
    from mmbpe.tokenizer.tokenizer import TokenizerSource

_DRIVER_MEMORY = 24 * MIB  # for writing the view
_TABLE_MEMORY = 12 * MIB
_STRETCH_MEMORY = 8 * MIB
_VIEW_MEMORY = 25 * MIB  # the pages of its index that a reader keeps
_LIBRARY_BYTES = 16 * MIB  # the code of Python and numpy, which is mapped only once
_SECONDS_WORTH_A_WORKER = 0.25

log = logging.getLogger(__name__)


class BenchmarkKeywords(FormatKeywords, total=False):
    """The options of reading that `select` takes. None of them leaves records out."""

    overlap_split: str | Sequence[str] | None


@keywords_checked
@profiled
def select(
    caches: TokenCache | StrPath | Iterable[TokenCache | StrPath],
    *,
    documents: Iterable[Any] | None = None,
    where: str | None = None,
    dedup: bool = False,
    exclude_overlap: StrPath | Iterable[StrPath] | None = None,
    ngram: int | None = None,
    split: str | None = None,
    val_fraction: float | None = None,
    seed: int | None = None,
    tokenizer: "TokenizerSource | None" = None,
    pattern: str | None = None,
    storage_options: Mapping[str, Any] | None = None,
    cache_dir: StrPath | None = None,
    memory: int | str | None = None,
    workers: int | None = None,
    ray: str | None = None,
    progress: bool = False,
    cpu_profile: StrPath | None = None,
    memory_profile: StrPath | None = None,
    **reading: Unpack[BenchmarkKeywords],
) -> TokenCache:
    """A view: a cache of some of the documents of `caches`, with no copy of their ids.

    >>> cache = mmbpe.encode(texts=["Hi", "Hello world", "Hello world", "Bye now"], tokenizer=gpt2)
    >>> view = mmbpe.select(cache, where="tokens > 2", dedup=True)
    >>> [gpt2.decode(ids, skip_special=True) for ids in view]
    ['Hello world', 'Bye now']

    `caches` are one or more caches or views, or their paths, taken end to end. `documents` has
    numbers among them, in the order wanted, or a bool for each. It applies first. The other
    keywords are the options of `mmbpe select`, and apply in this order:

    `where` is an expression over the columns that `encode` kept, and `tokens`. `dedup` keeps the
    first of the documents that have equal ids. `exclude_overlap` drops those that share a run of
    `ngram` tokens (by default 13), or a short item, with these benchmarks. `split` is "val" for
    `val_fraction` of them (by default 0.01), chosen by `seed` and a hash of their ids, or "train"
    for the others.

    `overlap_split`, `column`, `format` and the like say how the benchmarks are read. `tokenizer` is
    needed only where that of the caches cannot be found.

    A view that exists is found at once, and an interrupted call goes on where it stopped.
    """
    if split is None and (val_fraction is not None or seed is not None):
        option = "--seed" if val_fraction is None else "--val-fraction"
        raise UsageError(f"{option} does nothing without --split. Add --split train or val.")
    running = RunOptions(memory=memory, workers=workers, ray=ray, progress=progress)
    opened = _opened(caches)
    steps: list[SelectionStep] = []
    if where is not None:
        from mmbpe.cache.select.condition import Condition

        steps.append(Condition(where, opened))
    if dedup:
        steps.append(Deduplication(opened))
    given = {"ngram": ngram, "tokenizer": tokenizer, "pattern": pattern, **reading}
    if exclude_overlap is not None and exclude_overlap not in ((), []):
        from mmbpe.cache.select.benchmark import Benchmark
        from mmbpe.cache.select.overlap import ExcludeOverlap

        benchmark = Benchmark(exclude_overlap, reading, storage_options)
        steps.append(ExcludeOverlap(benchmark, ngram, opened, tokenizer, pattern))
    elif idle := [name for name, value in given.items() if value not in (None, False, ())]:
        raise UsageError(f"--{idle[0].replace('_', '-')} does nothing without --exclude-overlap.")
    if split is not None:
        steps.append(HashSplit(split, val_fraction, seed))
    chosen = None if documents is None else ChosenDocuments(documents, opened)
    started, selection = time.monotonic(), Selection(opened, chosen, steps, running, cache_dir)
    view, is_new = selection.view()
    for line in summary_lines((manifest_of(view).view or {})["selection"]):
        log.info("%s", line)
    done = f"Selected in {time.monotonic() - started:.1f} s" if is_new else "Found the view"
    log.info(
        "%s: %s, %s.", done, counted(len(view), "document"), counted(len(view.tokens), "token")
    )
    return view


def _local(cache: TokenCache | StrPath) -> TokenCache:
    if is_address(place := cache.path if isinstance(cache, TokenCache) else cache):
        raise UsageError(
            f"{shown(str(place))} is an address, where a local cache is needed. Select before you "
            "export, or fetch it with `mmbpe export ADDRESS --format mmbpe -o FOLDER`."
        )
    return as_cache(cache)


def _opened(caches: TokenCache | StrPath | Iterable[TokenCache | StrPath]) -> list[TokenCache]:
    given: Iterable[Any] = [caches] if isinstance(caches, str | os.PathLike) else caches
    if isinstance(given, Mapping):
        raise UsageError("select takes a list of caches. Their weights are for the Loader.")
    if not (opened := [*map(_local, given)]):
        raise UsageError("select needs a cache: what `encode` gave, or a list of them.")
    refuse_unlike(opened)
    if not any(map(len, opened)):
        raise Error(f"There is no document in {', '.join(map(os.fspath, opened))}.")
    return opened


@dataclass
class Selection:
    """What one call asks for. It finds the view, or else builds it."""

    caches: Sequence[TokenCache]
    chosen: ChosenDocuments | None
    steps: Sequence[SelectionStep]
    running: RunOptions
    cache_dir: StrPath | None

    def __post_init__(self) -> None:
        sources = [(each.encoding_key, each.identity) for each in map(manifest_of, self.caches)]
        own = [step.identity for step in (self.chosen, *self.steps) if step]
        self._identity = json_checksum([sources, own])
        self._path = view_path(self.caches, self._identity, self.cache_dir)
        self._folder = layout.progress_folder(self._path)

    def view(self) -> tuple[TokenCache, bool]:
        """And whether it is new."""
        with files.explained_os_errors(self._path.parent):
            if (view := self._found(warns=False)) is not None:
                self._clear_up()
                return view, False
            with holding(self.caches, self._path, self._identity) as scratch:
                is_new = (view := self._found(warns=True)) is None  # else this one waited for it
                try:
                    view = self._built(scratch) if view is None else view
                    shutil.rmtree(self._folder, ignore_errors=True)
                finally:
                    files.remove_if_empty(self._folder)
            return view, is_new

    def _found(self, *, warns: bool) -> TokenCache | None:
        if is_cache(self._path):
            try:
                return TokenCache.open(self._path)
            except Damaged as damage:
                if warns:
                    warn(f"{damage.fault} The view is made again.")
        return None

    def _clear_up(self) -> None:
        """After a run that was killed when its view was whole."""
        shutil.rmtree(self._folder, ignore_errors=True)
        clear_up_after(layout.KeyFolder.of(self._path), self._identity)

    def _built(self, scratch: Path) -> TokenCache:
        caches, left = self.caches, _everything(self.caches)
        record: Json = {"documents": left.documents, "tokens": left.tokens, "steps": []}
        if self.chosen and not self.steps:
            with budget.alone_in_budget(self.running, Needs(driver=_DRIVER_MEMORY, tables=0)):
                after = Kept(None, self.chosen.count, self.chosen.tokens())
                record["steps"].append(_entry(self.chosen.title, left, after))
                return self._written(caches, self.chosen.numbers(), after, record, scratch)
        if self.chosen:  # which may repeat documents, in any order, so the steps read its view
            first, _ = Selection(caches, self.chosen, [], self.running, self.cache_dir).view()
            caches, left, before = [first], _everything([first]), left
            record["steps"].append(_entry(self.chosen.title, before, left))
        files.make_folder(self._folder)
        for step in self.steps:
            step.prepare(self.running, self._folder)
        parts = Parts(caches, self._folder, scratch)
        seconds = sum(step.seconds(left.documents, left.tokens) for step in self.steps)
        most_workers = min(max(int(seconds / _SECONDS_WORTH_A_WORKER), 1), len(parts))
        with start_workers(self.running, replace(self._needs(), most_workers=most_workers)) as pool:
            passes = Passes(parts, pool, self.running.progress)
            for number, step in enumerate(self.steps):
                before, (left, report) = left, step.apply(passes, str(number), left)
                record["steps"].append(_entry(step.title, before, left) | report)
                if not left.documents:
                    shutil.rmtree(self._folder, ignore_errors=True)
                    raise _emptied(record, before)
        return self._written(caches, parts.numbers(left), left, record, scratch)

    def _needs(self) -> Needs:
        pages = _VIEW_MEMORY * bool(self.chosen or any(manifest_of(c).view for c in self.caches))
        return Needs(
            driver=_DRIVER_MEMORY + sum(step.driver_memory for step in self.steps),
            tables=_TABLE_MEMORY,
            reserve=_STRETCH_MEMORY + pages + sum(step.memory for step in self.steps),
            shared=_LIBRARY_BYTES,
        )

    def _written(
        self,
        caches: Sequence[TokenCache],
        numbers: Iterable[Int64s],
        left: Kept,
        record: Json,
        scratch: Path,
    ) -> TokenCache:
        def shown() -> Iterator[Int64s]:
            for some in numbers:
                yield some
                progress.advance(len(some))

        enabled = self.running.progress
        with progress.show_progress("Writing", left.documents, "documents", enabled=enabled):
            view = write_view(caches, shown(), self._identity, record, self._path, scratch)
        assert (len(view), len(view.tokens)) == (left.documents, left.tokens)
        return view


def _everything(caches: Sequence[TokenCache]) -> Kept:
    return Kept(None, sum(map(len, caches)), sum(len(cache.tokens) for cache in caches))


def _entry(title: str, before: Kept, after: Kept) -> Json:
    """Repeats among `documents=` can make these negative."""
    return {
        "step": title,
        "documents_removed": before.documents - after.documents,
        "tokens_removed": before.tokens - after.tokens,
    }


def _emptied(record: Json, before: Kept) -> Error:
    *earlier, last = record["steps"]
    after = f" left by {' and '.join(each['step'] for each in earlier)}" if earlier else ""
    return Error(
        f"{last['step']} keeps none of the {counted(before.documents, 'document')}{after}, and a "
        "view cannot be empty. Change that option."
        + "".join(f"\n  {note}" for note in last.get("notes", ()))
    )
