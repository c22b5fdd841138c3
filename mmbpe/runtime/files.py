"""Files that are whole or absent, whenever the process dies."""

import errno
import os
import shutil
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO, TypeAlias

from mmbpe.errors import Error

StrPath: TypeAlias = str | os.PathLike[str]

PARTIAL_SUFFIX = ".partial"
DISK_FULL = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


def user_path(path: StrPath) -> Path:
    """A path that a user gave, with `~` expanded. An unknown `~name` stays, as in a shell."""
    return Path(os.path.expanduser(path))


def user_cache_folder() -> Path:
    """Where caches and scratch files go by default: `MMBPE_HOME`, else the system's place."""
    if home := os.environ.get("MMBPE_HOME"):
        return user_path(home)
    import platformdirs

    return platformdirs.user_cache_path("mmbpe", appauthor=False)


@contextmanager
def explained_os_errors(place: StrPath) -> Iterator[None]:
    """Turn the system's errors into ours. `place` stands in where the error names no file."""
    try:
        yield
    except BrokenPipeError:
        raise  # the reader of a pipe has left, which is no fault
    except OSError as error:
        where = error.filename or os.fspath(place)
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


@contextmanager
def atomic_write(path: Path, *, durable: bool = True, follow: bool = True) -> Iterator[BinaryIO]:
    """Write a file that appears under its name only when it is complete.

    The unfinished file has a fixed name, so that a rerun replaces what a killed run left. A
    `durable` file is whole or absent after a power cut too. With `follow`, a link is followed and
    a pipe or a device is written through; without, they are replaced.
    """
    with explained_os_errors(path):
        target = _replaced_file(path) if follow else path
        if target is None:
            with path.open("ab") as file:
                yield file
            return
        partial = target.with_name(f".{target.name}{PARTIAL_SUFFIX}")
        try:
            with partial.open("wb") as file:
                yield file
                if durable:
                    file.flush()
                    os.fsync(file.fileno())
            partial.replace(target)
        except BaseException as error:
            with suppress(OSError):
                partial.unlink()
            if isinstance(error, OSError) and error.filename == os.fspath(partial):
                error.filename = os.fspath(path)
            raise


def sync_folder(folder: Path) -> None:
    """Force a folder's entries to the disk, so that a new name outlasts a power cut."""
    if sys.platform != "win32":  # which cannot open a folder, and journals its renames
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def release_pages(file: BinaryIO) -> None:
    """Start writing a file to the disk, and let the system reuse the pages that are there already.

    Output larger than memory then pushes nothing else out, and used pages are quicker to fill.
    """
    if sys.platform == "linux":
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def attempt_path(scratch: Path, suffix: str) -> Path:
    """A name for a task's output. On a cluster, an attempt given up for lost may still write."""
    return scratch / f"{os.urandom(16).hex()}{suffix}"


@contextmanager
def scratch_folder(path: Path) -> Iterator[Path]:
    """An empty folder that is gone afterwards. Hold a lock: what a killed run left is removed."""
    shutil.rmtree(path, ignore_errors=True)
    with explained_os_errors(path):
        path.mkdir(parents=True, exist_ok=True)
    try:
        yield path
    finally:
        shutil.rmtree(path, ignore_errors=True)
