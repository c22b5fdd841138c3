"""Files that are whole or absent, whenever the process dies and whoever else writes them.

A lock dies with its process. Where a file system has no `flock`, filelock makes the file itself
the lock, and writes its owner there. It clears a dead owner's on the same machine, but cannot
tell whether one on another machine lives, so a long wait tells the user how to end it.
"""

import errno
import logging
import os
import re
import shutil
import sys
import time
import zlib
from collections.abc import Callable, Container, Iterator
from contextlib import contextmanager, nullcontext, suppress
from itertools import takewhile
from pathlib import Path
from typing import TYPE_CHECKING, Any, BinaryIO, Protocol, TypeAlias, TypeVar

from mmbpe.errors import Error, UsageError, printable

if TYPE_CHECKING:
    from filelock import BaseFileLock

StrPath: TypeAlias = str | os.PathLike[str]
_Result = TypeVar("_Result")

PARTIAL_SUFFIX = ".partial"
DISK_FULL = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
_SECONDS_BEFORE_RETRIES = (0.01, 0.03, 0.1, 0.3, 1, 2)
_CANNOT_SYNC_FULLY = (errno.EINVAL, errno.ENOTSUP, errno.EOPNOTSUPP, errno.ENOTTY)
_CANNOT_SYNC_A_FOLDER = (errno.EINVAL, errno.ENOTSUP, errno.EBADF, errno.EACCES)
# pathlib folds `s3://b` to `s3:/b`, and one letter is a drive. The groups leave out any secret.
_ADDRESS = re.compile(r"((?:\w+::)*[a-zA-Z][\w+.-]+:[/\\]+)(?:[^/\\]*@)?([^?#]*)")
_SECONDS_BEFORE_WARNING = 10.0
# filelock falls back on ENOSYS only.
_LOCKS_REFUSED = (errno.ENOLCK, errno.ENOTSUP, errno.EOPNOTSUPP)

log = logging.getLogger(__name__)


class Sink(Protocol):
    """A file that is only appended to."""

    def write(self, data: Any, /) -> object: ...


def user_path(path: StrPath) -> Path:
    """A local path that a user gave, with `~` expanded as in a shell. Refuses an address."""
    name = os.path.expanduser(path)
    if not name:  # as from an unset variable, which does not mean the current folder
        raise UsageError("A path is empty. Write . for the current folder.")
    if address := _ADDRESS.match(name):
        raise UsageError(
            f"{address[1]}{address[2]} is an address, where a local path is needed. Give one, and "
            "copy the files to or from there. In Python, an address must be a string."
        )
    local = Path(name)
    # pathlib drops the start of `./s3:/b`, which is how to name such a folder.
    return local.absolute() if _ADDRESS.match(str(local)) else local


def user_cache_folder() -> Path:
    """Where caches and scratch files go by default: `MMBPE_HOME`, else the system's place."""
    if home := os.environ.get("MMBPE_HOME"):
        return user_path(home)
    import platformdirs

    return user_path(platformdirs.user_cache_dir("mmbpe", appauthor=False))


class explained_os_errors:
    """Turns the system's errors into ours. `place` stands in where the error names no file.

    A class, since it is entered several times for each of many small files.
    """

    def __init__(self, place: StrPath) -> None:
        self._place = place

    def __enter__(self) -> None:
        pass

    def __exit__(self, _kind: object, error: BaseException | None, _trace: object) -> None:
        # That the reader of a pipe has left is no fault.
        if isinstance(error, OSError) and not isinstance(error, BrokenPipeError):
            where = error.filename or os.fspath(self._place)
            if error.errno in DISK_FULL:
                raise disk_full(where) from error
            raise Error(
                f"{where}: {error.strerror or error}. Check the path and its permissions."
            ) from error


def require_writable_folder(path: Path) -> None:
    """Refuse, before any long work, a folder that cannot be made or written to."""
    with explained_os_errors(path):
        nearest = next(folder for folder in (path, *path.absolute().parents) if folder.exists())
    if not nearest.is_dir():
        raise Error(f"{nearest} is a file, where a folder is needed. Choose another path.")
    if not os.access(nearest, os.W_OK | os.X_OK):
        raise Error(f"{nearest} is not writable. Choose another path, or check its permissions.")


def require_writable_file(path: Path) -> None:
    """Refuse, before any long work, a file that `atomic_write` could not write."""
    with explained_os_errors(path):
        target = _replaced_file(path)
        if target is not None and not target.parent.exists():
            raise Error(f"{path}: there is no folder {target.parent}. Make it first.")
    if target is not None:
        require_writable_folder(target.parent)


def require_replaceable(path: Path, option: str, beginning: bytes) -> None:
    """Refuse a file whose `beginning`, a regex, is not that of what `option` writes.

    Such an option is easily taken for a flag, and then gets the first input as its file.
    """
    with explained_os_errors(path):
        if not path.is_file() or _replaced_file(path) is None:
            return
        with path.open("rb") as file:
            start = file.read(1000)
    if start and not re.match(beginning, start):
        raise Error(
            f"{option} would replace {path}, which it did not write. Give it another file's name."
        )


