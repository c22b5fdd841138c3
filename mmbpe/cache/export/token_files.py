"""Writes a cache as the token files of other training frameworks, a chunk at a time."""

import re
import struct
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from mmbpe.cache.columns import column_chunks, column_names, reader_of
from mmbpe.cache.columns.reader import ColumnReader
from mmbpe.cache.columns.values import arrow_type
from mmbpe.cache.export.chunks import START, ChunkStart, chunks_of, document_bounds, spans
from mmbpe.cache.export.portable import write_portable
from mmbpe.cache.layout import FORMAT
from mmbpe.cache.read.token_cache import (
    TokenCache,
    as_cache,
    bases_of,
    manifest_of,
    runs_of,
)
from mmbpe.corpus.outputs.bucket import Writer
from mmbpe.corpus.outputs.destination import AnyDestination, Destination, exporting
from mmbpe.corpus.sources.remote.addresses import is_address, is_remote
from mmbpe.errors import Error, UsageError, warn
from mmbpe.runtime import files
from mmbpe.runtime.arrays import Int64s, Integers
from mmbpe.runtime.budget import RunOptions
from mmbpe.runtime.sizes import KIB, MIB

_GROUP_TOKENS = 1 << 21
_NAME_IN_A_FOLDER = "tokens"
_FORMATS_WITH_A_MASK = ("mmbpe", "parquet")
_MEGATRON_UINT16_BELOW = 65_500
_LLMC_SHARD_TOKENS = 10**8
_CHUNKS_MEMORY, _ARROW_MEMORY, _CLIENT_MEMORY = 40 * MIB, 72 * MIB, 72 * MIB
_BYTES_A_RUN = 2 * KIB
_BYTES_A_GROUPS_TOKEN, _BYTES_A_GROUP = 24, 8 * KIB  # the latter until the footer is written

# `import` reads by these too.
LLMC_HEADER = struct.Struct("<3i1012x")  # magic, version and tokens
LLMC_MAGIC_AND_VERSION = {2: (20240520, 1), 4: (20240801, 7)}  # by bytes a token
MEGATRON_MAGIC = b"MMIDIDX\0\0"
MEGATRON_HEADER = struct.Struct("<9sQBQQ")  # magic, version, dtype, sequences and documents + 1
MEGATRON_DTYPES = {1: "u1", 2: "i1", 3: "<i2", 4: "<i4", 5: "<i8", 6: "<f8", 7: "<f4", 8: "<u2"}
PARQUET_IDS, PARQUET_MASK = "input_ids", "assistant_masks"


def _parquet(cache: TokenCache, path: Destination) -> list[Destination]:
    path.write_file(partial(_write_parquet, cache))
    return [path]


def _write_parquet(cache: TokenCache, file: BinaryIO) -> None:
    """A row for each document, under the names that TRL looks for."""
    from mmbpe.corpus.formats.arrow_values import pa  # isort: skip
    from pyarrow import parquet

    runs = runs_of(cache)
    fields = [(PARQUET_IDS, pa.list_(pa.int32())), (PARQUET_MASK, pa.list_(pa.int8()))]
    # TRL would take a kept column under one of its names for its own.
    reserved = (PARQUET_IDS, PARQUET_MASK, "attention_mask", "completion_mask", "labels")
    kept = {name: reader_of(cache, name) for name in column_names(cache)}
    fields = fields[: 1 + runs.has_mask]
    for name, reader in kept.items():
        while name in reserved or name in dict(fields):
            name = f"kept_{name}"
        fields.append((name, arrow_type(reader.type)))
    schema = pa.schema(fields)
    with parquet.ParquetWriter(file, schema, compression="zstd") as out:
        for bounds, arrays in _row_groups(cache, [*kept.values()]):
            start, stop = int(bounds[0]), int(bounds[-1])
            columns = [runs.ids(start, stop).astype(np.int32)]
            columns += [runs.mask(start, stop).astype(np.int8)] if runs.has_mask else []
            offsets = (bounds - start).astype(np.int32)
            lists = [pa.ListArray.from_arrays(offsets, values) for values in columns]
            out.write_table(pa.table(lists + arrays, schema=schema))


