"""Writes a cache as the token files of other training frameworks, a chunk at a time."""

import re
import struct
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import BinaryIO

import numpy as np

from mmbpe.cache.columns import column_names, documents_at_once, reader_of
from mmbpe.cache.columns.values import arrow_type
from mmbpe.cache.export.chunks import chunks_of, document_bounds, spans
from mmbpe.cache.export.portable import write_portable
from mmbpe.cache.info import verify_cache
from mmbpe.cache.read.token_cache import TokenCache, as_cache, manifest_of, origins, runs_of
from mmbpe.errors import Error, UsageError, warn
from mmbpe.runtime import files
from mmbpe.runtime.arrays import Int64s, Integers

_GROUP_TOKENS = 1 << 21
_NAME_IN_A_FOLDER = "tokens"
_FORMATS_WITH_A_MASK = ("mmbpe", "parquet")
_MEGATRON_UINT16_BELOW = 65_500
_LLMC_SHARD_TOKENS = 10**8

# `import` reads by these too.
LLMC_HEADER = struct.Struct("<3i1012x")  # magic, version and tokens
LLMC_MAGIC_AND_VERSION = {2: (20240520, 1), 4: (20240801, 7)}  # by bytes a token
MEGATRON_MAGIC = b"MMIDIDX\0\0"
MEGATRON_HEADER = struct.Struct("<9sQBQQ")  # magic, version, dtype, sequences and documents + 1
MEGATRON_DTYPES = {1: "u1", 2: "i1", 3: "<i2", 4: "<i4", 5: "<i8", 6: "<f8", 7: "<f4", 8: "<u2"}
PARQUET_IDS, PARQUET_MASK = "input_ids", "assistant_masks"


def write_parquet(cache: TokenCache, path: Path) -> list[Path]:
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
    most = min((4 * documents_at_once(cache, name) for name in kept), default=len(cache))
    schema, first = pa.schema(fields), 0
    with (
        files.atomic_write(path) as file,
        parquet.ParquetWriter(file, schema, compression="zstd") as out,
    ):
        for bounds in _row_groups(cache, most):
            start, stop = int(bounds[0]), int(bounds[-1])
            columns = [runs.ids(start, stop).astype(np.int32)]
            columns += [runs.mask(start, stop).astype(np.int8)] if runs.has_mask else []
            offsets = (bounds - start).astype(np.int32)
            lists = [pa.ListArray.from_arrays(offsets, values) for values in columns]
            if kept:
                places = origins(cache, first, first := first + len(bounds) - 1)[1:]
                lists += [reader.at(*places) for reader in kept.values()]
            out.write_table(pa.table(lists, schema=schema))
    return [path]


def _row_groups(cache: TokenCache, most_documents: int) -> Iterator[Int64s]:
    """The bounds of the documents of each. One longer than a group is a group of its own."""
    for bounds in document_bounds(cache):
        while len(bounds) > 1:
            count = max(int(bounds.searchsorted(bounds[0] + _GROUP_TOKENS, "right")) - 1, 1)
            count = min(count, most_documents)
            if (tokens := bounds[count] - bounds[0]) >= 1 << 31:
                raise Error(
                    f"A document has {tokens:,} tokens, more than a row of Parquet can hold. "
                    "Encode again with --separator or --lines."
                )
            yield bounds[: count + 1]
            bounds = bounds[count:]


def export_cache(
    cache: TokenCache | files.StrPath,
    format: str,
    path: files.StrPath,
    *,
    drop_mask: bool = False,
    overwrite: bool = False,
) -> list[Path]:
    """Check the cache, write it in `format` at `path`, and return the files written."""
    if format not in CACHE_FORMATS:
        raise UsageError(f"A cache exports to {', '.join(CACHE_FORMATS)}, not to {format}.")
    cache, target = as_cache(cache), files.user_path(path)
    if files.names_a_folder(path) and format != "mmbpe":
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
    for damage in verify_cache(cache.path):
        raise damage
    with files.explained_os_errors(target):
        files.make_folder(target.parent)
        if format == "llmc":  # whose files differ in number from one export to the next
            return _llmc(cache, target, overwrite)
        return CACHE_FORMATS[format](cache, target)


def _learns_all(cache: TokenCache) -> bool:
    runs = runs_of(cache)
    masks = (runs.mask(*span) for span in spans(0, len(cache.tokens)))
    return not runs.has_mask or all(mask.all() for mask in masks)


def _megatron(cache: TokenCache, path: Path) -> list[Path]:
    prefix = str(path).removesuffix(".bin")
    data, index = Path(f"{prefix}.bin"), Path(f"{prefix}.idx")
    code = 8 if cache.vocab_size < _MEGATRON_UINT16_BELOW else 4
    dtype, documents = MEGATRON_DTYPES[code], len(cache)
    id_size = np.dtype(dtype).itemsize
    with files.drafting(data) as drafts:
        with drafts.open(index) as file:
            file.write(MEGATRON_HEADER.pack(MEGATRON_MAGIC, 1, code, documents, documents + 1))
            _write(file, map(_megatron_lengths, document_bounds(cache)), "<i4")
            _write(file, (bounds[:-1] * id_size for bounds in document_bounds(cache)), "<i8")
            _write(file, (np.arange(*span) for span in spans(0, documents + 1)), "<i8")
        with drafts.open(data) as file:
            _write(file, _ids(cache), dtype)
        drafts.remove_old(index)  # an old index must never describe the new ids
        drafts.publish(data)
        drafts.publish(index)
    return [data, index]


def _megatron_lengths(bounds: Int64s) -> Int64s:
    lengths = np.diff(bounds)
    if lengths.max() >= 1 << 31:
        raise Error(
            f"A document has {lengths.max():,} tokens, more than Megatron's index can hold. "
            "Encode again with --separator or --lines."
        )
    return lengths


