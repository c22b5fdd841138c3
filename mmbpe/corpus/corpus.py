"""The inputs of one job, as pieces of work."""

import marshal
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

from mmbpe.corpus import plan
from mmbpe.corpus.account import Account, counted_from_start
from mmbpe.corpus.cutting import AnyCharacter, CutFinder
from mmbpe.corpus.formats import format as contract
from mmbpe.corpus.formats.registry import FORMATS, kind_of
from mmbpe.corpus.layout import HELD_OUT
from mmbpe.corpus.listing import Listing, is_stream
from mmbpe.corpus.memory import ARROW_PRIVATE_BYTES, ORDINARY_BYTES
from mmbpe.corpus.options import ReadOptions
from mmbpe.corpus.piece import Piece
from mmbpe.corpus.plan import Allowance, pieces_of
from mmbpe.corpus.recipe import Recipe, asked_for, recipe_for
from mmbpe.corpus.sources.remote.addresses import protocol_of, shown
from mmbpe.corpus.sources.source import Source, in_turn
from mmbpe.corpus.spool import Spooler
from mmbpe.errors import UsageError
from mmbpe.runtime.budget import Needs, RunOptions, alone_in_budget
from mmbpe.runtime.files import StrPath
from mmbpe.runtime.integrity import Hasher, json_checksum
from mmbpe.runtime.sizes import MIB

_LISTING_BYTES = 8 * MIB
_ARROW_MODULES = ("mmbpe.corpus.formats.parquet", "pyarrow.parquet")  # ours picks the allocator
_FILES_SAMPLED = 32  # and then each whose number is a power of two, since every shard reads them
_FILES_PLANNED_AT_ONCE = 4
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


class _Census(NamedTuple):
    """All that one pass over the listing tells, since a pass over millions of files is slow."""

    formats: set[str]
    files: int
    bytes: int
    clients: int  # the memory for fetching
    plans_with_library: bool


