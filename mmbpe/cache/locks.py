"""Keeps builds apart from their duplicates and from `prune`.

A build holds a lock of its own for as long as it runs, and passes through the folder's one short
lock as it starts and as it ends. So whoever holds that one sees which builds may change anything.
"""

import re
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from pathlib import Path

from mmbpe.cache.layout import ENCODING_KEY, FORMAT, SHARED, KeyFolder
from mmbpe.errors import Error
from mmbpe.jobs.journal import Journal
from mmbpe.runtime.files import locked, locked_scratch, make_folder, remove_abandoned_scratch

_BUILD_LOCK = re.compile(rf"({ENCODING_KEY.pattern})-[0-9a-f]{{32}}\.lock")


def folder_locked(root: Path) -> AbstractContextManager[None]:
    """While this is held, no build starts or ends."""
    return locked(root / SHARED / "lock", f"another mmbpe to let go of {root}")


def shared_journal(key_folder: KeyFolder) -> Journal:
    """Builds of one key take turns at it. No cache depends on it."""
    index = key_folder.index
    make_folder(index)
    return Journal(
        index, FORMAT, lambda: locked(index / "lock", f"another build to let go of {index}")
    )


def index_files(key_folder: KeyFolder) -> list[Path]:
    """The journal's, and those of the earlier format versions, whose pieces are not reused."""
    folders = (key_folder.index, key_folder.folder / "index")
    names = [*(path.name for path in Journal(folders[0], FORMAT).files), "pieces.mdb", "lock"]
    return [folder / name for folder in folders for name in names]


def keys_being_built(root: Path) -> set[str]:
    """Hold the folder's lock. This also deletes what killed builds left."""
    return {
        name[1]
        for lock in (root / SHARED / "builds").glob("*.lock")
        if (name := _BUILD_LOCK.fullmatch(lock.name))
        and not remove_abandoned_scratch(lock.with_suffix(""), lock)
    }


def _lock_path(key_folder: KeyFolder, job: str) -> Path:
    return key_folder.root / SHARED / "builds" / f"{key_folder.name}-{job}.lock"


def clear_up_after(key_folder: KeyFolder, job: str) -> None:
    """A build can be killed after its cache is whole, and before its scratch folder is gone."""
    if _lock_path(key_folder, job).exists():
        with suppress(Error, OSError), folder_locked(key_folder.root):  # it may be read-only
            keys_being_built(key_folder.root)


@contextmanager
def building(key_folder: KeyFolder, job: str) -> Iterator[Path]:
    """Wait until nobody else builds `job`, and give an empty scratch folder."""
    lock = _lock_path(key_folder, job)
    rival = "another process that builds this cache"
    with locked_scratch(lock.with_suffix(""), lock, rival, keep_file=False) as scratch:
        with folder_locked(key_folder.root):
            keys_being_built(key_folder.root)
        try:
            yield scratch
        finally:
            with folder_locked(key_folder.root):
                pass  # a prune that listed the folder before this build was whole must see it run
