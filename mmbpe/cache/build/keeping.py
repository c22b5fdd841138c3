"""`encode --keep`: reads columns from the pieces that give a cache, and stores them in it.

This is a pass of its own, and the same whether the ids are made now or were made long ago.
"""

import logging
import marshal
import shutil
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from itertools import chain, compress
from pathlib import Path
from typing import Any

import numpy as np

from mmbpe.cache import layout
from mmbpe.cache.build.column_work import ColumnPart, ReadColumns
from mmbpe.cache.build.find import CacheFinder
from mmbpe.cache.build.memos import Memo, memorize, recall
from mmbpe.cache.columns.stored import StoredColumn, columns_in, listing_of, write_column
from mmbpe.cache.document_sources import first_documents
from mmbpe.cache.locks import folder_locked, shared_journal
from mmbpe.cache.publish import publish
from mmbpe.cache.read.stored_file import close_segments
from mmbpe.cache.read.token_cache import TokenCache, manifest_of, stored_runs_of
from mmbpe.corpus.audit import unbalanced
from mmbpe.corpus.columns import quoted
from mmbpe.corpus.memory import ORDINARY_BYTES
from mmbpe.corpus.piece import Piece
from mmbpe.corpus.sources.source import StreamPart
from mmbpe.errors import Error, UsageError, warn
from mmbpe.jobs.journal import Journal
from mmbpe.jobs.run import Job, in_chunks
from mmbpe.runtime import budget, files, progress
from mmbpe.runtime.integrity import Damaged, json_checksum

log = logging.getLogger(__name__)


def names_to_keep(keep: str | Iterable[str] | None) -> tuple[str, ...]:
    is_many = isinstance(keep, Iterable) and not isinstance(keep, str)
    names: list[Any] = [] if keep is None else [*keep] if is_many else [keep]
    for name in names:
        if not (isinstance(name, str) and name.strip(".[]")):
            raise UsageError(f"--keep needs the name of a column, such as score, not {name!r}.")
    return tuple(dict.fromkeys(names))


