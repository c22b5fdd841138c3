"""Reads ids that lie end to end in a file: those of Megatron, datatrove, nanoGPT and llm.c."""

import re
from abc import ABC, abstractmethod
from bisect import bisect_right
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from mmbpe.cache.export import chunks
from mmbpe.cache.export import token_files as formats
from mmbpe.cache.imports.listing import FileSet
from mmbpe.corpus.formats import format as contract
from mmbpe.corpus.formats.registry import HEAD_BYTES, LFS_POINTER, type_of
from mmbpe.corpus.sources.decoding import damaged
from mmbpe.corpus.sources.source import Source
from mmbpe.errors import Error
from mmbpe.runtime.arrays import Int64s

_NO_ENDS = np.zeros(0, np.int64)
_LEGACY_MEGATRON_MAGIC = b"TNTIDX\0\0"
_LLMC_EVAL_MAGIC = 20240522
_PIECES_IN_ONE = 4  # copying ids is much quicker than encoding text
_IDS_TO_SHOW_A_WIDTH = 8

Part = tuple[int, ...]


@dataclass(frozen=True, kw_only=True)
class ImportOptions:
    """With the tokenizer, all that decides which documents some files give."""

    format: str | None
    dtype: str | None
    column: str | None
    mask_column: str | None
    drop_mask: bool
    check: bool
    vocab_size: int
    bos_id: int | None
    eos_id: int | None


class TokenChunk(NamedTuple):
    """Some ids. A document may begin in one chunk and end in a later one."""

    ids: NDArray[Any]
    ends: Int64s  # of the documents that end here
    mask: NDArray[np.bool_] | None = None


class TokenReader(ABC):
    """Making one checks all that a file's ends can show. It holds nothing open, and pickles."""

    format: str
    has_mask = False
    leader: int | None = None  # the delimiter, if one comes before each document
    runs_on = False  # whether its last document ends in the next file
    tokenizer_name: str | None = None  # where the file records one
    doubt: str | None = None  # what a file of another tokenizer would look like too

    def __init__(self, file: FileSet, options: ImportOptions) -> None:
        self.file, self.options = file, options

    @abstractmethod
    def parts(self) -> Iterator[tuple[int, Part]]:
        """For each piece, where it ends in the file, and what `chunks` takes."""

    @abstractmethod
    def chunks(self, part: Part) -> Iterator[TokenChunk]: ...

    def first_wrong(self, ids: NDArray[Any]) -> int | None:
        """The place of the first that is no id of the tokenizer."""
        size = self.options.vocab_size
        if not len(ids) or (ids.dtype.kind != "f" and ids.min() >= 0 and int(ids.max()) < size):
            return None
        is_right = (ids >= 0) & (ids.astype(float) < size) & (ids == np.trunc(ids))
        return None if is_right.all() else int(is_right.argmin())

    def wrong_id(self, id_: object, place: str) -> Error:
        return Error(
            f"{self.file.name} has the id {id_} at {place}, and the tokenizer's ids go from 0 to "
            f"{self.options.vocab_size - 1}. Give the tokenizer that made the file with -t, and "
            "check that the file is sound and holds token ids."
        )


def read_array(source: Source, dtype: Any, start: int, stop: int, offset: int = 0) -> NDArray[Any]:
    size = np.dtype(dtype).itemsize
    return np.frombuffer(source.read(offset + start * size, offset + stop * size), dtype)


def foreign(source: Source, what: str, remedy: str = "Check --format, or leave it out") -> Error:
    head = source.read(0, HEAD_BYTES)
    if found := type_of(head):
        what += f": it looks like {found.name}"
        remedy = "Unpack it" if found.role == "compression" else remedy
        remedy = found.remedy if found is LFS_POINTER else remedy
    return Error(f"{source.name} is not {what}. {remedy}.")


