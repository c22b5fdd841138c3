"""The inputs of one job, as pieces of work."""

import marshal
import os
from collections import deque
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import chain, islice
from pathlib import Path
from typing import Any, NamedTuple

from mmbpe.corpus.batch import CutFinder
from mmbpe.corpus.listing.walk import is_stream, list_sources
from mmbpe.corpus.planning import planner
from mmbpe.corpus.planning.piece import Piece
from mmbpe.corpus.planning.planner import Allowance, AnyCharacter, pieces_of
from mmbpe.corpus.planning.streams import TEXTS, Spooler
from mmbpe.corpus.read_options import ReadOptions
from mmbpe.corpus.reading import reading as layout
from mmbpe.corpus.reading.claims import ARROW_BYTES, ARROW_PRIVATE_BYTES, ORDINARY_BYTES
from mmbpe.corpus.reading.recipe import recipe_for
from mmbpe.corpus.remote.addresses import protocol_of, shown
from mmbpe.corpus.source import Source
from mmbpe.corpus.statistics import ReadStatistics, counted_from_start
from mmbpe.errors import UsageError, warn
from mmbpe.runtime.budget import Needs, alone_in_budget
from mmbpe.runtime.files import StrPath
from mmbpe.runtime.integrity import Hasher, json_checksum
from mmbpe.runtime.replay import Replay
from mmbpe.runtime.run_options import RunOptions
from mmbpe.runtime.sizes import MIB

_LISTING_BYTES = 8 * MIB
_ARROW_MODULES = ("mmbpe.corpus.formats.parquet", "pyarrow.parquet")  # ours picks the allocator
_FILES_SAMPLED = 32  # and then each whose number is a power of two, since every shard reads them
_FILES_PLANNED_AHEAD = 3
_DEFAULT_RUN = RunOptions()
_NO_NEEDS = Needs(driver=0, tables=0)


@dataclass(frozen=True, kw_only=True)
class Survey:
    files: int
    bytes: int | None  # the sum of `Piece.size` to come, unknown for a stream
    needs: Needs  # the job's own, with what planning and reading take
    identity: str  # equal for the shards of one job, wherever mounted; blind to what streams hold


class Stamps(NamedTuple):
    of_versions: str  # equal only for the same sources, unchanged
    of_sizes: str  # equal for copies of them too