class Corpus:
    def __init__(
        self,
        inputs: StrPath | Iterable[StrPath] | None,
        texts: Iterable[str] | Iterable[Mapping[str, object]] | None,
        options: ReadOptions,
        *,
        ignore: Sequence[Path] = (),
        storage_options: Mapping[str, Any] | None = None,
        kept: tuple[str, ...] = (),
    ) -> None:
        """`ignore` names the job's own outputs, which may lie among the inputs.

        `kept` are columns that the parts of a stream must hold, since it does not pass again.
        """
        self._names, self.kept = _names_of(inputs), kept
        self.inputs = [*map(shown, self._names)]
        is_iterable = hasattr(texts, "__iter__") or hasattr(texts, "__getitem__")
        if texts is not None and (isinstance(texts, str | bytes | Mapping) or not is_iterable):
            raise UsageError(
                f"texts= takes an iterable of strings or rows, not one {type(texts).__name__}. "
                "Put a single text in a list, and pass one split of a dataset."
            )
        if not self.inputs and texts is None:
            raise UsageError("There is no input. Name a file, a folder or a glob, or pass texts=.")
        if options.format and not FORMATS[options.format].has_documents:
            if options.max_doc_chars or options.max_bytes:
                raise UsageError("--max-bytes and --max-doc-chars would cut the words of counts.")
            if texts is not None:
                raise UsageError("texts= takes documents. For word counts, use a file or Trainer.")
        self._texts, self.options = texts, options
        self._ignore, self._storage_options = ignore, storage_options
        self._recipes: dict[tuple[object, ...], Recipe] = {}  # a folder has many files of few kinds
        self.has_pipe = any(map(is_stream, self.inputs))
        self._has_address = any(map(protocol_of, self._names))

    def under(self, options: ReadOptions) -> "Corpus":
        """The same files, read in another way."""
        other = Corpus(self._names, None, options)
        other.sources = self.sources
        return other

    @cached_property
    def sources(self) -> Listing:
        """Every input in order, but for `texts`. They are listed once."""
        return Listing(self._names, self.options, self._ignore, self._storage_options)

    @cached_property
    def has_stream(self) -> bool:
        """A remote file is one if its server gives it no size or no version."""
        if self.has_pipe or self._texts is not None:
            return True
        return self._has_address and any(source.is_stream for source in self.sources)

    @cached_property
    def stamps(self) -> Stamps:
        versions, sizes = Hasher(), Hasher()
        for source in self.sources:
            about = (source.location, source.version, source.is_named, source.is_document)
            versions.update(marshal.dumps(about[: 3 + source.is_document], 2))
            sizes.update(b"%d " % source.size)
        return Stamps(versions.hexdigest(), sizes.hexdigest())

    @cached_property
    def _census(self) -> _Census:
        formats = {"texts"} if self._texts is not None else set()
        files, size, clients, plans_with_library = len(formats), 0, 0, False
        for source in self.sources:
            formats.add(name := self._recipe(source).parsing.format)
            files, size = files + 1, size + source.size
            clients = max(clients, source.memory) if self._has_address else 0
            if source.size > contract.PIECE_BYTES:
                plans_with_library |= FORMATS[name].memory > 0
        return _Census(formats, files, size, clients, plans_with_library)

    @property
    def formats(self) -> set[str]:
        return self._census.formats

    def survey(self, run: RunOptions = _DEFAULT_RUN, own_needs: Needs = _NO_NEEDS) -> Survey:
        """Refuses a budget that is too small. With a limit, this reads as far as that reaches."""
        options = self.options
        names = Hasher(json_checksum({**options.to_json(), "shard": None}).encode())
        formats, files, size, clients, plans_with_library = self._census
        driver_reads = self.has_stream or self._is_limited
        library = max((FORMATS[name].memory for name in formats), default=0)
        plans_with_library |= bool(library and driver_reads)
        for number, source in enumerate(self.sources if options.shard else (), 1):
            name = os.fsencode(os.path.basename(source.location))
            names.update(b"%b\0%d\0" % (name, source.size))
            if number <= _FILES_SAMPLED or number.bit_count() == 1:
                names.update(source.sample())
        planning = _LISTING_BYTES + ORDINARY_BYTES * driver_reads
        needs = replace(
            own_needs,
            driver=own_needs.driver + planning + ARROW_PRIVATE_BYTES * plans_with_library + clients,
            copied=own_needs.copied + clients,
            reserve=ORDINARY_BYTES + library + clients,
            imports=_ARROW_MODULES * plans_with_library,
            reason="for reading Parquet or Arrow" if library else "",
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
        cutter = self._if_cuts_are_harmless(cutter)
        if self.has_stream and scratch is not None:
            return self._pieces_with_streams(cutter, scratch)
        return self._pieces_of_files(cutter)

    def account_with(self, read: Account, files_begun: int | None = None) -> Account:
        """`read`, with the files that were passed over. The pieces came from `files_begun`."""
        whole = Account()
        whole.add(read)
        whole.add(self.sources.account)
        if files_begun is not None and (self._is_limited or self.options.shard):
            unread = sum(1 for _ in self._files()) - files_begun
            reason = "of other shards" if self.options.shard else "past the limit"
            whole.add({"passed_over": unread, "file_reasons": {reason: unread} if unread else {}})
        inside = {record.location for record in whole.bad_records if record.start}
        for source in self.sources if inside else ():
            if source.location in inside:
                whole.bad_records = sorted(counted_from_start(whole.bad_records, source))
        return whole

    def _recipe(self, source: Source) -> Recipe:
        if not (kind := kind_of(source.name)).format:  # so its first bytes may have a say
            return recipe_for(source, self.options)
        key = (kind.extension, kind.compression, source.is_named, source.is_document)
        if key not in self._recipes:
            self._recipes[key] = recipe_for(source, self.options)
        return self._recipes[key]

    def _if_cuts_are_harmless(self, cutter: CutFinder | None) -> CutFinder | None:
        """A step that goes by a document's text must see its start."""
        return cutter if all(step.columns for step in asked_for(self.options).steps) else None

    @property
    def _is_limited(self) -> bool:
        return bool(self.options.max_docs or self.options.max_bytes)

    @cached_property
    def _end(self) -> tuple[int, Piece] | None:
        """Where a limit is reached: how many files come before, and the last piece."""
        allowance = Allowance(self.options.max_docs, self.options.byte_limit)
        cutter = self._if_cuts_are_harmless(AnyCharacter())
        for index, source in enumerate(self._files() if self._is_limited else ()):
            for piece in pieces_of(source, self._recipe(source), cutter):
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
        index, shares = self.options.share or (0, 1)
        return -(-total * index // shares), -(-total * (index + 1) // shares)

    def _files_in_share(self) -> Iterator[tuple[Source, Piece | None, tuple[int, int] | None]]:
        """With a shard, each has the share's bounds, counted from the file's start."""
        share = self.options.share
        low, high = self._share_of(self._total_bytes() if share else 0)
        for source, last in self._files_taken():
            size = last.end if last else source.size
            if share is None or (size == 0 and share[0] == 0):
                yield source, last, None
            elif max(low, 0) < min(high, size):
                yield source, last, (low, high)
            low, high = low - size, high - size

    def _pieces_of_files(self, cutter: CutFinder | None) -> Iterator[Piece]:
        for source, last, bounds in in_turn(
            self._files_in_share(),
            lambda file: file[0],
            lambda file: plan.planning_reads(file[0], self._recipe(file[0])),
            _FILES_PLANNED_AT_ONCE,
        ):
            pieces = pieces_of(source, self._recipe(source), cutter)
            pieces = pieces if last is None else plan.up_to(last, pieces)
            yield from plan.indexed(plan.within(pieces, *bounds) if bounds else pieces)

    def _pieces_with_streams(self, cutter: CutFinder | None, scratch: Path) -> Iterator[Piece]:
        """With no total to divide, the shards take turns: at a file, or at a part of a stream."""
        options = self.options
        index, shares = options.share or (0, 1)
        allowance = Allowance(options.max_docs, options.byte_limit)
        spooler = Spooler(scratch, options, cutter, self.kept)

        def allowed(pieces: Iterator[Piece]) -> Iterator[Piece]:
            while not allowance.is_spent and (piece := next(pieces, None)):
                yield allowance.spend(piece) if self._is_limited else piece

        def all_pieces() -> Iterator[Piece]:
            for source in self.sources:
                if allowance.is_spent:
                    return
                if source.is_stream:
                    yield from allowed(spooler.pipe(source))
                else:
                    yield from plan.indexed(
                        allowed(pieces_of(source, self._recipe(source), cutter))
                    )
            if self._texts is not None:
                yield from allowed(spooler.texts(self._texts))

        turn = -1
        for piece in all_pieces():
            turn += piece.index == 0 and not piece.recipe.position.continued
            if turn % shares == index:
                yield piece
            else:
                piece.source.discard()


def refuse_idle_options(corpora: Sequence[Corpus]) -> None:
    """An option must apply to some input of a job."""
    options, formats = corpora[0].options, {name for each in corpora for name in each.formats}
    options.refuse_idle(formats)
    for split in (
        () if any("split" in FORMATS[name].options for name in formats) else options.splits
    ):
        if split not in ("all", HELD_OUT) and all(
            corpus.sources.lacks_split(split) for corpus in corpora
        ):
            raise UsageError(
                f"No input has a split {split}. `mmbpe peek` shows a dataset's splits."
            )


def _names_of(inputs: StrPath | Iterable[StrPath] | None) -> list[str]:
    try:
        if isinstance(inputs, str | bytes | os.PathLike):
            return [os.fsdecode(inputs)]
        return [] if inputs is None else [os.fsdecode(name) for name in inputs]
    except TypeError:
        raise UsageError("Inputs must be paths. Pass documents or rows as texts=.") from None