class FlatReader(TokenReader):
    """A part is a range of tokens. Without an index, a delimiter tells where documents end."""

    dtype: np.dtype[Any]
    tokens: int
    offset = 0  # of the first id
    documents: int | None = None  # in the index, if there is one

    def parts(self) -> Iterator[tuple[int, Part]]:
        step = _PIECES_IN_ONE * contract.PIECE_BYTES // self.dtype.itemsize
        for start in range(0, max(self.tokens, 1), step):
            stop = min(start + step, self.tokens)
            yield self.offset + stop * self.dtype.itemsize, (start, stop)

    def chunks(self, part: Part) -> Iterator[TokenChunk]:
        return self._delimited(*part) if self.documents is None else self._indexed(*part)

    def raw(self, start: int, stop: int) -> NDArray[Any]:
        return read_array(self.file, self.dtype, start, stop, self.offset)

    def _chunk(self, start: int, stop: int, ends: Int64s = _NO_ENDS) -> TokenChunk:
        mask = None
        if self.has_mask:
            loss = self.file.sidecars[".ds.loss"]
            if (values := read_array(loss, np.uint8, start, stop)).max(initial=0) > 1:
                raise damaged(loss.name, f"byte {start + np.argmax(values > 1):,} is not 0 or 1")
            mask = values.view(bool)
        if (at := self.first_wrong(ids := self.raw(start, stop))) is not None:
            raise self.wrong_id(ids[at], f"token {start + at:,}")
        return TokenChunk(ids, ends, mask)

    def _ends(self, start: int, stop: int, *, is_a_look: bool = False) -> Int64s:
        """By the index, where these documents end."""
        raise NotImplementedError

    def _indexed(self, start: int, stop: int) -> Iterator[TokenChunk]:
        def ended_by(token: int) -> int:
            documents = range(self.documents or 0)
            if token == self.tokens:
                return len(documents)
            return bisect_right(
                documents, token, key=lambda each: self._ends(each, each + 1, is_a_look=True)[0]
            )

        first, last = ended_by(start) if start else 0, ended_by(stop)
        for low, high in chunks.spans(first, max(first, last)):
            ends = self._ends(low, high)
            if (is_wrong := (np.diff(ends, prepend=start) < 0) | (ends > stop)).any():
                raise self._bad_index(f"document {low + is_wrong.argmax():,} is out of order")
            while len(ends):
                end = min(start + chunks.CHUNK, int(ends[-1]))
                count = int(ends.searchsorted(end, "right"))
                yield self._chunk(start, end, ends[:count] - start)
                start, ends = end, ends[count:]
        yield from (self._chunk(*span) for span in chunks.spans(start, stop))

    def _bad_index(self, how: str) -> Error:
        sidecars = self.file.sidecars
        return damaged((sidecars.get(".idx") or sidecars[".ds.index"]).name, how)

    def _delimited(self, start: int, stop: int) -> Iterator[TokenChunk]:
        """An end token that comes before its document is moved behind it, as `encode` puts it."""
        eos = self.options.eos_id
        stays_in_front = self.leader not in (None, eos)
        for low, high in chunks.spans(start, stop):
            ids, _, mask = self._chunk(low, high)
            if low == 0 and self.leader == eos == int(ids[0]):
                ids = ids[1:]
            if stays_in_front:
                ends = np.flatnonzero(ids == self.leader)
                ends = ends[ends + low > 0]
            else:
                ends = np.flatnonzero(ids == eos) + 1
            if high == self.tokens and not self.runs_on:
                if self.leader == eos:
                    ids = np.append(ids, np.array([eos], np.uint32))
                if len(ids) not in ends[-1:]:
                    ends = np.append(ends, len(ids))
            yield TokenChunk(ids, ends, mask)

    def _require_size(self, by: str) -> None:
        if (size := self.offset + self.tokens * self.dtype.itemsize) != self.file.size:
            how = f"it has {self.file.size:,} bytes, and should have {size:,} by {by}"
            raise damaged(self.file.name, how)

    def _require_end_token(self) -> None:
        if self.options.eos_id is None:
            raise Error(
                f"Only a token tells where the documents of {self.file.name} end, and the "
                "tokenizer has no end token. Name it with --eos-token."
            )

    def _take_as_bare(self, width: int | None = None) -> None:
        """For a file that holds ids and nothing else, so that only they tell their width."""
        name, options, size = self.file.name, self.options, self.file.size
        self._require_end_token()
        is_large = options.vocab_size > 1 << 16
        self.dtype = np.dtype(options.dtype or f"u{width or 2}").newbyteorder("<")
        if not (options.dtype or width):
            sample = read_array(self.file, "<u2", 0, min(size // 4 * 2, chunks.CHUNK))
            high_halves = sample[1::2].max(initial=0)
            is_wide = size % 4 == 0 and sample.any() and high_halves <= options.vocab_size >> 16
            if is_wide and is_large and sample[2::4].any():
                self.dtype = np.dtype("<u4")
            elif is_wide and len(sample) >= _IDS_TO_SHOW_A_WIDTH:
                wider = "uint32" if sample[2::4].any() else "uint64"
                raise Error(
                    f"Read as uint16, every other id of {name} is about 0, so its ids seem to be "
                    f"wider. Pass --dtype {wider}, or --dtype uint16 if they are not."
                )
            elif is_large and size:
                remedy = "Give the tokenizer that made it with -t, or its width with --dtype"
                raise foreign(self.file, f"uint32, which {options.vocab_size:,} ids need", remedy)
        self.tokens = size // self.dtype.itemsize
        is_closed = not self.tokens or self.raw(self.tokens - 1, self.tokens)[0] == options.eos_id
        head = self.file.read(0, HEAD_BYTES)
        if not is_closed and (type_of(head) or head.startswith(b"\x93NUMPY")):
            raise foreign(self.file, "a bare array of ids", "Save the ids with numpy's `tofile`")
        if size % self.dtype.itemsize:
            raise damaged(name, f"its {size:,} bytes end inside a {self.dtype.name}")
        if not is_closed:
            self.doubt = f"{name} does not end with the end token, id {options.eos_id}"
            if not options.format:
                raise Error(
                    f"{self.doubt}, and has no header or index. It may be cut short, lack its "
                    "index, or be of another tokenizer. Check it, -t and --eos-token; or pass "
                    f"--format {self.format} to take it as it is."
                )


class NanoGptReader(FlatReader):
    format = "nanogpt"

    def __init__(self, file: FileSet, options: ImportOptions) -> None:
        super().__init__(file, options)
        if has_llmc_header(file):
            raise Error(f"{file.name} begins with llm.c's header. Pass --format llmc.")
        self._take_as_bare()


def has_llmc_header(file: Source) -> bool:
    magics = [magic for magic, _ in formats.LLMC_MAGIC_AND_VERSION.values()]
    return int.from_bytes(file.read(0, 4), "little") in (*magics, _LLMC_EVAL_MAGIC)


class LlmcReader(FlatReader):
    format = "llmc"
    offset = formats.LLMC_HEADER.size

    def __init__(self, file: FileSet, options: ImportOptions) -> None:
        super().__init__(file, options)
        if not has_llmc_header(file):
            raise foreign(file, "a file of llm.c, by its header")
        if file.size < self.offset:
            raise damaged(file.name, f"it ends at byte {file.size:,}, inside its header")
        magic, version, self.tokens = formats.LLMC_HEADER.unpack(file.read(0, self.offset))
        if magic == _LLMC_EVAL_MAGIC:
            raise Error(f"{file.name} holds llm.c's test questions, not documents. Leave it out.")
        widths = {pair: width for width, pair in formats.LLMC_MAGIC_AND_VERSION.items()}
        if (magic, version) not in widths:
            raise foreign(file, f"of a known version of llm.c's format, but of version {version}")
        self.dtype = np.dtype(f"<u{widths[magic, version]}")
        self._require_size("its header")
        sample, bos = self.raw(0, min(self.tokens, chunks.CHUNK)), options.bos_id
        self._first_id = int(sample[0]) if self.tokens else None
        self._has_eos = options.eos_id is not None and bool((sample == options.eos_id).any())
        # For Llama 3, llm.c marks documents with the start token.
        self._has_bos = bos is not None and bool((sample == bos).any())

    @staticmethod
    def join(readers: "list[LlmcReader]") -> None:
        """Settle the delimiter of each run of numbered shards, and where documents run on."""
        runs: list[list[LlmcReader]] = []
        for reader in filter(lambda each: each.tokens, readers):
            if not (runs and _follows(runs[-1][-1].file.name, reader.file.name)):
                runs.append([])
            runs[-1].append(reader)
        for run in runs:
            head, options = run[0], run[0].options
            begins_with_eos = head._first_id == options.eos_id
            has_bos = not begins_with_eos and any(each._has_bos for each in run)
            if not has_bos:
                head._require_end_token()
                if not any(each._has_eos for each in run):
                    head.doubt = f"{head.file.name} has no end token, id {options.eos_id}"
                    head.doubt += f", in its first {min(head.tokens, chunks.CHUNK):,} tokens"
                    if options.check:
                        raise Error(
                            f"{head.doubt}. Give the tokenizer that made it with -t, or its "
                            "delimiter with --eos-token; or pass --no-check if a document is so "
                            "long."
                        )
            for reader, following in zip(run, [*run[1:], None], strict=True):
                reader.leader = options.bos_id if has_bos else options.eos_id
                reader.runs_on = following is not None and following._first_id != reader.leader


def _follows(name: str, other: str) -> bool:
    before, after = (re.fullmatch(r"(.*?)([0-9]+)\.bin", each, re.DOTALL) for each in (name, other))
    return bool(before and after and (before[1], int(before[2]) + 1) == (after[1], int(after[2])))


class MegatronReader(FlatReader):
    """The index has each sequence's length and place, and then each document's first sequence."""

    format = "megatron"

    def __init__(self, file: FileSet, options: ImportOptions) -> None:
        super().__init__(file, options)
        if (index := file.sidecars.get(".idx")) is None:
            raise Error(f"{file.name} has no .idx beside it. Copy both, or check --format.")
        self._index, header = index, formats.MEGATRON_HEADER
        head = index.read(0, header.size)
        if head.startswith(_LEGACY_MEGATRON_MAGIC):
            raise Error(
                f"{index.name} is Megatron's legacy index (TNTIDX, of `--dataset-impl lazy` or "
                "`cached`), which mmbpe does not read. Write it again with `--dataset-impl mmap`."
            )
        if not formats.MEGATRON_MAGIC.startswith(head[: len(formats.MEGATRON_MAGIC)]):
            raise foreign(index, "an index of Megatron's")
        if len(head) < header.size:
            raise self._bad_index(f"it ends at byte {len(head)}, inside its header")
        _, version, code, self._sequences, bounds = header.unpack(head)
        if version != 1 or code not in formats.MEGATRON_DTYPES:
            raise foreign(index, f"a known index: it has version {version} and dtype code {code}")
        self.dtype = np.dtype(formats.MEGATRON_DTYPES[code])
        self._places_at = header.size + 4 * self._sequences
        self._bounds_at = self._places_at + 8 * self._sequences
        self._modes_at = self._bounds_at + 8 * bounds
        if index.size not in (self._modes_at, self._modes_at + self._sequences):
            how = f"it has {index.size:,} bytes, and should have {self._modes_at:,} by its header"
            raise self._bad_index(how)
        # A writer that never ends a document leaves the sequences, which are what Megatron reads.
        self._has_bounds = bounds > 1
        self.documents = bounds - 1 if self._has_bounds else self._sequences
        self.tokens = 0
        if last := self._sequences:
            self.tokens = int(self._places(last - 1, last)[0]) // self.dtype.itemsize
            self.tokens += int(read_array(index, "<i4", last - 1, last, header.size)[0])
        self._require_size(index.name)
        outer = [int(self._bounds(at, at + 1)[0]) for at in (0, self.documents)]
        if outer != [0, last] or (last and self._places(0, 1)[0]):
            raise self._bad_index(f"its documents do not cover its {last:,} sequences")

    def _bounds(self, start: int, stop: int) -> Int64s:
        if not self._has_bounds:
            return np.arange(start, stop)
        return read_array(self._index, "<i8", start, stop, self._bounds_at)

    def _places(self, start: int, stop: int) -> Int64s:
        """The byte at which each sequence begins; one past the last, the end."""
        places = read_array(self._index, "<i8", start, min(stop, self._sequences), self._places_at)
        return np.append(places, self.file.size) if stop > self._sequences else places

    def _ends(self, start: int, stop: int, *, is_a_look: bool = False) -> Int64s:
        bounds, size = self._bounds(start, stop + 1), self.dtype.itemsize
        if (is_wrong := (np.diff(bounds, prepend=0) < 0) | (bounds > self._sequences)).any():
            raise self._bad_index(f"document {start + is_wrong.argmax():,} is out of order")
        first, bounds, last = int(bounds[0]), bounds[1:], int(bounds[-1])
        ends: Int64s = np.full(len(bounds), self._places(last, last + 1)[0])
        for low, high in () if is_a_look else chunks.spans(first, last):
            places = self._places(low, high + 1)
            lengths = read_array(self._index, "<i4", low, high, formats.MEGATRON_HEADER.size)
            if (is_wrong := (np.diff(places) != lengths * np.int64(size)) | (lengths < 0)).any():
                how = f"sequence {low + is_wrong.argmax():,} does not end where the next begins"
                raise self._bad_index(how)
            modes = read_array(self._index, np.int8, low, high, self._modes_at)  # if it has them
            if self.options.check and modes.any():
                raise Error(
                    f"{self._index.name} is multimodal: sequence {low + (modes != 0).argmax():,} "
                    "has a mode other than 0, for text, and a cache keeps no modes. If all its "
                    "sequences are ids of this tokenizer, pass --no-check."
                )
            inside = slice(*bounds.searchsorted((low, high)))
            ends[inside] = places[bounds[inside] - low]
        ends //= size
        return ends


class DatatroveReader(FlatReader):
    """The index has each document's end. It, the metadata and the loss mask are all optional."""

    format = "datatrove"

    def __init__(self, file: FileSet, options: ImportOptions) -> None:
        super().__init__(file, options)
        width = count = None
        if metadata := file.sidecars.get(".ds.metadata"):
            text = metadata.read(0, 8 * HEAD_BYTES).decode(errors="replace")
            # Early releases wrote no width, and one without a tokenizer's name writes it twice.
            if not (fields := re.match(r"(.*?)(?:\|([24]))*\r?\n([0-9]{1,19})\s", text + "\n")):
                raise foreign(metadata, "datatrove's metadata", "Copy it again, or delete it")
            width, count = int(fields[2] or 2), int(fields[3])
            self.tokenizer_name = None if fields[1] == "Unknown Tokenizer" else fields[1]
        if index := file.sidecars.get(".ds.index"):
            if index.size % 8:
                raise self._bad_index(f"its {index.size:,} bytes end inside a number")
            self.documents = last = index.size // 8
            self.tokens = int(self._ends(last - 1, last)[0]) if last else 0
            if count not in (None, self.tokens):
                how = f"it ends at token {self.tokens:,}, and the metadata counts {count:,}"
                raise self._bad_index(how)
            width = width or (4 if options.vocab_size > 1 << 16 else 2)
            is_other = not metadata and self.tokens and file.size == self.tokens * (6 - width)
            if is_other and not options.dtype:
                raise Error(
                    f"By {index.name}, {file.name} has {6 - width} bytes a token, where this "
                    f"tokenizer's files have {width}. One of them is cut short, or they are of "
                    f"another tokenizer. If neither, pass --dtype uint{8 * (6 - width)}."
                )
            self.dtype = np.dtype(options.dtype or f"u{width}").newbyteorder("<")
            self._require_size(index.name)
        else:
            if metadata and count is not None:
                self.dtype, self.tokens = np.dtype(f"<u{width}"), count
                self._require_size(metadata.name)
            self._take_as_bare(width)
        loss = None if options.drop_mask else file.sidecars.get(".ds.loss")
        self.has_mask = loss is not None
        if loss and loss.size != self.tokens:
            raise damaged(loss.name, f"it has {loss.size:,} bytes for {self.tokens:,} tokens")

    def _ends(self, start: int, stop: int, *, is_a_look: bool = False) -> Int64s:
        return read_array(self.file.sidecars[".ds.index"], "<i8", start, stop)