class ColumnKeeper:
    def __init__(self, finder: CacheFinder) -> None:
        self._finder, self._corpus, self.names = finder, finder.corpus, finder.corpus.kept
        self._work: ReadColumns | None = None
        self._ahead: dict[int, ColumnPart] = {}  # by the number of their task, until judged
        self._listing = Path()  # of the judged parts, which may be millions
        self._waiting: dict[int, list[Piece]] = {}
        self._judged = self._documents = 0
        self._are_there: set[str] = set()

    def found(self, cache: TokenCache) -> TokenCache | None:
        """The cache with all the columns, if nothing need be read for that."""
        if self.names and not self._is_named_by_columns:
            memo = None if self._corpus.has_stream else recall(self._finder.folder, self._memo)
            if not memo or (checked := self._finder.opened(memo.cache)) is None:
                return None
            cache = checked
        return None if self._missing_from(cache) else cache

    @contextmanager
    def reading_beside(self, job: Job, scratch: Path) -> Iterator[Job]:
        """Gives the job to encode with. Files are read before that, so a wrong name stops it."""
        if self.names and self._corpus.has_stream:
            work = self._begin(self.names, scratch)
            yield replace(job, pieces=self._tapped(work, job))
            self._read(work, job)
        else:
            if self.names:
                self._read(self._begin(self.names, scratch), job)
            yield job

    def _read(self, work: ReadColumns, job: Job) -> None:
        """All of its pieces that are not read yet."""

        def tasks() -> Iterator[tuple[int, list[Piece]]]:
            for number, pieces in enumerate(in_chunks(job.pieces)):
                if number >= self._judged and number not in self._ahead:
                    if (part := work.done_before(pieces)) is None:
                        yield number, self._waiting.get(number, pieces)
                        continue
                    self._accept(work, number, part)
                progress.advance(sum(piece.size for piece in pieces))

        with job.progress("Reading columns"):
            for (number, _), part in job.pool.map(work, tasks(), ahead=True):
                self._accept(work, number, part)
        self._refuse_lacking(work)

    def added_to(self, cache: TokenCache, scratch: Path) -> TokenCache:
        """`cache` with the columns, or its sibling if it has other values under their names."""
        if (found := self.found(cache)) is not None:
            self._clear_up()
            return found
        if (work := self._work) is None:
            names = self._missing_from(cache) if self._is_named_by_columns else self.names
            work = self._begin(names, scratch)
            journal = Journal(scratch, layout.FORMAT)  # never opened: each part records itself
            with self._finder.started(journal, scratch, one_pass=True) as job:
                self._read(work, job)
        columns = {name: self._written(work, name, cache, scratch) for name in work.names}
        if not self._install(columns, scratch, cache):
            self._install(columns, scratch, cache := self._sibling(cache, columns, scratch))
        if not self._corpus.has_stream and not self._is_named_by_columns:
            memorize(self._finder.folder, self._memo, Memo(cache.path, {}))
        self._clear_up()
        log.info("Kept %s.", ", ".join(f"{name} ({it.type})" for name, it in columns.items()))
        return cache

    @property
    def _is_named_by_columns(self) -> bool:
        """Whether the cache's name stands for every byte that a column could come from.

        A stream may be named by its text alone. And a part of a Parquet file ends with its text.
        """
        options = self._corpus.options
        is_partial = options.shard or options.max_docs or options.max_bytes
        return not (is_partial or self._corpus.has_stream)

    @property
    def _memo(self) -> str:
        return json_checksum([self._finder.memo, sorted(self.names)])

    @property
    def _folder(self) -> Path:
        """Only the holder of the build's lock uses it."""
        return self._finder.folder.column_parts / self._finder.likeness

    def _missing_from(self, cache: TokenCache) -> tuple[str, ...]:
        sound = self._sound_columns(cache) if self.names else {}
        return tuple(name for name in self.names if name not in sound)

    def _sound_columns(self, cache: TokenCache) -> dict[str, StoredColumn]:
        """Of those that are asked for, one that was written to since it was listed is read."""
        columns: dict[str, StoredColumn] = {}
        try:
            columns = columns_in(cache.path, manifest_of(cache).identity)
        except Damaged as damage:
            self._finder.report_damage(damage)
        for name in columns.keys() & self.names:
            try:
                columns[name].check_for_use(cache.path)
            except Damaged as damage:
                self._finder.report_damage(damage)
                del columns[name]
        return columns

    def _begin(self, names: tuple[str, ...], scratch: Path) -> ReadColumns:
        files.make_folder(folder := scratch if self._corpus.has_stream else self._folder)
        self._listing = scratch / "column-parts"
        self._listing.touch()
        self._work = ReadColumns(names, folder, self._corpus.options.on_error != "skip")
        return self._work

    def _clear_up(self) -> None:
        if self._work and not self._corpus.has_stream:
            files.delete_named(self._folder, layout.COLUMN_PART)
            with folder_locked(self._finder.folder.root):
                files.remove_if_empty(self._folder.parent)

    def _tapped(self, work: ReadColumns, job: Job) -> Iterator[Piece]:
        """The job's pieces. The driver reads those of a stream, which are gone once encoded."""
        work, pool = replace(work, shows_progress=False), job.pool
        for number, pieces in enumerate(in_chunks(job.pieces)):
            if isinstance(source := pieces[0].source, StreamPart):
                reserve = max(pool.spare_in_driver + ORDINARY_BYTES, pool.shares.reserve)
                try:
                    with budget.within(replace(pool.shares, reserve=reserve)):
                        self._accept(work, number, work((number, pieces)))
                except budget.Shortfall:  # so a copy waits for a worker, who can be given more
                    copy = shutil.copyfile(source.path, work.folder / f"waiting-{number}")
                    self._waiting[number] = [
                        replace(pieces[0], source=replace(source, path=str(copy)))
                    ]
            yield from pieces

    def _accept(self, work: ReadColumns, number: int, part: ColumnPart) -> None:
        """Parts are judged in their order, so that the workers have no say in a stop."""
        self._ahead[number] = part
        while following := self._ahead.pop(self._judged, None):
            with self._listing.open("ab") as file:
                marshal.dump(tuple(following), file)
            self._judged += 1
            self._documents += sum(following.documents)
            self._are_there.update(following.are_there)
            work.refuse_if_long_lacking(self._are_there, self._documents)

    def _parts(self) -> Iterator[ColumnPart]:
        with self._listing.open("rb") as file:
            yield from (ColumnPart(*marshal.load(file)) for _ in range(self._judged))

    def _refuse_lacking(self, work: ReadColumns) -> None:
        is_shard = bool(self._finder.shard)
        for name in work.names if self._documents else ():
            if name not in self._are_there:
                fault = f"No document has a column {quoted([name])}."
                if work.stops_early or not is_shard:
                    self._clear_up()
                    more = " If other shards have it, pass --on-error skip." * is_shard
                    raise Error(f"{fault} Check --keep; `mmbpe peek` shows the columns.{more}")
                warn(f"{fault} In this shard, it is all nulls.")

    def _written(
        self, work: ReadColumns, name: str, cache: TokenCache, scratch: Path
    ) -> StoredColumn:
        parts = self._parts
        kinds = {kind for part in parts() for kind in part.kinds[work.names.index(name)]}
        batches: Iterator[Iterable[Any]]
        if self._documents == len(cache):
            batches = (values for part in parts() for *_, values in work.batches_in(part, name))
        elif manifest_of(cache).chat:
            batches = _of_chats_taken(cache, work, parts, name)
        else:
            raise unbalanced(f"{len(cache):,} documents have {self._documents:,} values to keep")
        return write_column(chain.from_iterable(batches), kinds, scratch)

    def _install(self, columns: dict[str, StoredColumn], scratch: Path, cache: TokenCache) -> bool:
        """False, with nothing changed, if that would replace values that somebody may be using."""
        with folder_locked(self._finder.folder.root):
            listed = self._sound_columns(cache)
            if any(listed.get(name, it).checksum != it.checksum for name, it in columns.items()):
                return False
            for column in {it.checksum: it for it in columns.values()}.values():
                close_segments()  # it may take the place of a damaged one
                files.move(column.path_in(scratch), column.path_in(cache.path))
            files.sync_folder(cache.path)
            with files.atomic_write(scratch / layout.COLUMNS, alone=True) as file:
                file.write(listing_of(manifest_of(cache).identity, listed | columns))
            files.move(scratch / layout.COLUMNS, cache.path / layout.COLUMNS)
            files.sync_folder(cache.path)
        return True

    def _sibling(
        self, cache: TokenCache, columns: dict[str, StoredColumn], scratch: Path
    ) -> TokenCache:
        """A cache of the same segments, which is named by its columns too."""
        folder, manifest = self._finder.folder, manifest_of(cache)
        checksums = {name: column.checksum for name, column in columns.items()}
        manifest = replace(manifest, identity=json_checksum([manifest.identity, checksums]))
        (draft := scratch / "sibling").mkdir()
        for name in manifest.own_files:
            shutil.copyfile(cache.path / name, draft / name)
        path = folder.cache_path(manifest.identity)
        with shared_journal(folder).in_use(self._finder.report_damage) as journal, journal.opened():
            journal.write_note(path.name, True)
        publish(manifest, draft, path)
        log.info("%s has the same ids with other values, so this is a new cache.", cache.path)
        return TokenCache(path, manifest)


