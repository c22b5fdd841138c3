"""Writes a cache as a folder that needs nothing outside it.

The ids are written anew, since a shared segment may also hold documents of other caches.
"""

import shutil
from collections.abc import Iterator
from contextlib import closing, suppress
from dataclasses import replace
from itertools import groupby
from pathlib import Path

from mmbpe.cache import layout
from mmbpe.cache.document_sources import records_before_shard
from mmbpe.cache.export.chunks import chunks_of
from mmbpe.cache.info import is_cache, is_portable
from mmbpe.cache.manifest import Manifest
from mmbpe.cache.read.token_cache import TokenCache, manifest_of, runs_of
from mmbpe.cache.segment import Run, Segment, SegmentWriter
from mmbpe.errors import Error, UsageError
from mmbpe.runtime import files
from mmbpe.runtime.integrity import OutputFile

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
    sources = manifest.sources
    is_inside_file = sources and "shard_start" in sources
    if is_inside_file and (records := records_before_shard(cache.path, manifest)) is not None:
        sources = {**(sources or {}), "shard_start": {"records": records}}
    files.make_folder(segments)
    copied = [folder / layout.TOKEN_LENGTHS] + [folder / layout.SOURCES] * bool(sources)
    with (
        files.drafting(folder / layout.MANIFEST) as drafts,
        files.scratch_folder(folder / ".mmbpe-export") as scratch,
    ):
        with suppress(Error):  # there may be no earlier export
            _note(folder, Manifest.read(folder).segments)
        runs = list(_write_segments(cache, folder, scratch))
        files.sync_folder(segments)
        for path in copied:
            with (cache.path / path.name).open("rb") as original, drafts.open(path) as file:
                shutil.copyfileobj(original, file)
        replace(manifest, runs=runs, sources=sources, portable=True).write(scratch)
        record = (scratch / layout.MANIFEST).read_bytes()
        drafts.write(folder / layout.MANIFEST, record)
        # An old manifest must never describe new files. An equal one does no harm.
        if (folder / layout.MANIFEST).exists() and (
            folder / layout.MANIFEST
        ).read_bytes() != record:
            drafts.remove_old(folder / layout.MANIFEST, folder / layout.SOURCES)
        drafts.publish(*copied)
        drafts.publish(folder / layout.MANIFEST)
        _delete_unused(folder, runs)
    return [folder]


def _note(folder: Path, segments: list[Segment]) -> None:
    with (folder / _WRITTEN).open("a", encoding="ascii") as file:
        file.writelines(f"{segment.checksum}\n" for segment in segments)


def _delete_unused(folder: Path, runs: list[Run]) -> None:
    if (folder / _WRITTEN).exists():
        written = layout.CHECKSUM.findall((folder / _WRITTEN).read_text("ascii", "replace"))
        for checksum in {*written} - {run.segment.checksum for run in runs}:
            files.delete(folder / layout.OWN_SEGMENTS / f"{checksum}{layout.SEGMENT_SUFFIX}")
        files.delete(folder / _WRITTEN)


def _write_segments(cache: TokenCache, folder: Path, scratch: Path) -> Iterator[Run]:
    runs, compress, draft = runs_of(cache), manifest_of(cache).compressed, scratch / "segment"
    for _, chunks in groupby(chunks_of(cache), lambda chunk: chunk.start // _SEGMENT_TOKENS):
        with (
            draft.open("wb") as file,
            closing(SegmentWriter(OutputFile(file), scratch, cache.dtype, compress)) as writer,
        ):
            for start, stop, ends, first in chunks:
                mask = runs.mask(start, stop) if runs.has_mask else None
                writer.append(
                    runs.ids(start, stop), ends, runs.gaps(first, first + len(ends)), mask
                )
            segment = writer.finish()
        files.sync_file(draft)
        _note(folder, [segment])
        files.move(draft, segment.path_in(folder / layout.OWN_SEGMENTS))
        yield Run(segment, 0, segment.tokens, 0, segment.documents)
