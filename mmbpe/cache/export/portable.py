"""Writes a cache as a folder that needs nothing outside it.

The ids are written anew, since a shared segment may also hold documents of other caches.
"""

import shutil
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing, contextmanager, suppress
from dataclasses import replace
from functools import partial
from itertools import groupby
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import BinaryIO, Protocol, TypeAlias, TypeVar

import numpy as np

from mmbpe.cache import layout
from mmbpe.cache.columns import column_chunks, column_names, reader_of
from mmbpe.cache.columns.stored import StoredColumn, columns_in, listing_of, stream_column
from mmbpe.cache.document_sources import records_before_shard, writing_sources
from mmbpe.cache.export.chunks import ChunkStart, chunks_of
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
from mmbpe.corpus.outputs.bucket import Digest
from mmbpe.corpus.outputs.destination import Destination, with_progress
from mmbpe.corpus.outputs.upload import Upload
from mmbpe.errors import Error, UsageError
from mmbpe.runtime import files
from mmbpe.runtime.arrays import Int64s, bounds_of, rows_at
from mmbpe.runtime.integrity import Damaged, Json, OutputFile, file_checksum

_Gaps: TypeAlias = Callable[[int, int, bool], Int64s]  # see `_sources_of`
_Stored = TypeVar("_Stored", Segment, StoredColumn)

_SEGMENT_TOKENS = 1 << 28
_WRITTEN = ".mmbpe-segments"  # during an export, each checksum that it or an earlier one wrote
_SEGMENT_NAME = f"{layout.OWN_SEGMENTS}/{{}}{layout.SEGMENT_SUFFIX}"
_COLUMN_NAME = f"{{}}{layout.COLUMN_SUFFIX}"


class _Keep(Protocol):
    """Stores a file under a `name` that has its checksum in place of `{}`."""

    def __call__(self, write: Callable[[BinaryIO], _Stored], name: str) -> _Stored: ...


def write_portable(cache: TokenCache, folder: Destination) -> list[Destination]:
    """The manifest comes last, so a folder that opens is whole."""
    if folder.local:
        _write_locally(cache, folder.local)
    else:
        _upload(cache, folder)
    return [folder]


def _write_locally(cache: TokenCache, folder: Path) -> None:
    """It replaces an earlier export."""
    if folder.resolve() == cache.path:
        raise UsageError(f"{folder} is the cache itself. Choose another folder.")
    for name in layout.OWN_FILES:
        if (folder / name).exists() and not (is_cache(folder) and is_portable(folder)):
            raise _foreign(folder, name)
    used: set[Path] = set()
    manifest = folder / layout.MANIFEST

    def keep(write: Callable[[BinaryIO], _Stored], name: str) -> _Stored:
        with (draft := scratch / "draft").open("wb") as file:
            stored = write(with_progress(file))
        files.sync_file(draft)
        _note(folder, [stored])
        used.add(files.move(draft, folder / name.format(stored.checksum)))
        return stored

    files.make_folder(folder / layout.OWN_SEGMENTS)
    with (
        files.drafting(manifest) as drafts,
        files.scratch_folder(folder / ".mmbpe-export") as scratch,
    ):
        with suppress(Error):  # there may be no earlier export
            _note(folder, Manifest.read(folder).segments)
            _note(folder, columns_in(folder).values())
        originals = _write_contents(cache, scratch, keep)
        for each in {path.parent for path in used}:
            files.sync_folder(each)
        for name, original in originals.items():
            with drafts.open(folder / name) as file:
                _copy(original, file)
        # An old manifest must never describe new files. An equal one does no harm.
        if manifest.exists() and manifest.read_bytes() != originals[layout.MANIFEST].read_bytes():
            drafts.remove_old(manifest, folder / layout.SOURCES)
        if layout.COLUMNS not in originals:
            drafts.remove_old(folder / layout.COLUMNS)
        drafts.publish(*(folder / name for name in originals if name != layout.MANIFEST))
        drafts.publish(manifest)
        _delete_unused(folder, used)
        for path in counts_in(folder):
            if _is_old_count(path.name, cache):
                files.delete(path)


def _upload(cache: TokenCache, folder: Destination) -> None:
    upload = folder.upload(layout.MANIFEST)
    size = len(cache.tokens) * cache.dtype.itemsize
    upload.expect(min(size, _SEGMENT_TOKENS * cache.dtype.itemsize), size)
    old = _earlier_export(upload, folder, manifest_of(cache).identity)
    if old:
        old |= {name: None for name in upload.names() if _is_old_count(name, cache)}
    with TemporaryDirectory(prefix="mmbpe-export-") as scratch:  # for the tables of a segment
        for name, original in _write_contents(cache, Path(scratch), upload.add_by_content).items():
            upload.add(
                name, partial(_copy, original), is_optional=name.endswith(layout.COUNTS_SUFFIX)
            )
        upload.finish(layout.OWN_FILES, old)


def _earlier_export(upload: Upload, folder: Destination, identity: str) -> dict[str, Digest | None]:
    """Its files that are named by their checksums."""
    old: dict[str, Digest | None] = {}
    for name, key, form in (
        (layout.MANIFEST, "segments", _SEGMENT_NAME),
        (layout.COLUMNS, "columns", _COLUMN_NAME),
    ):
        if (data := upload.read(name)) is None:
            continue
        if layout.FORMAT.name.encode() not in data[:100]:
            raise _foreign(folder, name)
        with suppress(Damaged):  # and then it lists nothing
            record = layout.FORMAT.loads(data, Path(name))
            if name == layout.MANIFEST and not record.get("portable"):
                raise _foreign(folder, name)
            if record.get("identity", identity) != identity and not folder.overwrite:
                raise upload.in_the_way(name)
            for each in record[key]:
                old[form.format(each["checksum"])] = Digest(each["size"], each["checksum"])
    return old


