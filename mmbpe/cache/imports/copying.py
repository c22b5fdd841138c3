"""Token files as the pieces of a job, and the work of copying some into a segment."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar

import numpy as np

from mmbpe.cache.build.encoding_work import EncodeDocuments, PieceTotals
from mmbpe.cache.imports import readers
from mmbpe.cache.imports.listing import FileSet, TokenListing
from mmbpe.cache.imports.readers import ImportOptions, TokenChunk, TokenReader
from mmbpe.corpus import plan
from mmbpe.corpus.context import RangeHasher
from mmbpe.corpus.corpus import Corpus, Survey
from mmbpe.corpus.cutting import CutFinder
from mmbpe.corpus.formats.registry import FORMATS, HEAD_BYTES, type_of
from mmbpe.corpus.memory import ARROW_BYTES, ORDINARY_BYTES
from mmbpe.corpus.options import ReadOptions
from mmbpe.corpus.piece import Piece, PieceReader
from mmbpe.corpus.recipe import Parsing, Position, Recipe, digest_of
from mmbpe.errors import Error, UsageError
from mmbpe.jobs.work import Done
from mmbpe.runtime import progress
from mmbpe.runtime.arrays import Integers, id_dtype
from mmbpe.runtime.budget import Needs, RunOptions, alone_in_budget
from mmbpe.runtime.files import StrPath, explained_os_errors
from mmbpe.runtime.integrity import Hasher, Json, OutputFile, json_checksum

_READERS: dict[str, Callable[[FileSet, ImportOptions], TokenReader]] = {
    "megatron": readers.MegatronReader,
    "datatrove": readers.DatatroveReader,
    "nanogpt": readers.NanoGptReader,
    "llmc": readers.LlmcReader,
}
_FORMATS_OF_OPTION = {
    "dtype": {"nanogpt", "datatrove"},
    "column": {"parquet"},
    "mask_column": {"parquet"},
    "drop_mask": {"parquet", "datatrove"},
}
_DOCUMENTS_TO_SHOW_AN_END = 3


@dataclass(frozen=True, kw_only=True)
class TokenPiece(Piece):
    reader: TokenReader

    def digest(self, hasher: RangeHasher | None = None) -> str:
        return self.read(lambda _: None)

    def read(self, take: Callable[[TokenChunk], None]) -> str:
        """Gives the digest. That is of the documents, since their bytes lie in several files."""
        hashers, tokens = [Hasher(), Hasher(), Hasher()], 0
        dtype = id_dtype(self.reader.options.vocab_size)
        try:
            with explained_os_errors(self.source.name):
                for ids, ends, mask in self.reader.chunks(self.recipe.position.part):
                    take(TokenChunk(ids := ids.astype(dtype, copy=False), ends, mask))
                    for hasher, values in zip(hashers, (ids, ends + tokens, mask), strict=True):
                        hasher.update(b"" if values is None else values.data)
                    tokens += len(ids)
                    progress.keep_alive()
        finally:
            self.source.require_unchanged()  # which is the likelier cause of any error
        return digest_of(self.recipe, [hasher.hexdigest() for hasher in hashers])


class TokenCorpus(Corpus):
    def __init__(
        self,
        files: StrPath | Iterable[StrPath],
        options: ReadOptions,
        importing: ImportOptions,
        ignore: Sequence[Path],
        storage_options: Mapping[str, Any] | None,
    ) -> None:
        super().__init__(files, None, options)
        self.importing, self._listing = importing, (ignore, storage_options)

    @cached_property
    def sources(self) -> TokenListing:
        return TokenListing(self._names, self.importing.format, self.options, *self._listing)

    @cached_property
    def _formats(self) -> list[str]:
        return [self.importing.format or _format_of(file) for file in self.sources.files]

    @property
    def formats(self) -> set[str]:
        return set(self._formats)

    @cached_property
    def readers(self) -> list[TokenReader]:
        for option, formats in _FORMATS_OF_OPTION.items():
            if getattr(self.importing, option) and not formats & self.formats:
                raise UsageError(
                    f"--{option.replace('_', '-')} is for {' and '.join(sorted(formats))} files, "
                    "and there is none. Leave it out."
                )
        known = _READERS
        if "parquet" in self.formats:
            from mmbpe.cache.imports.parquet import ParquetReader

            known = known | {"parquet": ParquetReader}
        pairs = zip(self._formats, self.sources.files, strict=True)
        opened = [known[format](file, self.importing) for format, file in pairs]
        readers.LlmcReader.join([each for each in opened if isinstance(each, readers.LlmcReader)])
        return opened

    def survey(self, run: RunOptions, own_needs: Needs) -> Survey:  # type: ignore[override]
        """This opens each file, so that one that is cut short stops the job before any work."""
        files, library = self.sources.files, ARROW_BYTES * ("parquet" in self.formats)
        reading = library + max((file.ids.memory for file in files), default=0)
        needs = replace(
            own_needs,
            driver=own_needs.driver + reading,
            copied=own_needs.copied + reading,
            tables=own_needs.copied + reading,  # a worker encodes nothing
            reserve=ORDINARY_BYTES,
            reason="for reading Parquet" if library else "",
        )
        with alone_in_budget(run, needs):
            size = sum(reader.file.size for reader in self.readers)
        return Survey(files=len(files), bytes=size, needs=needs, identity="")

    def pieces(self, cutter: CutFinder | None, scratch: Path | None) -> Iterator[Piece]:
        for reader in self.readers:
            yield from plan.indexed(self._pieces_of(reader))

    def _pieces_of(self, reader: TokenReader) -> Iterator[Piece]:
        # The journal tells pieces apart by their recipes, so that has all that decides documents.
        how = json_checksum([asdict(self.importing), reader.leader, reader.runs_on])
        start = 0
        for end, part in reader.parts():
            recipe = Recipe(Parsing(reader.format, records=how), Position(part=part))
            yield TokenPiece(reader.file, start, end, recipe, reader=reader)
            start = end


def _format_of(file: FileSet) -> str:
    if file.suffix == ".ds":
        return "datatrove"
    if ".idx" in file.sidecars:
        return "megatron"
    if file.suffix == ".parquet" or type_of(file.read(0, HEAD_BYTES)) is FORMATS["parquet"]:
        return "parquet"
    if readers.has_llmc_header(file):
        return "llmc"
    if file.suffix == ".bin":
        return "nanogpt"  # whose reader asks for more evidence
    remedy = "Give its --format, or leave it out; text is for `mmbpe encode`"
    raise readers.foreign(file, "a token file by its name or its header", remedy)


@dataclass
class _Edges:
    """Counts how the documents of a piece begin and end."""

    options: ImportOptions
    is_at_start: bool  # of a document
    counts: Counter[str] = field(default_factory=Counter)
    last_ids: set[int] = field(default_factory=set)  # the lowest and highest of each chunk

    def add(self, chunk: TokenChunk) -> None:
        ids, bos, eos = chunk.ids, self.options.bos_id, self.options.eos_id
        ends = chunk.ends[np.diff(chunk.ends, prepend=0) > 0]
        bounds = np.r_[0, chunk.ends, len(ids) + 1][0 if self.is_at_start else 1 :]
        # Where one id is both tokens, it is the end of a document that has nothing else.
        starts = bounds[:-1][(np.diff(bounds) > (bos == eos)) & (bounds[:-1] < len(ids))]
        self.is_at_start = len(ids) in chunk.ends[-1:]
        for name, edge, mark in (("bos", ids[starts], bos), ("eos", ids[ends - 1], eos)):
            marked = int(np.count_nonzero(edge == mark)) if mark is not None else 0
            self.counts.update({name: marked, f"no {name}": len(edge) - marked})
        self.last_ids |= {int(edge.min()), int(edge.max())} if len(edge) else set()
        self.counts["masked"] += 0 if chunk.mask is None else int(np.count_nonzero(~chunk.mask))


@dataclass
class CopyTokens(EncodeDocuments):
    byte_lengths: Integers = field(kw_only=True)  # of each token's text
    usual_ends: frozenset[int] = field(kw_only=True)  # the ids that any text may well end with
    workers_fed: ClassVar[int] = 1

    def __call__(self, pieces: list[Piece]) -> Done:
        read = PieceReader(pieces, None)  # for its lists; no text passes through it
        return self.done(read, lambda out: self._copy(read, out))

    def _copy(self, read: PieceReader, out: OutputFile) -> PieceTotals:
        totals = PieceTotals(read.pieces)
        pieces = [piece for piece in read.pieces if isinstance(piece, TokenPiece)]
        has_mask = any(piece.reader.has_mask for piece in pieces)

        def take(chunk: TokenChunk) -> None:
            ids, ends, mask = chunk
            mask = np.ones(len(ids), bool) if has_mask and mask is None else mask
            writer.append(ids, ends, np.zeros_like(ends), mask)
            totals.tokens[owner] += len(ids)
            totals.documents[owner] += len(ends)
            account["bytes"] += int(self.byte_lengths.take(ids).sum(dtype=np.int64))
            edges.add(chunk)

        with self._writer(out) as writer:
            for owner, piece in enumerate(pieces):
                account: Json = {"files": int(piece.index == 0), "bytes": 0}
                edges = _Edges(piece.reader.options, is_at_start=piece.index == 0)
                read.digests.append(piece.read(take))
                if piece.index == 0 and piece.reader.options.check:
                    self._refuse_other_end_token(piece, edges)
                account["records"] = account["documents"] = int(totals.documents[owner])
                read.accounts.append(account | {"edges": dict(+edges.counts)})
                progress.advance(piece.size)
            totals.segment = writer.finish()
        return totals

    def _refuse_other_end_token(self, piece: TokenPiece, edges: _Edges) -> None:
        count, eos = edges.counts["no eos"], self.encoding.eos_id
        if count < _DOCUMENTS_TO_SHOW_AN_END or len(edges.last_ids) > 1:
            return
        (last,), model = edges.last_ids, self.encoding.model
        if last in self.usual_ends:
            return
        special = {id_: name for name, id_ in model.special_ids.items()}.get(last)
        remedy = "It seems to be of another tokenizer: give that with -t"
        if special:
            remedy = f"If that is its end token, pass --eos-token '{special}'"
        own = "which is not the end token" + f", id {eos}" * (eos is not None)
        raise Error(
            f"{'All' if piece.is_last else 'The first'} {count:,} documents of {piece.source.name} "
            f"end with id {last} ({model.names[last]}), {own}. {remedy}. To take the file as it "
            "is, pass --no-check."
        )
