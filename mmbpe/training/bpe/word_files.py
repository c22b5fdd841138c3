"""The words of each source as token ids, rewritten in every round and kept for a restart."""

from dataclasses import dataclass, replace
from pathlib import Path

from mmbpe.errors import Error
from mmbpe.runtime.files import explained_os_errors
from mmbpe.runtime.integrity import json_checksum
from mmbpe.runtime.pool.pool import Pool
from mmbpe.training.bpe.pages import read_pages
from mmbpe.training.weighted_chunks import WeightedChunk, shared_out

_FILES_OF_A_WORKER = 4


@dataclass(frozen=True)
class WordFile:
    source: WeightedChunk
    stem: Path
    merges: int | None = None  # how many learned merges it has seen; None before it is written

    @property
    def path(self) -> Path:
        return self.stem.with_name(f"{self.stem.name}.{self.merges}")

    def after(self, merges: int | None) -> "WordFile":
        return replace(self, merges=merges)


Portion = list[WordFile]  # what one task works on, in the order of the texts


def portions_of(
    sources: list[WeightedChunk], folder: Path, merges: int, pool: Pool
) -> list[Portion]:
    """A portion for each worker, with the files that a stopped run left in `folder`.

    They only save time: one that is damaged, or ahead of the `merges` known, is made again.
    """
    with explained_os_errors(folder):
        folder.mkdir(exist_ok=True)
        left = set(folder.iterdir())
    found = sorted(
        (int(path.suffix[1:]), path.stem) for path in left if path.suffix[1:].isdecimal()
    )
    latest = {stem: seen for seen, stem in found if seen <= merges}
    files = []
    parts = _parts_of_a_chunk(len(sources), pool.shares.workers)
    for number, whole in enumerate(sources):
        content = [number, whole.chunk.checksum, whole.factor, whole.above, whole.ties]
        for source in whole.divided(parts):
            pages = [source.pages.start, source.pages.stop] if source.pages else []
            stem = json_checksum(content + pages)[:16]
            files.append(WordFile(source, folder / stem, latest.get(stem)))
    portions = shared_out(files, pool.shares.workers, lambda file: file.source)
    portions = [sorted(each, key=lambda file: file.source.text) for each in portions]
    if latest:
        portions = [checked for _, checked in pool.map(_without_damaged, portions)]
    with explained_os_errors(folder):
        for path in left.difference(file.path for portion in portions for file in portion):
            path.unlink()
    return portions


def _parts_of_a_chunk(chunks: int, workers: int) -> int:
    """So that each worker has a few files, unless whole chunks already share out evenly."""
    return -(-_FILES_OF_A_WORKER * workers // chunks) if chunks % workers else 1


def _without_damaged(portion: Portion) -> Portion:
    return [file if _is_whole(file.path) else file.after(None) for file in portion]


def _is_whole(path: Path) -> bool:
    try:
        for _ in read_pages(path):
            pass
    except Error:
        return False
    return True
