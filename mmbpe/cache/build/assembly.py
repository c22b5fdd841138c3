"""Lays the pieces of a build end to end, in memory that grows only with the runs."""

from collections.abc import Iterable
from pathlib import Path

from mmbpe.cache.build.encoding_work import Encoded
from mmbpe.cache.build.reusing import Found
from mmbpe.cache.document_sources import writing_sources
from mmbpe.cache.segment import Run
from mmbpe.corpus.planning.piece import Piece
from mmbpe.corpus.statistics import ReadStatistics
from mmbpe.errors import Error
from mmbpe.runtime.integrity import checksum, json_checksum


class Content:
    """A checksum of the digests of a corpus's pieces and of their order, which names its cache."""

    def __init__(self, settings: str) -> None:
        self._settings, self._pieces, self._sum = settings, 0, 0

    def add(self, digest: str) -> None:
        self._sum += int(checksum(f"{self._pieces} {digest}".encode()), 16)
        self._pieces += 1

    def identity(self) -> str:
        return json_checksum([self._settings, self._sum])


class Assembly:
    def __init__(self, settings: str, new_tasks: set[str]) -> None:
        self.content, self.statistics = Content(settings), ReadStatistics()
        self.runs: list[Run] = []
        self.dropped_bytes = self.new_bytes = 0
        self._new_tasks = new_tasks

    def add_all(
        self, pieces: Iterable[tuple[Piece, Found | None]], sources: Path, *, is_shard: bool
    ) -> None:
        """`sources` is the file that gets where each document came from."""
        documents = records = anchor = 0
        name = None
        with writing_sources(sources) as add_source:
            for piece, found in pieces:
                if found is None:
                    raise Error(
                        f"The ids of {piece.source.name} were removed while the cache was built. "
                        "Run the same command again."
                    )
                encoded = Encoded(*found.entry.result)
                read = ReadStatistics.from_json(encoded.read)
                if piece.source.is_stream and is_shard:  # the parts between went to other shards
                    records, anchor = piece.records_before, 0
                elif piece.source.name != name:
                    records, anchor = 0, piece.start
                name, run = piece.source.name, Run(found.segment, *encoded[:4])
                if run.documents:
                    add_source(documents, name, records, anchor)
                documents, records = (
                    documents + run.documents,
                    records + read.records + read.skipped,
                )
                self._add_run(run)
                self.content.add(found.entry.digest)
                self.statistics.add(read)
                self.dropped_bytes += encoded.dropped_bytes
                self.new_bytes += read.bytes * (found.entry.task in self._new_tasks)

    def _add_run(self, run: Run) -> None:
        if self.runs and self.runs[-1].stop == run.start:
            self.runs[-1] = self.runs[-1]._replace(
                token_stop=run.token_stop, document_stop=run.document_stop
            )
        elif not run.is_empty:
            self.runs.append(run)