def _of_chats_taken(
    cache: TokenCache, work: ReadColumns, parts: Callable[[], Iterator[ColumnPart]], name: str
) -> Iterator[Iterable[Any]]:
    """Only rendering tells which chats are bad, so the cache is asked which records it holds."""
    firsts = first_documents(cache.path / layout.SOURCES)
    counts = np.fromiter(chain.from_iterable(part.documents for part in parts()), np.int64)
    bounds = np.full(len(counts) + 1, len(cache))
    if len(firsts) == len(counts):
        bounds[:-1] = firsts
    elif len(firsts) == np.count_nonzero(counts):  # version 2 lists no piece without a document
        bounds[:-1][counts > 0] = firsts
        bounds = np.minimum.accumulate(bounds[::-1])[::-1]
    else:
        raise Error(
            f"{cache.path} is from a release that did not record all that --keep needs. Run the "
            "same command with another --cache-dir."
        )
    document = pieces_before = 0
    for part in parts():
        for owner, records, values in work.batches_in(part, name):
            first, stop = bounds[pieces_before + owner :][:2].tolist()
            stop = min(stop, document + len(records))
            held = np.arange(document, stop) - first + stored_runs_of(cache).gaps(document, stop)
            is_taken = np.isin(records, held)
            document += int(is_taken.sum())
            yield compress(values, is_taken)
        pieces_before += len(part.documents)
    if document != len(cache):
        raise unbalanced(f"{len(cache):,} chats have {document:,} values to keep")