def _nanogpt(cache: TokenCache, path: Path) -> list[Path]:
    if cache.dtype.itemsize > 2:
        raise Error(
            f"nanoGPT's format holds 65,536 ids, and this vocabulary has {cache.vocab_size:,}. "
            "Export to llmc, megatron or datatrove."
        )
    with files.atomic_write(path) as file:
        _write(file, _delimited(cache, in_front=False), "<u2")
    return [path]


def _llmc(cache: TokenCache, path: Path, overwrite: bool = False) -> list[Path]:
    total = sum(map(len, _delimited(cache, in_front=True)))  # for the headers
    pending: Integers = np.empty(0, cache.dtype)
    chunks = _delimited(cache, in_front=True)
    prefix = path.name.removesuffix(".bin")

    def numbered(shard: int) -> Path:
        return path.with_name(f"{prefix}_{shard:06d}.bin")

    shards = -(-total // _LLMC_SHARD_TOKENS)
    paths = [path] if shards <= 1 else [*map(numbered, range(shards))]
    # No record says whose a shard is, and llm.c would train on all that it finds.
    shard_name = re.compile(rf"{re.escape(prefix)}_\d{{6}}\.bin")
    earlier = {each for each in path.parent.glob("*.bin") if shard_name.fullmatch(each.name)}
    stale = sorted(each for each in {path, *earlier} - {*paths} if each.is_file())
    if stale and not overwrite:
        raise Error(
            f"{stale[0]} is from an earlier export, and would be read as a part of this one. "
            "Choose another name, or pass --overwrite to delete that export."
        )
    magic_and_version = LLMC_MAGIC_AND_VERSION[cache.dtype.itemsize]
    with files.drafting(paths[0]) as drafts:
        for shard, shard_path in enumerate(paths):
            left = min(_LLMC_SHARD_TOKENS, total - shard * _LLMC_SHARD_TOKENS)
            with drafts.open(shard_path) as file:
                file.write(LLMC_HEADER.pack(*magic_and_version, left))
                while left:
                    pending = pending if len(pending) else next(chunks)
                    taken, pending = pending[:left], pending[left:]
                    _write(file, [taken], cache.dtype.str)
                    left -= len(taken)
        if shards > 1 or stale:
            drafts.remove_old(*sorted([*paths, *stale]))
            drafts.publish(*paths[1:])
        drafts.publish(paths[0])  # so a set that has its first shard is whole
    return paths


def _datatrove(cache: TokenCache, path: Path) -> list[Path]:
    prefix = str(path).removesuffix(".ds")
    data, index, metadata = (Path(f"{prefix}.ds{end}") for end in ("", ".index", ".metadata"))
    name = _tokenizer_name(cache, metadata)
    tokens = len(cache.tokens)
    text = f"{name}|{cache.dtype.itemsize}\n{tokens}\n{_metric(tokens)}T"
    with files.drafting(data) as drafts:
        with drafts.open(data) as file:
            _write(file, _ids(cache), cache.dtype.str)
        with drafts.open(index) as file:
            _write(file, (bounds[1:] for bounds in document_bounds(cache)), "<u8")
        drafts.write(metadata, text.encode(errors="replace"))
        drafts.remove_old(data)  # readers look for the ids, so those go first and come last
        drafts.publish(index, metadata)
        drafts.publish(data)
    return [data, index, metadata]


def _tokenizer_name(cache: TokenCache, metadata: Path) -> str:
    """What nanotron gives to `AutoTokenizer.from_pretrained`: a folder, or a name on the Hub."""
    given = manifest_of(cache).tokenizer or cache.fingerprint
    if (path := Path(given)).is_absolute():
        if path.name == "tokenizer.json" and (path.parent / "tokenizer_config.json").is_file():
            path, given = path.parent, str(path.parent)
        loads = (path / "tokenizer.json").is_file() or (path / "tokenizer_config.json").is_file()
    else:
        loads = given != cache.fingerprint and "@" not in given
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


def _ids(cache: TokenCache) -> Iterator[Integers]:
    return (runs_of(cache).ids(*span) for span in spans(0, len(cache.tokens)))


def _delimited(cache: TokenCache, *, in_front: bool) -> Iterator[Integers]:
    """The ids, with just one token that marks each document, in front of it or behind."""
    manifest = manifest_of(cache)
    if manifest.chat:  # the template has marked them
        yield from _ids(cache)
        return
    mark = manifest.bos_id if in_front and manifest.bos_id is not None else _end_token(cache)
    opens_document = True
    for start, stop, ends, _ in chunks_of(cache):
        ids, starts = runs_of(cache).ids(start, stop), np.r_[0, ends][0 if opens_document else 1 :]
        if opens_document := len(ids) in ends[-1:]:
            starts = starts[:-1]
        outer = np.r_[starts[starts < len(ids)], ends[ends > 0] - 1]
        is_kept = np.ones(len(ids), bool)
        is_kept[outer] = ids[outer] != mark
        places = starts if in_front else ends
        yield np.insert(ids, places, mark)[np.insert(is_kept, places, True)]


def _end_token(cache: TokenCache) -> int:
    if cache.eos_id is None:
        raise Error(
            f"This format marks documents with an end token, and {cache.path} has none. "
            "Encode again with --eos-token."
        )
    return cache.eos_id


CACHE_FORMATS: dict[str, Callable[[TokenCache, Path], list[Path]]] = {
    "mmbpe": write_portable,
    "parquet": write_parquet,
    "megatron": _megatron,
    "nanogpt": _nanogpt,
    "llmc": _llmc,
    "datatrove": _datatrove,
}
