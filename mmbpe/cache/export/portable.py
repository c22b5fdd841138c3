"""Writes a cache as a folder that needs nothing outside it.

The ids are written anew, since a shared segment may also hold documents of other caches.
"""

import shutil
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, suppress
from dataclasses import replace
from itertools import groupby
from pathlib import Path
from typing import TypeAlias

import numpy as np

from mmbpe.cache import layout
from mmbpe.cache.columns import column_chunks, column_names, reader_of
from mmbpe.cache.columns.stored import columns_in, listing_of, write_column
from mmbpe.cache.document_sources import records_before_shard, writing_sources
from mmbpe.cache.export.chunks import chunks_of
from mmbpe.cache.info import counts_in, is_cache, is_portable
from mmbpe.cache.manifest import Manifest
from mmbpe.cache.read.token_cache import (
    TokenCache,
    bases_of,
    manifest_of,
    numbered_stretch,
    origins,
    runs_of,
    stored_runs_of,
)
from mmbpe.cache.row_counts import copy_counts
from mmbpe.cache.segment import Run, Segment, SegmentWriter
from mmbpe.errors import Error, UsageError
from mmbpe.runtime import files
from mmbpe.runtime.arrays import Int64s, bounds_of, rows_at
from mmbpe.runtime.integrity import Json, OutputFile, file_checksum

_Gaps: TypeAlias = Callable[[int, int], Int64s]  # of the documents from a start up to a stop

_SEGMENT_TOKENS = 1 << 28
_WRITTEN = ".mmbpe-segments"  # during an export, each segment that it or an earlier one wrote


def write_portable(cache: TokenCache, folder: Path) -> list[Path]:
    """The manifest comes last, so a folder that opens is whole. It replaces an earlier export."""
    if folder.resolve() == cache.path:
        raise UsageError(f"{folder} is the cache itself. Choose another folder.")
    for name in layout.OWN_FILES:
        if (folder / name).exists() and not (is_cache(folder) and is_portable(folder)):
            raise UsageError(f"{folder} has a {name} that is no export's. Choose another folder.")
    manifest, segments = manifest_of(cache), folder / layout.OWN_SEGMENTS
    files.make_folder(segments)
    with (
        files.drafting(folder / layout.MANIFEST) as drafts,
        files.scratch_folder(folder / ".mmbpe-export") as scratch,
    ):
        old_columns = []
        with suppress(Error):  # there may be no earlier export
            _note(folder, Manifest.read(folder).segments)
            old_columns = [column.path_in(folder) for column in columns_in(folder).values()]
        with _sources_of(cache, scratch / layout.SOURCES) as gaps:
            runs = list(_write_segments(cache, gaps, folder, scratch))
        files.sync_folder(segments)
        sources = _record_of_sources(cache, scratch / layout.SOURCES)
        manifest = replace(manifest, runs=runs, sources=sources, portable=True, view=None)
        (scratch / layout.TOKEN_LENGTHS).write_bytes(
            (cache.path / layout.TOKEN_LENGTHS).read_bytes()
        )
        columns = _write_columns(cache, scratch)
        counts = copy_counts(cache, scratch)
        copied = [folder / name for name in (*manifest.own_files, *counts, *columns)]
        for path in copied:
            with (scratch / path.name).open("rb") as original, drafts.open(path) as file:
                shutil.copyfileobj(original, file)
        manifest.write(scratch)
        record = (scratch / layout.MANIFEST).read_bytes()
        drafts.write(folder / layout.MANIFEST, record)
        # An old manifest must never describe new files. An equal one does no harm.
        if (folder / layout.MANIFEST).exists() and (
            folder / layout.MANIFEST
        ).read_bytes() != record:
            drafts.remove_old(folder / layout.MANIFEST, folder / layout.SOURCES)
        if not columns:
            drafts.remove_old(folder / layout.COLUMNS)
        drafts.publish(*copied)
        drafts.publish(folder / layout.MANIFEST)
        _delete_unused(folder, runs)
        for path in (*old_columns, *counts_in(folder)):
            if path.name not in columns and not path.name.startswith(manifest.identity[:24]):
                files.delete(path)
    return [folder]


