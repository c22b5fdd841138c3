"""Reads the inputs of an older cache once more, without encoding them, for what it does not record.

mmbpe 0.2 did not count special tokens. mmbpe 0.1 misread some files, and a cache's name does not
show it. A cache that differs from what is read today stays, beside the right one.
"""

from collections.abc import Iterable
from dataclasses import dataclass, field

import numpy as np

from mmbpe.cache.build.special_counts import RunningCounts, SpecialCounter, SpecialCounts
from mmbpe.cache.manifest import Manifest
from mmbpe.corpus.batch import CutFinder, size_of
from mmbpe.corpus.planning.piece import Piece
from mmbpe.corpus.statistics import ReadStatistics
from mmbpe.jobs.run import Job, in_chunks
from mmbpe.runtime.integrity import json_checksum
from mmbpe.tokenizer.model import Model

_BYTES_PER_TOKEN = 4  # roughly


def identity_beside(identity: str) -> str:
    """Of the right cache, where a misread one has the name."""
    return json_checksum([identity, "read again"])


def agrees(manifest: Manifest, read: ReadStatistics) -> bool:
    totals = ("documents", "bytes", "skipped")
    return all(manifest.statistics[name] == getattr(read, name) for name in totals)


@dataclass
class Reread:
    statistics: ReadStatistics = field(default_factory=ReadStatistics)
    special: SpecialCounts = field(default_factory=SpecialCounts)
    ended: int = 0  # documents

    def add(self, later: "Reread") -> None:
        self.statistics.add(later.statistics)
        self.special.add(later.special, self.ended)
        self.ended += later.ended


class Rereader:
    def __init__(self, model: Model, cutter: CutFinder) -> None:
        self._counter, self._cutter = SpecialCounter(model), cutter

    def read(self, pieces: Iterable[Piece]) -> Reread:
        whole = Reread()
        for piece in pieces:
            for batch in piece.read(self._cutter, whole.statistics):
                for counts in self._counter.count(batch, np.zeros(size_of(batch), int)).values():
                    whole.special.add(counts, whole.ended)
                whole.ended += size_of(batch) - batch.unfinished
        return whole

    def __call__(self, task: tuple[int, list[Piece]]) -> Reread:
        return self.read(task[1])

    def read_all(self, job: Job, *, may_stop: bool) -> Reread:
        whole, so_far, finished, following = Reread(), RunningCounts(), {}, 0
        with job.progress("Checking"):
            for (number, _), part in job.pool.map(self, enumerate(in_chunks(job.pieces))):
                finished[number] = part
                while following in finished:
                    whole.add(finished.pop(following))
                    following += 1
                so_far.add(part.special, part.statistics.bytes // _BYTES_PER_TOKEN, part.ended)
                if may_stop:
                    so_far.stop_if_most()
        return whole
