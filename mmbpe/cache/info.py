"""What `info` and `verify` say of a cache, and `cache list` of a folder of them."""

from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from mmbpe.cache import layout
from mmbpe.cache.columns.stored import columns_in, types_of_columns
from mmbpe.cache.manifest import Manifest
from mmbpe.cache.read.token_cache import TokenCache, remote_manifest
from mmbpe.corpus.sources.remote.addresses import is_remote
from mmbpe.corpus.sources.remote.paths import path_or_address
from mmbpe.errors import Error
from mmbpe.runtime.files import StrPath, user_path
from mmbpe.runtime.integrity import Damaged, Json, faults_of
from mmbpe.runtime.threads import map_in_threads

CACHE, DAMAGED, UNREADABLE, UNUSED = "cache", "damaged", "unreadable", "unused"
_FILES_AT_ONCE = 16  # of a remote cache
COUNTS = "counts"  # of a cache that lies elsewhere


def is_cache(path: StrPath) -> bool:
    """Whether `path` is a cache, sound or damaged."""
    folder = path_or_address(path) if is_remote(path) else user_path(path)
    try:
        return layout.has_cache_files(folder) or layout.FORMAT.is_named_in(folder / layout.MANIFEST)
    except OSError:
        return False


def is_portable(cache: Path) -> bool:
    """Whether a cache, sound or damaged, is an export that holds its own segments."""
    return (cache / layout.OWN_SEGMENTS).is_dir()


def describe_cache(path: StrPath) -> Json:
    cache = path_or_address(path)
    manifest = _manifest_in(cache)
    folder = manifest.segment_folder(cache)
    for _ in _map_for(cache)(
        lambda each: layout.FORMAT.check_file(each.path_in(folder), each.size), manifest.segments
    ):
        pass
    if manifest.view:
        TokenCache(cache, manifest)  # which finds its bases
    shard, special = manifest.shard, manifest.special_tokens or {}
    return {
        "documents": manifest.documents,
        "tokens": manifest.tokens,
        "dtype": manifest.dtype.name,
        "view_of": [*map(str, manifest.bases(cache))] or None,
        "selection": manifest.view and manifest.view["selection"],
        "bytes": manifest.account.bytes if manifest.reading else None,
        "skipped": manifest.account.skipped,
        **manifest.account.describe(),
        "dropped_bytes": manifest.dropped_bytes,
        "inputs": manifest.inputs,
        "shard": shard and [shard["index"], shard["count"]],
        "tokenizer": manifest.tokenizer,
        "fingerprint": manifest.fingerprint,
        "vocab_size": manifest.vocab_size,
        "eos_id": manifest.eos_id,
        "bos_id": manifest.bos_id,
        "add_eos": manifest.add_eos,
        "add_bos": manifest.add_bos,
        "allow_special": manifest.allow_special,
        "special_tokens": special.get("counts"),
        "documents_with_special": special.get("documents"),
        "loss_mask": manifest.has_mask,
        "columns": types_of_columns(manifest.bases(cache) or [cache]),
        "chat": manifest.chat,
        "compressed": manifest.compressed,
        "segments": len(manifest.segments),
        "disk_bytes": manifest.disk_bytes,
        "reading": manifest.reading,
    }


def verify_cache(path: StrPath) -> list[Error]:
    """Read every file of a cache, or of a view and its bases. Each damaged one gives an error."""
    cache = path_or_address(path)
    try:
        manifest = _manifest_in(cache)
    except Damaged as damage:
        return [damage]
    folder = manifest.segment_folder(cache)
    checks: list[Callable[[], object]] = [
        partial(layout.FORMAT.check_file, cache / name, about["size"], about["checksum"])
        for name, about in manifest.own_files.items()
    ]
    checks += [partial(segment.verify, folder) for segment in manifest.segments]
    found = _map_for(cache)(lambda check: _damage_found_by(check, cache), checks)
    faults = [fault for some in found for fault in some]
    faults += faults_of([partial(columns_in, cache, manifest.identity)]) or faults_of(
        partial(column.verify, cache) for column in columns_in(cache).values()
    )
    for base in filter(is_cache, manifest.bases(cache)):
        faults += verify_cache(base)
    return faults or faults_of([partial(TokenCache, cache, manifest)] * bool(manifest.view))


def _manifest_in(cache: Path) -> Manifest:
    return remote_manifest(cache) if is_remote(cache) else Manifest.read(cache)


def _map_for(cache: Path) -> Callable[..., Iterator[Any]]:
    return partial(map_in_threads, threads=_FILES_AT_ONCE) if is_remote(cache) else map


def _damage_found_by(check: Callable[[], object], cache: Path) -> list[Error]:
    """A service that fails would do so for each file in turn, so that ends the checking."""
    faults = faults_of([check])
    if faults and is_remote(cache) and not isinstance(faults[0], Damaged):
        raise faults[0]
    return faults


