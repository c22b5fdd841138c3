"""`select --exclude-overlap`: drops the documents that share text with a benchmark.

There is a pass over the documents for each table, and all but the largest benchmarks fit in one.
"""

import gc
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np

from mmbpe.cache.own_tokenizer import tokenizer_of
from mmbpe.cache.read.token_cache import TokenCache, manifest_of, runs_of
from mmbpe.cache.select.benchmark import Benchmark
from mmbpe.cache.select.overlap_index import Index, IndexWriter, index_memory
from mmbpe.cache.select.overlap_table import Table
from mmbpe.cache.select.passes import ROWS, Bools, DocumentStretch, Facts, Kept, Parts, Passes
from mmbpe.cache.select.step import SelectionStep
from mmbpe.corpus.memory import ORDINARY_BYTES
from mmbpe.errors import Error, UsageError, printable, require_at_least, warn
from mmbpe.kernels.phrases import LONGEST
from mmbpe.runtime import progress
from mmbpe.runtime.arrays import Int64s, bounds_of, view
from mmbpe.runtime.budget import Needs, RunOptions, alone_in_budget
from mmbpe.runtime.files import atomic_write
from mmbpe.runtime.integrity import Json
from mmbpe.runtime.interpreter import release_freed_memory
from mmbpe.runtime.sizes import MIB, counted
from mmbpe.tokenizer.loading_budget import LoadingBudget
from mmbpe.tokenizer.token_bounds import cutter_of
from mmbpe.tokenizer.tokenizer import TokenizerSource, model_of

DEFAULT_NGRAM = 13

_RULES = 1  # raise it when other documents would be dropped
_LONGEST_NGRAM = 1000
_TOKENS_AT_ONCE = 1 << 17
_ITEMS_SHOWN, _ITEMS_COUNTED_AT_ONCE = 10, 1 << 19


class ExcludeOverlap(SelectionStep):
    label = "Searching"

    def __init__(
        self,
        benchmark: Benchmark,
        ngram: int | None,
        caches: Sequence[TokenCache],
        tokenizer: TokenizerSource | None,
        pattern: str | None,
    ) -> None:
        require_at_least(1, "--ngram", ngram)
        self._length = DEFAULT_NGRAM if ngram is None else int(ngram)
        if self._length > _LONGEST_NGRAM:
            raise UsageError(f"--ngram may be at most {_LONGEST_NGRAM:,}, not {ngram}.")
        self._benchmark = benchmark
        self._load_tokenizer = partial(tokenizer_of, caches[0], tokenizer, pattern)
        allowed = manifest_of(caches[0]).allow_special
        self._allow_special = allowed if isinstance(allowed, bool) else frozenset(allowed)
        names = benchmark.corpus.inputs
        self._names = " ".join(names[:3]) + f" and {len(names) - 3:,} more" * (len(names) > 3)
        self.title = f"--exclude-overlap {self._names}" + f" --ngram {ngram}" * bool(ngram)
        self.identity = ["overlap", _RULES, benchmark.identity, self._length]

    def prepare(self, running: RunOptions, folder: Path) -> None:
        """The tables come out the same each time, so those of a killed run are made anew."""
        self._index = index = Index(folder)
        index.delete_files()
        try:
            self._fill(index, running)
        except Error:
            index.delete_files()
            raise
        gc.collect()  # the tokenizer, for which the budget has no room beside the workers
        release_freed_memory()
        self.memory = max((table.memory for table in index.tables), default=0)

    def _fill(self, index: Index, running: RunOptions) -> None:
        model, benchmark = model_of(self._load_tokenizer(LoadingBudget(running))), self._benchmark
        alone = Needs(driver=index_memory(model), tables=0)
        survey = benchmark.corpus.survey(running, alone)
        self.driver_memory = survey.needs.reserve - ORDINARY_BYTES  # libraries stay loaded
        with (
            alone_in_budget(running, survey.needs),
            progress.show_progress(
                "Reading", survey.bytes, progress.BYTES, enabled=running.progress
            ),
        ):
            writer = IndexWriter(index, model, self._allow_special, self._length)
            for items in benchmark.items(cutter_of(model)):
                writer.add(items)
            writer.finish()
        for message in benchmark.account.warnings():
            warn(message)
        if not index.items:
            raise Error(f"There is no item in {self._names}. Check --exclude-overlap.")
        if not index.tables:
            warn(
                f"{self._names} has nothing to look for: {counted(index.items, 'item')}, none of "
                "them with enough words. No document is dropped for it. Check --column."
            )

    def seconds(self, documents: int, tokens: int) -> float:
        return tokens * 2e-8 * len(self._index.tables)

    def apply(self, passes: Passes, name: str, before: Kept) -> tuple[Kept, Json]:
        index, kept, hits = self._index, before, []
        for number, table in enumerate(index.tables):
            own = f"{name}-table{number}"
            # A copy, since a lone worker would else keep each table that it loaded.
            facts = passes.run(own, self.label, partial(_narrow, replace(table), kept))
            kept = Kept(own, facts["documents"], facts["tokens"])
            hits += [passes.parts.path(own, part, ROWS) for part in range(len(passes.parts))]
        counts = _most_often(hits, index.items)
        described = index.described(counts)
        top = [described[item] | {"documents": count} for item, count in counts.items()]
        facts_of_items = {"items": index.items, "items_sought": index.sought, "top_items": top}
        return kept, facts_of_items | {"notes": [*self._notes(top)]}

    def _notes(self, top: Sequence[Json]) -> Iterator[str]:
        index = self._index
        trivial = index.items - index.sought
        rest = f"; {trivial:,} of them too short or too plain to look for" * bool(trivial)
        yield f"Read {counted(index.items, 'item')} of {counted(index.tokens, 'token')}{rest}."
        yield from map(printable, self._benchmark.notes())
        for each in top:
            place = f"{each['file']}, record {each['record']:,}"
            line = f"{counted(each['documents'], 'document')}: {place}: {each['text']}"
            yield printable(" ".join(line.split()))


