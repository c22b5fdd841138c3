"""Keeps builds apart from their twins and from `prune`.

A build holds a lock file for as long as it runs. Those files are made, tried and deleted only
under the folder's one short lock, so deleting one is safe and none is left behind.
"""

import logging
import re
import shutil
import time
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from pathlib import Path

from mmbpe.cache.cache_layout import ENCODING_KEY, SHARED, KeyFolder
from mmbpe.errors import Error
from mmbpe.runtime.files import locked, scratch_folder

_BUILD_LOCK = re.compile(rf"({ENCODING_KEY.pattern})-[0-9a-f]{{32}}\.lock")
_SECONDS_BETWEEN_TRIES = (0.02, 1.0)  # at first, and at most

log = logging.getLogger(__name__)


def folder_locked(root: Path) -> AbstractContextManager[None]:
    """While this is held, no build starts or ends."""
    return locked(root / SHARED / "lock", f"another mmbpe to let go of {root}")


def keys_being_built(root: Path) -> set[str]:
    """Hold the folder's lock. This also deletes what killed builds left."""
    families = set()
    for path in (root / SHARED / "builds").glob("*.lock"):
        if not (name := _BUILD_LOCK.fullmatch(path.name)):
            continue
        if _is_held(path):
            families.add(name[1])
        else:
            _delete_build(path)
    return families


def _delete_build(lock: Path) -> None:
    """The lock file goes last: it is how a scratch folder is found again."""
    shutil.rmtree(lock.with_suffix(""), ignore_errors=True)
    if not lock.with_suffix("").exists():
        with suppress(OSError):
            lock.unlink()


def _is_held(path: Path) -> bool:
    import filelock

    try:
        with filelock.FileLock(path, blocking=False):
            return False
    except OSError:  # a timeout, or another user's lock
        return True


def _lock_path(family: KeyFolder, job: str) -> Path:
    return family.root / SHARED / "builds" / f"{family.name}-{job}.lock"


def clear_up_after(family: KeyFolder, job: str) -> None:
    """A build can be killed after its cache is whole, and before its scratch folder is gone."""
    if _lock_path(family, job).exists():
        with suppress(Error, OSError), folder_locked(family.root):  # it may be read-only
            keys_being_built(family.root)


@contextmanager
def building(family: KeyFolder, job: str) -> Iterator[Path]:
    """Wait until nobody else builds `job`, and give an empty scratch folder."""
    import filelock

    path = _lock_path(family, job)
    path.parent.mkdir(parents=True, exist_ok=True)
    lock = filelock.FileLock(path, blocking=False)
    pause, longest_pause = _SECONDS_BETWEEN_TRIES
    waited = False
    while True:
        with folder_locked(family.root), suppress(filelock.Timeout):
            keys_being_built(family.root)
            lock.acquire()
            break
        if not waited:
            log.info("Waiting for another process that builds this cache.")
        time.sleep(pause)
        pause, waited = min(pause * 1.2, longest_pause), True
    try:
        with scratch_folder(path.with_suffix("")) as scratch:
            yield scratch
    finally:
        with folder_locked(family.root):
            lock.release()
            _delete_build(path)