def _row_groups(cache: TokenCache, kept: list[ColumnReader]) -> Iterator[tuple[Int64s, list[Any]]]:
    """The bounds of the documents of each, and their values. A very long one is alone."""
    first = 0
    for bounds in document_bounds(cache):
        while len(bounds) > 1:
            count = max(int(bounds.searchsorted(bounds[0] + _GROUP_TOKENS, "right")) - 1, 1)
            if (tokens := bounds[count] - bounds[0]) >= 1 << 31:
                raise Error(
                    f"A document has {tokens:,} tokens, more than a row of Parquet can hold. "
                    "Encode again with --separator or --lines."
                )
            for low, high, arrays in column_chunks(cache, kept, first, first + count, 8 * MIB):
                yield bounds[low - first : high - first + 1], arrays
            bounds, first = bounds[count:], first + count


def export_cache(
    cache: TokenCache | files.StrPath,
    format: str,
    path: AnyDestination,
    *,
    drop_mask: bool = False,
    overwrite: bool = False,
    memory: int | str | None = None,
) -> list[Path | str]:
    """Write the cache in `format` at `path`, and return the files written."""
    if format not in CACHE_FORMATS:
        raise UsageError(f"A cache exports to {', '.join(CACHE_FORMATS)}, not to {format}.")
    cache, target = as_cache(cache), Destination.of(path, overwrite=overwrite)
    if target.is_folder and format != "mmbpe":
        if format in ("nanogpt", "llmc"):
            raise UsageError(
                f"{target} is a folder. Give a name in it, such as {target / 'train'}."
            )
        target /= _NAME_IN_A_FOLDER + ".parquet" * (format == "parquet")
    if format in _FORMATS_WITH_A_MASK:
        if drop_mask:
            raise UsageError(f"The {format} export keeps the loss mask. Leave out --drop-mask.")
    elif not drop_mask and not _learns_all(cache):
        raise Error(
            f"The {format} export has no loss mask, so every token of it would be learned, prompts "
            "too. --format parquet and --format mmbpe keep the mask; --drop-mask goes without."
        )
    is_packed = format == "parquet" or (format == "mmbpe" and manifest_of(cache).compressed)
    size = None if is_packed else len(cache.tokens) * cache.dtype.itemsize
    with (
        files.explained_os_errors(str(target)),
        exporting(target, RunOptions(memory=memory), _memory_of(cache, format), size),
    ):
        _verify_what_reads_cannot(cache)
        return [each.local or str(each) for each in CACHE_FORMATS[format](cache, target)]


