"""What LMDB's files and errors have in common, and how they differ on Windows."""

import errno
import os
import sys
from pathlib import Path

import lmdb

from mmbpe.runtime.files import DISK_FULL

_WINDOWS_DISK_FULL = (39, 112)  # ERROR_HANDLE_DISK_FULL and ERROR_DISK_FULL


def used_bytes(environment: lmdb.Environment) -> int:
    """How long the two header pages say that the file is."""
    return int((environment.info()["last_pgno"] + 1) * environment.stat()["psize"])


def close_written(environment: lmdb.Environment, path: Path) -> None:
    """Windows makes a file as long as its map, which would change its checksum at every opening."""
    if sys.platform == "win32":
        used = used_bytes(environment)
        environment.close()
        os.truncate(path, used)
    else:
        environment.close()


def is_disk_full(error: lmdb.Error) -> bool:
    # LMDB reports a short write, which is how a disk fills, as an input/output error. On Windows it
    # passes on the system's own codes, where that number means that access is denied.
    codes = _WINDOWS_DISK_FULL if sys.platform == "win32" else (errno.EIO, *DISK_FULL)
    return isinstance(error, lmdb.DiskError) or error.code in codes