@dataclass(frozen=True)
class InventoryEntry:
    """A cache, or as `UNUSED` what unfinished work left: a key's segments, or a view's tasks."""

    kind: str
    path: Path
    encoding_key: str | None  # None if it could be any
    last_used: float
    files: dict[Path, int]  # with their sizes; the manifest comes last, as it lists the rest
    manifest: Manifest | None = None  # without its runs, which many large caches have no room for
    documents: int = 0
    tokens: int = 0
    lacks_segments: bool = False

    @property
    def size(self) -> int:
        return sum(self.files.values())

    @property
    def is_half_deleted(self) -> bool:
        if self.manifest is None:
            return not self.files
        needed = {layout.MANIFEST, *self.manifest.own_files}
        return self.lacks_segments or not needed <= {path.name for path in self.files}

    @property
    def columns(self) -> list[str]:
        try:
            return [*types_of_columns(self.bases or [self.path])]
        except Error:  # `verify` says why
            return []

    @property
    def bases(self) -> list[Path]:
        return self.manifest.bases(self.path) if self.manifest else []


def key_folders_in(root: Path) -> list[layout.KeyFolder]:
    folders = sorted((root / layout.SHARED).glob("*"))
    return [
        layout.KeyFolder(root, path.name)
        for path in folders
        if layout.ENCODING_KEY.fullmatch(path.name)
    ]


def take_inventory(root: Path) -> list[InventoryEntry]:
    """Every entry, the one used longest ago first."""
    known: dict[Path, Path] = {}
    entries = [_cache_entry(path, known) for path in root.glob("*") if _is_own_cache(path)]
    used = users_of_files(entries)
    for key_folder in key_folders_in(root):
        unused = [
            path
            for path in key_folder.segments.glob(f"*{layout.SEGMENT_SUFFIX}")
            if layout.CHECKSUM.fullmatch(path.stem) and path not in used
        ]
        parts = key_folder.column_parts.glob("*/*")
        unused += [path for path in parts if layout.COLUMN_PART.fullmatch(path.name)]
        if files := _sizes(unused):
            entries.append(
                InventoryEntry(UNUSED, key_folder.segments, key_folder.name, _newest(unused), files)
            )
    for folder in (root / layout.SHARED / layout.SELECTING).glob("*"):
        if (name := layout.CACHE_NAME.fullmatch(folder.name)) and not folder.is_symlink():
            done = [*folder.rglob("*")]
            entries.append(InventoryEntry(UNUSED, folder, name[1], _newest(done), _sizes(done)))
    for path in counts_in(layout.counts_folder(root)):
        if path.suffix == layout.COUNTS_SUFFIX:
            files = _sizes([path.with_name(path.name + ".lock"), path])
            entries.append(InventoryEntry(COUNTS, path, None, _newest([path]), files))
    return sorted(entries, key=lambda entry: (entry.last_used, entry.path))


def counts_in(folder: Path) -> list[Path]:
    """With any locks that killed counts left."""
    return [path for path in folder.glob("*") if layout.COUNTS_NAME.fullmatch(path.name)]


def users_of_files(entries: list[InventoryEntry]) -> Counter[Path]:
    return Counter(path for entry in entries for path in entry.files)


def total_size(entries: list[InventoryEntry]) -> int:
    """What the entries take together. A shared segment counts once."""
    return sum({path: size for entry in entries for path, size in entry.files.items()}.values())


def _is_own_cache(path: Path) -> bool:
    """A stopped prune may have left nothing but its folder."""
    is_emptied = (
        bool(layout.CACHE_NAME.fullmatch(path.name)) and path.is_dir() and not any(path.glob("*"))
    )
    return not path.is_symlink() and (is_cache(path) or is_emptied) and not is_portable(path)


def _cache_entry(path: Path, known: dict[Path, Path]) -> InventoryEntry:
    """Caches that share a segment share its path in `known` too."""
    own = [path / name for name in reversed(layout.OWN_FILES)]
    kept = path.glob(f"*{layout.COLUMN_SUFFIX}")
    own[1:1] = [file for file in kept if layout.CHECKSUM.fullmatch(file.stem)]  # after their list
    own[:0] = [path / layout.LAST_USE, *counts_in(path)]
    try:
        manifest = Manifest.read(path)
    except Error as error:
        name = layout.CACHE_NAME.fullmatch(path.name)
        is_damaged = name and (isinstance(error, Damaged) or not is_cache(path))
        kind = DAMAGED if is_damaged else UNREADABLE
        return InventoryEntry(kind, path, name[1] if name else None, _newest(own), _sizes(own))
    folder = manifest.segment_folder(path)
    paths = (segment.path_in(folder) for segment in manifest.segments)
    sizes = _sizes([known.setdefault(each, each) for each in paths])
    last_used = _newest([path / layout.MANIFEST, path / layout.LAST_USE])
    return InventoryEntry(
        *(CACHE, path, manifest.encoding_key, last_used, sizes | _sizes(own)),
        manifest=replace(manifest, runs=[]),
        documents=manifest.documents,
        tokens=manifest.tokens,
        lacks_segments=len(sizes) < len(manifest.segments),
    )


def _sizes(paths: list[Path]) -> dict[Path, int]:
    return {path: path.stat().st_size for path in paths if path.is_file()}


def _newest(paths: list[Path]) -> float:
    return max((path.stat().st_mtime for path in paths if path.is_file()), default=0)
