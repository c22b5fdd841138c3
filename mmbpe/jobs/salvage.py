"""Copies a database that may be damaged, in a process that may crash for it.

One flipped bit can send LMDB outside its map. The copy is sound as a database, whatever its rows
say, so the driver can read it and check them.
"""

import os
import subprocess
import sys
from pathlib import Path

from mmbpe.errors import Error
from mmbpe.jobs.database import Database
from mmbpe.runtime.files import delete
from mmbpe.runtime.integrity import StoredFormat
from mmbpe.runtime.pool.processes import python_command

_CANNOT_WRITE = 3


def salvage(path: Path, copy: Path, kind: StoredFormat) -> None:
    path.open("rb").close()  # a file that may not be read is not damaged
    delete(copy)
    done = subprocess.run(
        python_command("from mmbpe.jobs.salvage import copy_rows; copy_rows()"),
        input=b"\0".join(map(bytes, (path, copy))),
        capture_output=True,
    )
    if done.returncode:
        delete(copy)
    if done.returncode == _CANNOT_WRITE:
        raise Error(done.stdout.decode(errors="replace"))
    if done.returncode:
        raise kind.damaged(path, "LMDB cannot read all its rows")


def copy_rows() -> None:
    """The process's main. Whatever reading does to it, other than succeed, means damage."""
    path, copy = (Path(os.fsdecode(name)) for name in sys.stdin.buffer.read().split(b"\0"))
    kind = StoredFormat("database", 0, "")
    try:
        with Database(copy, kind, writable=True) as new, Database(path, kind) as old:
            new.write([row] for row in old.items(b""))
            sys.exit(len(new) != len(old))
    except Error as error:
        if str(copy) not in str(error):
            raise
        sys.stdout.buffer.write(str(error).encode(errors="replace"))
        sys.exit(_CANNOT_WRITE)
