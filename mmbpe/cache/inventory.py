"""What a cache folder holds: its caches, and the segments that belong to none."""

from collections import Counter
from dataclasses import dataclass
from pathlib import Path

from mmbpe.cache.cache_info import is_cache, is_portable
from mmbpe.cache.cache_layout import (
    CACHE_NAME,
    CHECKSUM,
    ENCODING_KEY,
    OWN_FILES,
    SEGMENT_SUFFIX,
    SHARED,
    KeyFolder,
)
from mmbpe.cache.manifest import Manifest
from mmbpe.errors import Error
from mmbpe.runtime.integrity import Damaged

CACHE, DAMAGED, UNREADABLE, UNUSED = "cache", "damaged", "unreadable", "unused"


@dataclass(frozen=True)
class InventoryEntry:
    """A cache, or as `UNUSED` the segments of one key that an unfinished build left."""

    kind: str
    path: Path
    encoding_key: str | None  # None if it could be any
    last_used: float
    files: dict[Path, int]  # with their sizes; the manifest comes last, as it lists the rest
    manifest: Manifest | None = None

    @property
    def size(self) -> int:
        return sum(self.files.values())

    @property
    def is_half_deleted(self) -> bool:
        if self.manifest is None:
            return not self.files
        own = len(OWN_FILES) - (not self.manifest.sources)
        return len(self.files) < own + len(self.manifest.segments)


def key_folders_in(root: Path) -> list[KeyFolder]:
    folders = sorted((root / SHARED).glob("*"))
    return [KeyFolder(root, path.name) for path in folders if ENCODING_KEY.fullmatch(path.name)]


def take_inventory(root: Path) -> list[InventoryEntry]:
    """Every entry, the one used longest ago first."""
    entries = [_cache_entry(path) for path in root.glob("*") if _is_own_cache(path)]
    used = users_of_files(entries)
    for key_folder in key_folders_in(root):
        unused = [
            path
            for path in key_folder.segments.glob(f"*{SEGMENT_SUFFIX}")
            if CHECKSUM.fullmatch(path.stem) and path not in used
        ]
        if files := _sizes(unused):
            entries.append(
                InventoryEntry(UNUSED, key_folder.segments, key_folder.name, _newest(unused), files)
            )
    return sorted(entries, key=lambda entry: (entry.last_used, entry.path))


def users_of_files(entries: list[InventoryEntry]) -> Counter[Path]:
    return Counter(path for entry in entries for path in entry.files)


def total_size(entries: list[InventoryEntry]) -> int:
    """What the entries take together. A shared segment counts once."""
    return sum({path: size for entry in entries for path, size in entry.files.items()}.values())


def _is_own_cache(path: Path) -> bool:
    """A stopped prune may have left nothing but its folder."""
    is_emptied = bool(CACHE_NAME.fullmatch(path.name)) and path.is_dir() and not any(path.glob("*"))
    return not path.is_symlink() and (is_cache(path) or is_emptied) and not is_portable(path)


def _cache_entry(path: Path) -> InventoryEntry:
    own = [path / name for name in reversed(OWN_FILES)]
    try:
        manifest = Manifest.read(path)
    except Error as error:
        name = CACHE_NAME.fullmatch(path.name)
        kind = (
            DAMAGED if name and (isinstance(error, Damaged) or not is_cache(path)) else UNREADABLE
        )
        return InventoryEntry(kind, path, name[1] if name else None, _newest(own), _sizes(own))
    folder = manifest.segment_folder(path)
    files = _sizes([*(segment.path_in(folder) for segment in manifest.segments), *own])
    return InventoryEntry(CACHE, path, manifest.encoding_key, _newest(own[-1:]), files, manifest)


def _sizes(paths: list[Path]) -> dict[Path, int]:
    return {path: path.stat().st_size for path in paths if path.is_file()}


def _newest(paths: list[Path]) -> float:
    return max((path.stat().st_mtime for path in paths if path.is_file()), default=0)
