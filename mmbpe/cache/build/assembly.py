"""Lays the pieces of a build end to end. They finish in any order, and wait in a file."""

import marshal
from array import array
from collections.abc import Iterator
from itertools import groupby
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
from xxhash import xxh3_128_intdigest

from mmbpe.cache.build.doubling import Edge
from mmbpe.cache.build.findings import Findings
from mmbpe.cache.build.special_counts import RunningCounts, SpecialCounts
from mmbpe.cache.document_sources import writing_sources
from mmbpe.cache.segment import Run, Segment
from mmbpe.corpus.piece import Piece
from mmbpe.runtime.integrity import Json, json_checksum


class Content:
    """A checksum of the digests of a corpus's pieces and of their order, which names its cache."""

    def __init__(self, settings: str) -> None:
        self._settings, self._pieces, self._sum = settings, 0, 0

    def add(self, digest: str) -> None:
        self._sum += xxh3_128_intdigest(f"{self._pieces} {digest}".encode())
        self._pieces += 1

    def identity(self) -> str:
        return json_checksum([self._settings, self._sum])


class Assembly:
    def __init__(self, content: Content, waiting: BinaryIO, *, is_shard: bool) -> None:
        self.content = content
        self.runs: list[Run] = []
        self.most_runs = 0  # known before any is held
        self.dropped_bytes = 0
        self.special = SpecialCounts()
        self.so_far = RunningCounts()
        self.is_revised = False
        self._last_edge = Edge(-1, -1, -1, False)
        self.notes: Json = {}  # for the manifest, beside the checksum of the sources
        self._waiting, self._is_shard = waiting, is_shard
        self._stretches = array("q")  # the first number, start and size of each
        self._end: tuple[object, ...] = ()  # what would continue the latest piece's run

    def add(self, done: list[tuple[int, Piece, str, Segment, Any]]) -> None:
        """Pieces with their numbers in the corpus, digests, segments and results."""
        for number, piece, *_ in done if self._is_shard else ():
            if number == 0 and piece.start:
                self.notes["shard_start"] = {
                    "location": piece.source.location,
                    "version": list(piece.source.version[:2]),  # what a copy can keep
                    "byte": piece.start,
                    "whole_records": piece.recipe.parsing.whole_records,
                }
        for number, _, _, segment, result in done:
            self.most_runs += self._end != (number, segment, result[0], result[2])
            self.most_runs += len(result[5].get("edges", ()))
            self._end = (number + 1, segment, result[1], result[3])
            special = result[5].get("special")
            counts = special and SpecialCounts(**special)
            self.so_far.add(counts, result[1] - result[0], result[3] - result[2])
        for _, stretch in groupby(enumerate(done), lambda each: each[1][0] - each[0]):
            rows = [
                (number, piece.source.name, *self._start_of(piece), digest, tuple(segment), result)
                for _, (number, piece, digest, segment, result) in stretch
            ]
            start = self._waiting.tell()
            self._stretches.extend((rows[0][0], start, self._waiting.write(marshal.dumps(rows))))

    def finish(self, sources: Path) -> None:
        """`sources` is the file that gets where each document came from."""
        tokens = documents = records = anchor = 0
        latest = None
        with writing_sources(sources) as add_source:
            for _, name, start, records_before, digest, segment, result in self._in_order():
                bounds, (dropped_bytes, findings, read) = result[:4], result[4:]
                if records_before is not None or name != latest:
                    latest, records, anchor = name, records_before or 0, start
                add_source(documents, name, records, anchor)
                if findings:
                    for spare in self._take_in(Findings.from_json(findings), tokens, documents):
                        token, document = result[0] + spare.token, result[2] + spare.document
                        self._add_run(segment, bounds[0], token, bounds[2], document)
                        bounds = (token + 1, bounds[1], document, bounds[3])
                tokens += result[1] - result[0]
                documents += result[3] - result[2]
                records += read.get("records", 0) + read.get("skipped", 0)
                self._add_run(segment, *bounds)
                self.content.add(digest)
                self.dropped_bytes += dropped_bytes

    def _take_in(self, findings: Findings, tokens: int, documents: int) -> list[Edge]:
        """Of the next piece. Returns its edges that double the token before, and are to go."""
        self.special.add(findings.special, documents)
        spare = []
        for edge in findings.edges:
            before, self._last_edge = self._last_edge, edge.after(tokens, documents)
            if self._last_edge.doubles(before):
                spare.append(edge)
        self.is_revised |= findings.is_revised or bool(spare)
        return spare

    def _start_of(self, piece: Piece) -> tuple[int, int | None]:
        """Its first byte, and its first record where the pieces before it cannot tell."""
        return (
            piece.start,
            piece.records_before if self._is_shard and piece.source.is_stream else None,
        )

    def _in_order(self) -> Iterator[Any]:
        stretches = np.frombuffer(self._stretches, np.int64).reshape(-1, 3)
        for _, start, size in stretches[stretches[:, 0].argsort()]:
            self._waiting.seek(start)
            yield from marshal.loads(self._waiting.read(size))

    def _add_run(
        self, segment: Any, token: int, token_stop: int, document: int, document_stop: int
    ) -> None:
        if self.runs and self.runs[-1].stop == (segment, token, document):
            segment, token, _, document, _ = self.runs.pop()
        else:
            segment = Segment(*segment)
        if token < token_stop or document < document_stop:
            self.runs.append(Run(segment, token, token_stop, document, document_stop))
