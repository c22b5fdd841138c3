"""Tells whether a cache of format version 1 holds what its inputs are read as today.

The release that wrote those misread some files, and a cache's name does not show it. So the inputs
are read once more, without being encoded. A cache that differs stays, beside the right one.
"""

from collections import deque
from collections.abc import Iterable

from mmbpe.cache.manifest import Manifest
from mmbpe.corpus.planning.piece import Piece
from mmbpe.corpus.planning.planner import AnyCharacter
from mmbpe.corpus.statistics import ReadStatistics
from mmbpe.jobs.run import Job, in_chunks
from mmbpe.runtime.integrity import json_checksum


def identity_beside(identity: str) -> str:
    """Of the right cache, where a misread one has the name."""
    return json_checksum([identity, "read again"])


def agrees(manifest: Manifest, read: ReadStatistics) -> bool:
    totals = ("documents", "bytes", "skipped")
    return all(manifest.statistics[name] == getattr(read, name) for name in totals)


def read_again(job: Job) -> ReadStatistics:
    whole = ReadStatistics()
    with job.progress("Checking"):
        for _, statistics in job.pool.map(statistics_of, in_chunks(job.pieces)):
            whole.add(statistics)
    return whole


def statistics_of(pieces: Iterable[Piece]) -> ReadStatistics:
    statistics = ReadStatistics()
    for piece in pieces:
        deque(piece.read(AnyCharacter(), statistics), maxlen=0)
    return statistics