class Corpus:
    def __init__(
        self,
        inputs: StrPath | Iterable[StrPath] | None,
        texts: Iterable[str] | Iterable[Mapping[str, object]] | None,
        options: ReadOptions,
        *,
        ignore: Sequence[Path] = (),
        storage_options: Mapping[str, Any] | None = None,
    ) -> None:
        """`ignore` names the job's own output folders, which may lie among the inputs."""
        names = _names_of(inputs)
        self.inputs = [*map(shown, names)]
        if texts is not None and (
            isinstance(texts, str | bytes | Mapping) or not _is_iterable(texts)
        ):
            raise UsageError(
                f"texts= takes an iterable of strings or rows, not one {type(texts).__name__}. "
                "Put a single text in a list, and pass one split of a dataset."
            )
        if not self.inputs and texts is None:
            raise UsageError("There is no input. Name a file, a folder or a glob, or pass texts=.")
        if options.format == "counts" and (options.max_doc_chars or options.max_bytes):
            raise UsageError("--max-bytes and --max-doc-chars would cut the words of word counts.")
        self._texts, self._options = texts, options
        self.passed_over = ReadStatistics()
        self.has_pipe = any(map(is_stream, self.inputs))
        self._has_address = any(map(protocol_of, names))
        listing = list_sources(names, ignore, self.passed_over, storage_options)
        # Every input in order, streams too. They are listed once, and nothing is read.
        self.sources = Replay(self._stamped(chain(listing, [TEXTS] * (texts is not None))))
        self._stamps: Stamps | None = None

    @cached_property
    def has_stream(self) -> bool:
        """A remote file is one if its server gives it no size or no version."""
        if self.has_pipe or self._texts is not None:
            return True
        return self._has_address and any(source.is_stream for source in self.sources)

    @property
    def stamps(self) -> Stamps:
        if self._stamps is None:
            deque(self.sources, maxlen=0)
        assert self._stamps is not None
        return self._stamps

    def _stamped(self, sources: Iterable[Source]) -> Iterator[Source]:
        versions, sizes = Hasher(), Hasher()
        for source in sources:
            versions.update(marshal.dumps((source.location, source.version, source.is_named), 2))
            sizes.update(b"%d " % source.size)
            yield source
        self._stamps = Stamps(versions.hexdigest(), sizes.hexdigest())

    def survey(self, run: RunOptions = _DEFAULT_RUN, own_needs: Needs = _NO_NEEDS) -> Survey:
        """Refuses a budget that is too small. With a limit, this reads as far as that reaches."""
        options = self._options
        names = Hasher(json_checksum({**options.to_json(), "shard": None}).encode())
        files = size = clients = 0
        driver_reads = self.has_stream or self._is_limited
        planning_memory = _LISTING_BYTES + ORDINARY_BYTES * driver_reads
        needs_arrow = plans_with_arrow = False
        formats: set[str] = set()
        for source in self.sources:
            files, size = files + 1, size + source.size
            clients = max(clients, source.memory) if self._has_address else 0
            if options.shard:
                name = os.fsencode(os.path.basename(source.location))
                names.update(b"%b\0%d\0" % (name, source.size))
                if files <= _FILES_SAMPLED or files.bit_count() == 1:
                    names.update(source.sample())
            format = (
                "texts"
                if source.is_stream and source == TEXTS
                else recipe_for(source, options).format
            )
            formats.add(format)
            if format in ("parquet", "arrow"):
                needs_arrow = True
                plans_with_arrow |= driver_reads or source.size > layout.PIECE_BYTES
        self._warn_of_idle_options(formats)
        planning_memory += ARROW_PRIVATE_BYTES * plans_with_arrow
        needs = replace(
            own_needs,
            driver=own_needs.driver + planning_memory + clients,
            copied=own_needs.copied + clients,
            reserve=ORDINARY_BYTES + ARROW_BYTES * needs_arrow + clients,
            imports=_ARROW_MODULES * plans_with_arrow,
            reason="for reading Parquet or Arrow" if needs_arrow else "",
        )
        with alone_in_budget(run, needs):
            if self.has_stream:
                return Survey(files=files, bytes=None, needs=needs, identity=names.hexdigest())
            low, high = self._share_of(self._total_bytes() if self._is_limited else size)
        return Survey(files=files, bytes=high - low, needs=needs, identity=names.hexdigest())

    def pieces(self, cutter: CutFinder | None, scratch: Path | None) -> Iterator[Piece]:
        """The pieces in order. Streams are spooled into `scratch` as their pieces are drawn.

        With no `scratch`, they are left out.
        """
        options = self._options
        if options.sample or options.max_doc_chars:
            cutter = None
        if self.has_stream and scratch is not None:
            return self._pieces_with_streams(cutter, scratch)
        return self._pieces_of_files(cutter)

    def report(self, statistics: ReadStatistics) -> None:
        """Log the columns chosen and the files passed over, and warn of what was lost."""
        whole = ReadStatistics()
        whole.add(self.passed_over)
        whole.add(statistics)
        inside = {record.location for record in whole.bad_records if record.start}
        for source in self.sources if inside else ():
            if source.location in inside:
                own = [bad for bad in whole.bad_records if bad.location == source.location]
                others = {*whole.bad_records} - {*own}
                whole.bad_records = sorted([*others, *counted_from_start(own, source)])
        whole.report()

    def _warn_of_idle_options(self, formats: set[str]) -> None:
        if not formats or formats & {"texts", "tar"}:  # which may hold anything
            return
        inputs = self.inputs[0] if len(self.inputs) == 1 else "these inputs"
        read_as = f"on {inputs}, read as {' and '.join(sorted(formats))}"
        if self._options.columns and formats <= {"text", "counts"}:
            warn(f"--column has no effect {read_as}. If there are columns, give --format.")
        if self._options.records and formats <= {"text", "csv", "counts"}:
            warn(f"--records has no effect {read_as}. If it is JSON, give --format.")
        if self._options.describes_csv and "csv" not in formats:
            warn(f"The options for CSV have no effect {read_as}. If it is CSV, give --format.")
        if self._options.lines and "text" not in formats:
            warn(f"--lines has no effect {read_as}. It applies to --format text only.")

    @property
    def _is_limited(self) -> bool:
        return bool(self._options.max_docs or self._options.max_bytes)

    @cached_property
    def _end(self) -> tuple[int, Piece] | None:
        """Where a limit is reached: how many files come before, and the last piece."""
        options = self._options
        allowance = Allowance(options.max_docs, options.byte_limit)
        cutter = None if options.sample or options.max_doc_chars else AnyCharacter()
        for index, source in enumerate(self._files() if self._is_limited else ()):
            for piece in pieces_of(source, options, cutter):
                piece = allowance.spend(piece)
                if allowance.is_spent:
                    return index, piece
        return None

    def _files(self) -> Iterator[Source]:
        return (source for source in self.sources if not source.is_stream)

    def _files_taken(self) -> Iterator[tuple[Source, Piece | None]]:
        """The files within the limits, the last of them with the piece that reaches one."""
        whole_files, last = self._end or (None, None)
        for source in islice(self._files(), whole_files):
            yield source, None
        if last is not None:
            yield last.source, last

    def _total_bytes(self) -> int:
        return sum(last.end if last else source.size for source, last in self._files_taken())

    def _share_of(self, total: int) -> tuple[int, int]:
        index, shares = self._options.share or (0, 1)
        return -(-total * index // shares), -(-total * (index + 1) // shares)

    def _pieces_of_files(self, cutter: CutFinder | None) -> Iterator[Piece]:
        share = self._options.share
        low, high = self._share_of(self._total_bytes() if share else 0)
        coming = (
            islice(self._files(), _FILES_PLANNED_AHEAD, None) if self._has_address else iter(())
        )
        for source, last in self._files_taken():
            size = last.end if last else source.size
            if (later := next(coming, None)) and (share is None or low <= 0 < high):
                planner.fetch_for_planning(later, self._options)
            pieces = pieces_of(source, self._options, cutter)
            if last is not None:
                pieces = planner.up_to(last, pieces)
            if share is None or (size == 0 and share[0] == 0):
                yield from planner.numbered(pieces)
            elif max(low, 0) < min(high, size):
                yield from planner.numbered(planner.within(pieces, low, high))
            low, high = low - size, high - size

    def _pieces_with_streams(self, cutter: CutFinder | None, scratch: Path) -> Iterator[Piece]:
        """With no total to divide, the shards take turns: at a file, or at a part of a stream."""
        options = self._options
        index, shares = options.share or (0, 1)
        allowance = Allowance(options.max_docs, options.byte_limit)
        spooler = Spooler(scratch, options, cutter)

        def allowed(pieces: Iterator[Piece]) -> Iterator[Piece]:
            while not allowance.is_spent and (piece := next(pieces, None)):
                yield allowance.spend(piece) if self._is_limited else piece

        turn = -1
        for source in self.sources:
            if not source.is_stream:
                pieces = planner.numbered(allowed(pieces_of(source, options, cutter)))
            elif source == TEXTS and self._texts is not None:
                pieces = allowed(spooler.texts(self._texts))
            else:
                pieces = allowed(spooler.pipe(source))
            for piece in pieces:
                turn += piece.index == 0 and not piece.recipe.continued
                if turn % shares == index:
                    yield piece
                else:
                    piece.source.discard()
            if allowance.is_spent:
                return


def _is_iterable(value: object) -> bool:
    return hasattr(value, "__iter__") or hasattr(value, "__getitem__")


def _names_of(inputs: StrPath | Iterable[StrPath] | None) -> list[str]:
    try:
        if isinstance(inputs, str | bytes | os.PathLike):
            return [os.fsdecode(inputs)]
        return [] if inputs is None else [os.fsdecode(name) for name in inputs]
    except TypeError:
        raise UsageError("Inputs must be paths. Pass documents or rows as texts=.") from None