def _replaced_file(path: Path) -> Path | None:
    """The file that writing to `path` makes or replaces. None for a pipe or a device."""
    if path.is_dir():
        raise Error(f"{path} is a folder, where a file is needed. Add the file's name.")
    if path.exists() and not path.is_file():
        return None
    if not path.is_symlink():
        return path
    # /dev/stdout may lead to a file that the shell holds open, which must not be replaced.
    is_descriptor = path.parent in (Path("/dev"), Path("/dev/fd"))
    return None if is_descriptor else Path(os.path.realpath(path))


def names_a_folder(path: StrPath) -> bool:
    """Whether a path as the user wrote it is a folder, or ends in a slash."""
    return os.fspath(path).endswith(("/", os.sep)) or os.path.isdir(user_path(path))


def disk_full(place: StrPath) -> Error:
    return Error(
        f"{os.fspath(place)}: no space left on the disk. Free some and run the same command "
        "again; the work done so far is kept."
    )


class Drafts:
    """Files that are written under hidden names, and then given their own. See `drafting`."""

    def __init__(self, main: Path, *, durable: bool, follow: bool) -> None:
        self._durable, self._follow = durable, follow
        self._unpublished: dict[Path, tuple[Path, Path]] = {}  # the draft, and what it replaces
        self.main = self._target(main)
        # Only the holder of one lock uses a draft's name, so it can be fixed, and cannot pile up.
        owner = zlib.crc32(os.fsencode((self.main or main).name)).to_bytes(4)
        self._suffix = f".{(owner if durable else os.urandom(8)).hex()}{PARTIAL_SUFFIX}"

    @contextmanager
    def open(self, path: Path) -> Iterator[BinaryIO]:
        with explained_os_errors(path):
            if (target := self._target(path)) is None:
                with path.open("ab") as file:
                    yield file
                return
            suffix = PARTIAL_SUFFIX if self._durable and target == self.main else self._suffix
            draft = target.with_name(f".{target.name}{suffix}")
            self._unpublished[path] = draft, target
            with _reported_as(path, draft), draft.open("wb") as file:
                yield file
                if self._durable:
                    file.flush()
                    _sync(file.fileno())

    def write(self, path: Path, data: bytes) -> None:
        with self.open(path) as file:
            file.write(data)

    def publish(self, *paths: Path) -> None:
        """Give drafts their names, in this order. All are on the disk before any later step."""
        targets = []
        for path in filter(self._unpublished.__contains__, paths):  # a pipe has no draft
            draft, target = self._unpublished[path]
            with _reported_as(path, draft):
                targets.append(move(draft, target))
            del self._unpublished[path]
        self._sync_folders_of(targets)

    def remove_old(self, *paths: Path) -> None:
        """Delete files that must never stand beside the new ones."""
        old = [target for target in map(self._target, paths) if target and os.path.lexists(target)]
        for target in old:
            delete(target)
        self._sync_folders_of(old)

    def discard(self, *, of_killed_writers: bool) -> None:
        drafts = [draft for draft, _ in self._unpublished.values()]
        if of_killed_writers and self.main:
            drafts += self.main.parent.glob(f".*{self._suffix}")
        for draft in drafts:
            with suppress(OSError):
                draft.unlink()

    def _target(self, path: Path) -> Path | None:
        return _replaced_file(path) if self._follow else path

    def _sync_folders_of(self, files: list[Path]) -> None:
        if self._durable:
            for folder in {file.parent for file in files}:
                sync_folder(folder)


@contextmanager
def drafting(
    main: Path,
    *,
    durable: bool = True,
    follow: bool = True,
    alone: bool = False,
    several: bool = True,
) -> Iterator[Drafts]:
    """Write the files of one output. Writers whose `main` file is the same take turns.

    A writer that is `alone`, under a lock of its own or with a name of its own, takes no lock.
    What is `durable` outlasts a power cut once it is published. What is not belongs in a scratch
    folder: it takes no lock, and a killed writer's draft stays until that folder goes. With
    `follow`, a link is followed and a pipe or a device is written through; else they are replaced.
    """
    with explained_os_errors(main):
        drafts = Drafts(main, durable=durable, follow=follow)
        lock = None
        if drafts.main and durable and not alone:
            lock = drafts.main.with_name(f".{drafts.main.name}.lock")
        with _reported_as(main, lock), _writing_alone(lock, main) if lock else nullcontext():
            try:
                yield drafts
            finally:
                drafts.discard(of_killed_writers=several)


@contextmanager
def atomic_write(path: Path, *, durable: bool = True, alone: bool = False) -> Iterator[BinaryIO]:
    """Write a file that appears under its name only when it is complete. See `drafting`."""
    with drafting(path, durable=durable, alone=alone, several=False) as drafts:
        with drafts.open(path) as file:
            yield file
        drafts.publish(path)