def _memory_of(cache: TokenCache, format: str) -> int:
    """What writing takes, as measured."""
    runs = sum(len(manifest_of(base).runs) for base in bases_of(cache))
    memory = _CHUNKS_MEMORY + _BYTES_A_RUN * runs + _CLIENT_MEMORY * is_remote(cache.path)
    if format == "parquet":
        groups = (int(bounds[-1] - bounds[0]) for bounds, _ in _row_groups(cache, []))
        memory += _BYTES_A_GROUPS_TOKEN * max(groups, default=0)
        memory += _BYTES_A_GROUP * (len(cache.tokens) // _GROUP_TOKENS)
    uses_arrow = format == "parquet" or (format == "mmbpe" and bool(column_names(cache)))
    return memory + _ARROW_MEMORY * uses_arrow


def _verify_what_reads_cannot(cache: TokenCache) -> None:
    """The segments of releases before 0.3.0 have no checks in blocks."""
    for base in bases_of(cache):
        manifest = manifest_of(base)
        for name, about in manifest.own_files.items():
            FORMAT.check_file(base.path / name, about["size"], about["checksum"])
        for segment in manifest.segments:
            if not segment.checks_size:
                segment.verify(manifest.segment_folder(base.path))


def _learns_all(cache: TokenCache) -> bool:
    runs = runs_of(cache)
    masks = (runs.mask(*span) for span in spans(0, len(cache.tokens)))
    return not runs.has_mask or all(mask.all() for mask in masks)


def _megatron(cache: TokenCache, path: Destination) -> list[Destination]:
    prefix = path.name.removesuffix(".bin")
    code = 8 if cache.vocab_size < _MEGATRON_UINT16_BELOW else 4
    dtype, documents = MEGATRON_DTYPES[code], len(cache)
    id_size = np.dtype(dtype).itemsize
    for bounds in document_bounds(cache):  # before any id is read
        _megatron_lengths(bounds)

    def write_index(file: BinaryIO) -> None:
        file.write(MEGATRON_HEADER.pack(MEGATRON_MAGIC, 1, code, documents, documents + 1))
        _write(file, map(_megatron_lengths, document_bounds(cache)), "<i4")
        _write(file, (bounds[:-1] * id_size for bounds in document_bounds(cache)), "<i8")
        _write(file, (np.arange(*span) for span in spans(0, documents + 1)), "<i8")

    writers: dict[str, Writer] = {
        f"{prefix}.bin": partial(_write_ids, cache, dtype),
        f"{prefix}.idx": write_index,
    }
    path.parent.write_files(writers, sizes=[len(cache.tokens) * id_size, 20 * documents])
    return [path.parent / name for name in writers]


def _megatron_lengths(bounds: Int64s) -> Int64s:
    lengths = np.diff(bounds)
    if lengths.max() >= 1 << 31:
        raise Error(
            f"A document has {lengths.max():,} tokens, more than Megatron's index can hold. "
            "Encode again with --separator or --lines."
        )
    return lengths


def _nanogpt(cache: TokenCache, path: Destination) -> list[Destination]:
    if cache.dtype.itemsize > 2:
        raise Error(
            f"nanoGPT's format holds 65,536 ids, and this vocabulary has {cache.vocab_size:,}. "
            "Export to llmc, megatron or datatrove."
        )
    size = 2 * len(cache.tokens)
    path.write_file(lambda file: _write(file, _delimited(cache, in_front=False), "<u2"), size)
    return [path]


def _llmc(cache: TokenCache, path: Destination) -> list[Destination]:
    # For the headers, and so that each shard can be written by itself.
    firsts: list[tuple[ChunkStart, int]] = []  # its first chunk, and the ids of that before it
    total = 0
    for chunk, ids in _delimited_chunks(cache, in_front=True):
        while len(firsts) * _LLMC_SHARD_TOKENS < total + len(ids):
            firsts.append((chunk, len(firsts) * _LLMC_SHARD_TOKENS - total))
        total += len(ids)

    def write(shard: int, file: BinaryIO) -> None:
        left = min(_LLMC_SHARD_TOKENS, total - shard * _LLMC_SHARD_TOKENS)
        file.write(LLMC_HEADER.pack(*LLMC_MAGIC_AND_VERSION[cache.dtype.itemsize], left))
        first, skipped = firsts[shard] if left else (START, 0)
        chunks = _delimited_chunks(cache, in_front=True, first=first)
        while left:
            taken, skipped = next(chunks)[1][skipped : skipped + left], 0
            _write(file, [taken], cache.dtype.str)
            left -= len(taken)

    folder, prefix = path.parent, path.name.removesuffix(".bin")
    names = [f"{prefix}_{n:06d}.bin" for n in range(len(firsts))] if firsts[1:] else [path.name]
    # No record says whose a shard is, and llm.c would train on all that it finds.
    own_name = re.compile(rf"{re.escape(path.name)}|{re.escape(prefix)}_\d{{6}}\.bin")
    stale = sorted({*filter(own_name.fullmatch, folder.names())} - {*names})
    if stale and not path.overwrite:
        raise Error(
            f"{folder / stale[0]} is from an earlier export, and would be read as a part of this "
            "one. Choose another name, or pass --overwrite to delete that export."
        )
    order = [*range(1, len(names)), 0]  # so a set that has its first shard is whole
    sizes = [min(total, _LLMC_SHARD_TOKENS) * cache.dtype.itemsize] * len(names)
    folder.write_files({names[shard]: partial(write, shard) for shard in order}, stale, sizes)
    return [folder / name for name in names]


def _datatrove(cache: TokenCache, path: Destination) -> list[Destination]:
    folder, prefix = path.parent, path.name.removesuffix(".ds")
    data, index, metadata = (f"{prefix}.ds{end}" for end in ("", ".index", ".metadata"))
    name = _tokenizer_name(cache, folder / metadata)
    tokens = len(cache.tokens)
    text = f"{name}|{cache.dtype.itemsize}\n{tokens}\n{_metric(tokens)}T"
    writers: dict[str, Writer] = {
        index: lambda file: _write(file, (each[1:] for each in document_bounds(cache)), "<u8"),
        metadata: lambda file: file.write(text.encode(errors="replace")),
        data: partial(_write_ids, cache, cache.dtype.str),  # which readers look for
    }
    folder.write_files(writers, sizes=[8 * len(cache), tokens * cache.dtype.itemsize])
    return [folder / data, folder / index, folder / metadata]


def _tokenizer_name(cache: TokenCache, metadata: Destination) -> str:
    """What nanotron gives to `AutoTokenizer.from_pretrained`: a folder, or a name on the Hub."""
    given = manifest_of(cache).tokenizer or cache.fingerprint
    if (path := Path(given)).is_absolute():
        if path.name == "tokenizer.json" and (path.parent / "tokenizer_config.json").is_file():
            path, given = path.parent, str(path.parent)
        loads = (path / "tokenizer.json").is_file() or (path / "tokenizer_config.json").is_file()
    else:
        loads = given != cache.fingerprint and "@" not in given and not is_address(given)
    name = " ".join(given.replace("|", " ").split())
    if not loads or name != given:
        warn(
            f"{metadata} names the tokenizer {name}, which nanotron cannot load. Before the | in "
            "its first line, put a Hub name or a folder that `tokenizer.save` wrote."
        )
    return name


def _metric(count: int) -> str:
    """Three digits and a prefix: `12345` gives `12.3 k`."""
    mantissa, exponent = f"{count:.2e}".split("e")
    thousands, shift = divmod(int(exponent), 3)
    return f"{float(mantissa) * 10**shift:.{2 - shift}f} {' kMGTPE'[thousands].strip()}"


def _write(file: BinaryIO, chunks: Iterable[Integers], dtype: str) -> None:
    for chunk in chunks:
        file.write(chunk.astype(dtype, copy=False).data)


def _write_ids(cache: TokenCache, dtype: str, file: BinaryIO) -> None:
    _write(file, (runs_of(cache).ids(*span) for span in spans(0, len(cache.tokens))), dtype)


def _delimited(cache: TokenCache, *, in_front: bool) -> Iterator[Integers]:
    return (ids for _, ids in _delimited_chunks(cache, in_front=in_front))


def _delimited_chunks(
    cache: TokenCache, *, in_front: bool, first: ChunkStart = START
) -> Iterator[tuple[ChunkStart, Integers]]:
    """The ids, with just one token that marks each document, in front of it or behind."""
    manifest, runs = manifest_of(cache), runs_of(cache)
    if manifest.chat:  # the template has marked them
        yield from ((each.place, runs.ids(*each[:2])) for each in chunks_of(cache, first))
        return
    mark = manifest.bos_id if in_front and manifest.bos_id is not None else _end_token(cache)
    opens_document = first.token == runs.document_start(first.document)
    for chunk in chunks_of(cache, first):
        ids, ends = runs.ids(chunk.start, chunk.stop), chunk.ends
        starts = np.r_[0, ends][0 if opens_document else 1 :]
        if opens_document := len(ids) in ends[-1:]:
            starts = starts[:-1]
        outer = np.r_[starts[starts < len(ids)], ends[ends > 0] - 1]
        is_kept = np.ones(len(ids), bool)
        is_kept[outer] = ids[outer] != mark
        places = starts if in_front else ends
        yield chunk.place, np.insert(ids, places, mark)[np.insert(is_kept, places, True)]


def _end_token(cache: TokenCache) -> int:
    if cache.eos_id is None:
        raise Error(
            f"This format marks documents with an end token, and {cache.path} has none. "
            "Encode again with --eos-token."
        )
    return cache.eos_id


CACHE_FORMATS: dict[str, Callable[[TokenCache, Destination], list[Destination]]] = {
    "mmbpe": write_portable,
    "parquet": _parquet,
    "megatron": _megatron,
    "nanogpt": _nanogpt,
    "llmc": _llmc,
    "datatrove": _datatrove,
}