def _is_old_count(name: str, cache: TokenCache) -> bool:
    is_own = name.startswith(manifest_of(cache).identity[:24])
    return bool(layout.COUNTS_NAME.fullmatch(name)) and not is_own


def _foreign(folder: Path | Destination, name: str) -> Error:
    return UsageError(f"{folder} has a {name} that is no export's. Choose another folder.")


def _write_contents(cache: TokenCache, scratch: Path, keep: _Keep) -> dict[str, Path]:
    """Keeps the segments and the columns. Gives where each other file lies, the manifest last."""
    with _sources_of(cache, scratch / layout.SOURCES) as gaps:
        runs = []
        for _, chunks in groupby(chunks_of(cache), lambda chunk: chunk.start // _SEGMENT_TOKENS):
            write = partial(_write_segment, cache, next(chunks).place, gaps, scratch)
            segment = keep(write, _SEGMENT_NAME)
            runs.append(Run(segment, 0, segment.tokens, 0, segment.documents))
    sources = _record_of_sources(cache, scratch / layout.SOURCES)
    manifest = replace(manifest_of(cache), runs=runs, sources=sources, portable=True, view=None)
    originals = {name: scratch / name for name in manifest.own_files}
    originals[layout.TOKEN_LENGTHS] = bases_of(cache)[0].path / layout.TOKEN_LENGTHS
    originals |= {name: scratch / name for name in copy_counts(cache, scratch)}
    names = column_names(cache)
    columns = {name: keep(partial(_write_column, cache, name), _COLUMN_NAME) for name in names}
    if columns:
        originals[layout.COLUMNS] = scratch / layout.COLUMNS
        originals[layout.COLUMNS].write_bytes(listing_of(manifest.identity, columns))
    manifest.write(scratch)
    return originals | {layout.MANIFEST: scratch / layout.MANIFEST}


def _copy(original: Path, file: BinaryIO) -> None:
    with original.open("rb", 0) as source:
        shutil.copyfileobj(source, file)


def _write_column(cache: TokenCache, name: str, file: BinaryIO) -> StoredColumn:
    chunks = column_chunks(cache, [reader := reader_of(cache, name)], 0, len(cache))
    values = (value for *_, [array] in chunks for value in array.to_pylist())
    return stream_column(values, reader.kinds, file)


def _note(folder: Path, stored: Iterable[Segment | StoredColumn]) -> None:
    with (folder / _WRITTEN).open("a", encoding="ascii") as file:
        file.writelines(f"{each.checksum}\n" for each in stored)


def _delete_unused(folder: Path, used: set[Path]) -> None:
    if (folder / _WRITTEN).exists():
        written = layout.CHECKSUM.findall((folder / _WRITTEN).read_text("ascii", "replace"))
        for form in (_SEGMENT_NAME, _COLUMN_NAME):
            for path in {folder / form.format(checksum) for checksum in written} - used:
                files.delete(path)
        files.delete(folder / _WRITTEN)


@contextmanager
def _sources_of(cache: TokenCache, path: Path) -> Iterator[_Gaps]:
    """Writes any sources, and gives the gaps of the documents from a start up to a stop.

    They are to be asked for in order, and may be again from where a call said that a segment opens.
    """
    stored, bases = stored_runs_of(cache), bases_of(cache)
    if not all(manifest_of(base).sources for base in bases):
        yield lambda start, stop, _: np.zeros(stop - start, np.int64)
        return
    if not manifest_of(cache).view:
        with path.open("wb") as file:
            _copy(cache.path / layout.SOURCES, file)
        yield lambda start, stop, _: stored.gaps(start, stop)
        return
    firsts = bounds_of([len(base) for base in bases], np.int64)
    state, done = (-1, 0, 0, 0), 0
    openings: dict[int, tuple[int, int, int, int]] = {}

    def gaps(start: int, stop: int, opens: bool) -> Int64s:
        """A document that the view leaves out widens the gap, as a bad record does."""
        nonlocal state, done
        latest, low, high, shift = openings.setdefault(start, state) if opens else state
        _, which, numbers = origins(cache, start, stop)
        shifts = []
        for document, (base, number) in enumerate(np.c_[which, numbers].tolist(), start):
            if base != latest or not low <= number < high:
                stretch, high = numbered_stretch(bases[base], number)
                if document >= done:
                    add_stretch(document, *stretch[1:])
                latest, low, shift = base, stretch.first_document, document - stretch.first_document
            shifts.append(shift - document)
        state, done = (latest, low, high, shift), max(done, stop)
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


def _write_segment(
    cache: TokenCache, first: ChunkStart, gaps: _Gaps, scratch: Path, file: BinaryIO
) -> Segment:
    runs, compress = runs_of(cache), manifest_of(cache).compressed
    with closing(SegmentWriter(OutputFile(file), scratch, cache.dtype, compress)) as writer:
        for start, stop, ends, document in chunks_of(cache, first):
            if start // _SEGMENT_TOKENS != first.token // _SEGMENT_TOKENS:
                break
            mask = runs.mask(start, stop) if runs.has_mask else None
            found = gaps(document, document + len(ends), (start, document) == first)
            writer.append(runs.ids(start, stop), ends, found, mask)
        return writer.finish()
