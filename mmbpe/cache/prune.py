"""Frees space in a cache folder. It deletes files one by one, and only those that it can name."""

import logging
import time
from collections.abc import Collection
from pathlib import Path
from typing import NamedTuple

from mmbpe.cache.build.memos import forget_pruned
from mmbpe.cache.info import (
    UNREADABLE,
    UNUSED,
    InventoryEntry,
    key_folders_in,
    take_inventory,
    total_size,
    users_of_files,
)
from mmbpe.cache.layout import CHECKSUM, SHARED, KeyFolder, counts_folder
from mmbpe.cache.locks import folder_locked, index_files, keys_being_built
from mmbpe.cache.read.stored_file import close_segments
from mmbpe.cache.view import views_elsewhere
from mmbpe.errors import Error
from mmbpe.runtime.files import delete, explained_os_errors, remove_if_empty

log = logging.getLogger(__name__)


class Freed(NamedTuple):
    entries: list[InventoryEntry]
    freed: int
    left: int


def prune(
    root: Path,
    *,
    names: Collection[str] = (),
    older_than: float | None = None,
    max_size: int | None = None,
    dry_run: bool = False,
) -> Freed:
    """Delete the caches in `names`, those not used for `older_than` seconds, and then those used
    longest ago until the rest fit in `max_size`. With none of these, delete unused segments.
    """
    if not (root / SHARED).is_dir():
        _check_names(names, [], root)
        return Freed([], 0, 0)
    with explained_os_errors(root), folder_locked(root):
        close_segments()  # an open file keeps its space
        entries = take_inventory(root)
        _check_names(names, entries, root)
        busy = keys_being_built(root)
        # What a cache that cannot be read needs is unknown, so its key's files all stay.
        unknown = {entry.encoding_key for entry in entries if entry.kind == UNREADABLE}
        users, before = users_of_files(entries), total_size(entries)
        left, removed = before, []

        def is_selected(entry: InventoryEntry) -> bool:
            if not names and older_than is None and max_size is None:
                return entry.kind == UNUSED
            is_old = older_than is not None and time.time() - entry.last_used >= older_than
            return is_old or entry.path.name in names

        views = {entry.path: entry.bases for entry in entries if entry.bases}
        views |= views_elsewhere(root, forgets=not dry_run)
        for entry in sorted(_views_first(entries), key=lambda entry: not is_selected(entry)):
            fits = max_size is None or (left <= max_size and not entry.is_half_deleted)
            if fits and not is_selected(entry):
                break
            if entry.encoding_key in busy:
                log.info("Kept %s: a running build may use its segments.", entry.path)
            elif entry.encoding_key in unknown or None in unknown:
                log.info("Kept %s: it or a related cache cannot be read.", entry.path)
            elif view := next((view for view in views if entry.path in views[view]), None):
                log.info("Kept %s: the view %s needs it. Prune that too.", entry.path, view)
            else:
                views.pop(entry.path, None)
                users.subtract(entry.files.keys())
                unshared = [path for path in entry.files if not users[path]]
                left -= sum(entry.files[path] for path in unshared)
                removed.append(entry)
                if not dry_run:
                    for path in unshared:
                        delete(path)
        if not dry_run:
            for key_folder in key_folders_in(root):
                if key_folder.name not in busy:
                    _tidy(key_folder)
            for entry in removed:  # last, so that a stopped prune still knows each name
                for folder in entry.path.glob("*") if entry.kind == UNUSED else ():
                    remove_if_empty(folder)
                remove_if_empty(entry.path)
            remove_if_empty(counts_folder(root))
    return Freed(removed, before - left, left)


def _views_first(entries: list[InventoryEntry]) -> list[InventoryEntry]:
    """By their last use, but each cache after the views of it."""
    used = {entry.path: entry.last_used for entry in entries}
    for entry in entries:
        for base in entry.bases:
            used[base] = max(used.get(base, 0), entry.last_used)
    return sorted(entries, key=lambda entry: (used[entry.path], not entry.bases))


def _check_names(names: Collection[str], entries: list[InventoryEntry], root: Path) -> None:
    for name in set(names) - {entry.path.name for entry in entries if entry.kind != UNUSED}:
        raise Error(f"There is no cache {name} in {root}. See `mmbpe cache list`.")


def _tidy(key_folder: KeyFolder) -> None:
    forget_pruned(key_folder)
    if not any(CHECKSUM.fullmatch(path.stem) for path in key_folder.segments.glob("*")):
        delete(key_folder.tokenizer)
    for folder in (*key_folder.column_parts.glob("[0-9a-f]" * 32), key_folder.column_parts):
        remove_if_empty(folder)
    if not any(key_folder.segments.glob("*")):
        index = index_files(key_folder)
        for path in index:
            delete(path)
        for folder in {key_folder.segments, key_folder.memos, *(path.parent for path in index)}:
            remove_if_empty(folder)
        remove_if_empty(key_folder.folder)