def _narrow(table: Table, before: Kept, parts: Parts, name: str, part: int) -> Facts:
    """The task's rows are the item that each dropped document counts for."""
    with atomic_write(parts.path(name, part, ROWS), durable=False) as rows:

        def masks() -> Iterator[tuple[DocumentStretch, Bools]]:
            for stretch in parts.stretches(part, before):
                items = _items_in(table, stretch)
                rows.write(items[items >= 0].data)
                yield stretch, stretch.kept & (items < 0)

        return parts.write_kept(name, part, masks())


def _items_in(table: Table, stretch: DocumentStretch) -> Int64s:
    """A document may be of any length, so it goes through windows, which overlap."""
    bounds, items = stretch.bounds, np.full(len(stretch.kept), -1, np.int64)
    for low in range(bounds[0], bounds[-1], _TOKENS_AT_ONCE):
        high = min(low + _TOKENS_AT_ONCE, int(bounds[-1]))
        first, stop = bounds.searchsorted(low, "right") - 1, bounds.searchsorted(high)
        low = max(low - max(table.length, LONGEST), int(bounds[first]))
        if (wanted := stretch.kept[first:stop] & (items[first:stop] < 0)).any():
            ids = view(runs_of(stretch.cache).raw_ids(low, high - low), stretch.cache.dtype.type)
            lengths = np.diff(bounds[first : stop + 1].clip(low, high))
            if not wanted.all():
                ids, lengths = ids[np.repeat(wanted, lengths)], lengths[wanted]
            found = table.items_in(ids.astype(np.uint32), bounds_of(lengths, np.int64))
            items[first:stop][wanted] = found
    return items


def _most_often(files: Sequence[Path], items: int) -> dict[int, int]:
    """How often the commonest items are in `files`, the commonest first."""
    best: list[tuple[int, int]] = []
    for low in range(0, items, _ITEMS_COUNTED_AT_ONCE):
        counts = np.zeros(min(items - low, _ITEMS_COUNTED_AT_ONCE), np.int64)
        for path in files:
            with path.open("rb") as file:
                while block := file.read(MIB):
                    hit = view(block, np.int64) - low
                    np.add.at(counts, hit[(hit >= 0) & (hit < len(counts))], 1)
        hit = np.flatnonzero(counts)
        hit = hit[np.argsort(-counts[hit], kind="stable")[:_ITEMS_SHOWN]]
        best += zip((hit + low).tolist(), counts[hit].tolist(), strict=True)
    return dict(sorted(best, key=lambda each: -each[1])[:_ITEMS_SHOWN])