def _write_columns(cache: TokenCache, scratch: Path) -> list[str]:
    """Gives the names of the files, with their list last."""
    columns = {}
    for name in column_names(cache):
        values = (value for _, array in column_chunks(cache, name) for value in array.to_pylist())
        columns[name] = write_column(values, reader_of(cache, name).kinds, scratch)
    (scratch / layout.COLUMNS).write_bytes(listing_of(columns))
    names = {column.path_in(scratch).name for column in columns.values()}
    return [*names, layout.COLUMNS] if names else []


def _note(folder: Path, segments: list[Segment]) -> None:
    with (folder / _WRITTEN).open("a", encoding="ascii") as file:
        file.writelines(f"{segment.checksum}\n" for segment in segments)


def _delete_unused(folder: Path, runs: list[Run]) -> None:
    if (folder / _WRITTEN).exists():
        written = layout.CHECKSUM.findall((folder / _WRITTEN).read_text("ascii", "replace"))
        for checksum in {*written} - {run.segment.checksum for run in runs}:
            files.delete(folder / layout.OWN_SEGMENTS / f"{checksum}{layout.SEGMENT_SUFFIX}")
        files.delete(folder / _WRITTEN)


@contextmanager
def _sources_of(cache: TokenCache, path: Path) -> Iterator[_Gaps]:
    """Writes the sources, if it has any. The gaps are to be asked for in order, each once."""
    stored, bases = stored_runs_of(cache), bases_of(cache)
    if not all(manifest_of(base).sources for base in bases):
        yield lambda start, stop: np.zeros(stop - start, np.int64)
        return
    if not manifest_of(cache).view:
        with (cache.path / layout.SOURCES).open("rb", 0) as original, path.open("wb") as file:
            shutil.copyfileobj(original, file)
        yield stored.gaps
        return
    firsts = bounds_of([len(base) for base in bases], np.int64)
    latest, low, high, shift = -1, 0, 0, 0

    def gaps(start: int, stop: int) -> Int64s:
        """A document that the view leaves out widens the gap, as a bad record does."""
        nonlocal latest, low, high, shift
        _, which, numbers = origins(cache, start, stop)
        shifts = []
        for document, (base, number) in enumerate(np.c_[which, numbers].tolist(), start):
            if base != latest or not low <= number < high:
                stretch, high = numbered_stretch(bases[base], number)
                add_stretch(document, *stretch[1:])
                latest, low, shift = base, stretch.first_document, document - stretch.first_document
            shifts.append(shift - document)
        found: Int64s = rows_at(firsts[which] + numbers, stored.gaps) + numbers
        return found + np.array(shifts, np.int64)

    with writing_sources(path) as add_stretch:
        yield gaps


def _record_of_sources(cache: TokenCache, path: Path) -> Json | None:
    if not path.exists():
        return None
    manifest = manifest_of(cache)
    if manifest.sources is None:  # a view's stretch keeps its anchor only if nothing can be counted
        unknown = {"shard_start": {"records": None}}
        return {"size": path.stat().st_size, "checksum": file_checksum(path), **unknown}
    is_inside_file = "shard_start" in manifest.sources
    if is_inside_file and (records := records_before_shard(cache.path, manifest)) is not None:
        return manifest.sources | {"shard_start": {"records": records}}
    return manifest.sources


def _write_segments(cache: TokenCache, gaps: _Gaps, folder: Path, scratch: Path) -> Iterator[Run]:
    runs, compress, draft = runs_of(cache), manifest_of(cache).compressed, scratch / "segment"
    for _, chunks in groupby(chunks_of(cache), lambda chunk: chunk.start // _SEGMENT_TOKENS):
        with (
            draft.open("wb") as file,
            closing(SegmentWriter(OutputFile(file), scratch, cache.dtype, compress)) as writer,
        ):
            for start, stop, ends, first in chunks:
                mask = runs.mask(start, stop) if runs.has_mask else None
                writer.append(runs.ids(start, stop), ends, gaps(first, first + len(ends)), mask)
            segment = writer.finish()
        files.sync_file(draft)
        _note(folder, [segment])
        files.move(draft, segment.path_in(folder / layout.OWN_SEGMENTS))
        yield Run(segment, 0, segment.tokens, 0, segment.documents)
