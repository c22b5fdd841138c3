"""Locks between processes, and the scratch folders that they guard.

A lock dies with its process. Where a file system has no `flock`, filelock makes the file itself
the lock, and writes its owner there. It clears a dead owner's on the same machine, but cannot
tell whether one on another machine lives, so a long wait tells the user how to end it.
"""

import errno
import logging
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING

from mmbpe.errors import Error, printable
from mmbpe.runtime.files import explained_os_errors, make_folder, scratch_folder

if TYPE_CHECKING:
    from filelock import BaseFileLock

_SECONDS_BEFORE_WARNING = 10.0
_LOCKS_REFUSED = (
    errno.ENOLCK,
    errno.ENOTSUP,
    errno.EOPNOTSUPP,
)  # filelock falls back on ENOSYS only

log = logging.getLogger(__name__)


@contextmanager
def locked(path: Path, waiting_for: str, *, keep_file: bool = True) -> Iterator[None]:
    """Hold the lock file `path`, waiting for whoever has it, as in "another ingest into x"."""
    import filelock

    make_folder(path.parent)
    lock = filelock.FileLock(path)
    try:
        with explained_os_errors(path):
            if not _acquire(lock, waiting_for):
                raise Error(
                    f"{path}: this file system refuses locks. Choose a folder on another one, or "
                    "mount it with locking on."
                )
        yield
    finally:
        _release(lock, keep_file=keep_file)


@contextmanager
def writing_alone(path: Path, output: Path) -> Iterator[None]:
    """Hold the lock file `path` of an output, which is written even where locks are refused."""
    import filelock

    if not path.parent.exists():  # filelock would make it
        raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), os.fspath(output))
    lock = filelock.FileLock(path)
    try:
        if not _acquire(lock, f"another process that writes {output}"):
            path.unlink(missing_ok=True)
        yield
    finally:
        _release(lock, keep_file=False)


@contextmanager
def locked_scratch(
    scratch: Path, lock: Path, waiting_for: str, *, keep_file: bool = True
) -> Iterator[Path]:
    """Hold `lock`, and give `scratch`: emptied of what a killed run left, and gone afterwards."""
    with locked(lock, waiting_for, keep_file=keep_file), scratch_folder(scratch):
        yield scratch


def remove_abandoned_scratch(scratch: Path, lock: Path) -> bool:
    """Delete what a killed `locked_scratch` left. False, with nothing deleted, if it still runs."""
    import filelock

    attempt = filelock.FileLock(lock)
    try:
        attempt.acquire(blocking=False)
    except OSError:  # a timeout, or another user's lock
        return False
    try:
        shutil.rmtree(scratch, ignore_errors=True)
    finally:
        _release(attempt, keep_file=scratch.exists())  # the file is how the folder is found again
    return True


def _acquire(lock: "BaseFileLock", waiting_for: str) -> bool:
    """False if the file system refuses locks."""
    import filelock

    try:
        lock.acquire(blocking=False)
    except filelock.Timeout:
        pass
    except OSError as error:
        if error.errno not in _LOCKS_REFUSED:
            raise
        return False
    if not lock.is_locked:
        _wait_for(lock, printable(waiting_for))
    return True


def _wait_for(lock: "BaseFileLock", waiting_for: str) -> None:
    import filelock

    log.info("Waiting for %s.", waiting_for)
    try:
        lock.acquire(timeout=_SECONDS_BEFORE_WARNING)
        return
    except filelock.Timeout as timeout:  # it names the file, and an owner on another machine
        log.warning(
            "Still waiting for %s. %s On a file system without flock, a job killed on another "
            "machine leaves its lock behind: if no such job is running, delete that file.",
            waiting_for,
            printable(str(timeout)),
        )
    lock.acquire()


def _release(lock: "BaseFileLock", *, keep_file: bool) -> None:
    # Deleted while held, since filelock tries again when it wins a deleted file. Windows refuses.
    if lock.is_locked and not keep_file:
        with suppress(OSError):
            Path(lock.lock_file).unlink()
    lock.release()