@contextmanager
def _reported_as(path: Path, hidden: Path | None) -> Iterator[None]:
    """An error names the user's `path`, unless it is the `hidden` file that is in the way."""
    try:
        yield
    except OSError as error:
        if hidden and Path(str(error.filename)).name == hidden.name and not os.path.lexists(hidden):
            error.filename = os.fspath(path)
        raise


def move(source: Path, target: Path) -> Path:
    """As `source.replace(target)`, with retries on Windows."""
    return _with_retries(lambda: source.replace(target))


def delete(path: Path) -> None:
    """As `path.unlink(missing_ok=True)`, with retries on Windows."""
    _with_retries(lambda: path.unlink(missing_ok=True))


def delete_named(folder: Path, names: re.Pattern[str], keep: Container[str] = ()) -> None:
    """Delete the files with such `names` as mmbpe gives, and `folder` if that empties it."""
    for path in sorted(folder.glob("*")):
        if names.fullmatch(path.name) and path.name not in keep:
            delete(path)
    remove_if_empty(folder)


def remove_if_empty(folder: Path) -> None:
    with suppress(OSError):
        folder.rmdir()


def _with_retries(change: Callable[[], _Result]) -> _Result:
    """Windows refuses to change a name while a reader or a virus scanner has the file open."""
    if sys.platform == "win32":
        for seconds in _SECONDS_BEFORE_RETRIES:
            with suppress(PermissionError):
                return change()
            time.sleep(seconds)
    return change()


def _sync(descriptor: int) -> None:
    if sys.platform == "darwin":  # whose fsync leaves the data in the drive's cache
        import fcntl

        try:
            fcntl.fcntl(descriptor, fcntl.F_FULLFSYNC)
            return
        except OSError as error:
            if error.errno not in _CANNOT_SYNC_FULLY:
                raise
    os.fsync(descriptor)


def sync_file(path: Path) -> None:
    """Force a closed file to the disk."""
    with path.open("rb+" if sys.platform == "win32" else "rb") as file:
        _sync(file.fileno())


def sync_folder(folder: Path) -> None:
    """Force a folder's entries to the disk, so that a new name outlasts a power cut."""
    if sys.platform != "win32":  # which cannot open a folder, and journals its renames
        try:
            descriptor = os.open(folder, os.O_RDONLY)
            try:
                _sync(descriptor)
            finally:
                os.close(descriptor)
        except OSError as error:
            if error.errno not in _CANNOT_SYNC_A_FOLDER:  # some mounts, or a write-only folder
                raise


def make_folder(folder: Path) -> None:
    """Make a folder and its parents, if need be, so that they outlast a power cut."""
    with explained_os_errors(folder):
        missing = list(takewhile(lambda path: not path.exists(), (folder, *folder.parents)))
        folder.mkdir(parents=True, exist_ok=True)
        for made in reversed(missing):
            sync_folder(made.parent)


def attempt_path(scratch: Path, suffix: str) -> Path:
    """A name for a task's output. On a cluster, an attempt given up for lost may still write."""
    return scratch / f"{os.urandom(16).hex()}{suffix}"


@contextmanager
def scratch_folder(path: Path) -> Iterator[Path]:
    """An empty folder that is gone afterwards. Hold a lock: what a killed run left is removed."""
    shutil.rmtree(path, ignore_errors=True)
    make_folder(path.parent)  # it may get files that stay, such as a checkpoint
    with explained_os_errors(path):
        path.mkdir(exist_ok=True)
    try:
        yield path
    finally:
        try:
            shutil.rmtree(path, ignore_errors=True)
        except KeyboardInterrupt:  # the lock is about to go, and with it the sign of what is left
            shutil.rmtree(path, ignore_errors=True)
            raise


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
def _writing_alone(path: Path, output: Path) -> Iterator[None]:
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
        return True
    except filelock.Timeout:
        waiting_for = printable(waiting_for)
    except OSError as error:
        if error.errno not in _LOCKS_REFUSED:
            raise
        return False
    log.info("Waiting for %s.", waiting_for)
    try:
        lock.acquire(timeout=_SECONDS_BEFORE_WARNING)
        return True
    except filelock.Timeout as timeout:  # it names the file, and an owner on another machine
        log.warning(
            "Still waiting for %s. %s On a file system without flock, a job killed on another "
            "machine leaves its lock behind: if no such job is running, delete that file.",
            waiting_for,
            printable(str(timeout)),
        )
    lock.acquire()
    return True


def _release(lock: "BaseFileLock", *, keep_file: bool) -> None:
    # Deleted while held, since filelock tries again when it wins a deleted file. Windows refuses.
    if lock.is_locked and not keep_file:
        with suppress(OSError):
            Path(lock.lock_file).unlink()
    lock.release()
