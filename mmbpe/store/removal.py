"""Deletes the files of a store. Whatever else a user keeps among them stays, with its folder."""

import re
from collections.abc import Iterable
from pathlib import Path

from mmbpe.jobs.journal import Journal
from mmbpe.runtime.files import PARTIAL_SUFFIX, delete, delete_named
from mmbpe.runtime.integrity import Json
from mmbpe.store.store_layout import CHUNKS, DATABASE, MANIFEST, OLD_SCRATCH, SPILLS, STORE

# A file is given its name before its record is written, so only the name can tell a stopped run's.
_CHUNK = re.compile(r"\d+-\d{3}\.npy\.zst")
_SPILL = re.compile(r"([0-9a-f]{16}|\d+)\.spill")
_OLD_SCRATCH_FILE = re.compile(r"\.?[0-9a-f]{32}(\.[\w.]+)?|stream-\d+\.spool")


def remove_chunks(folder: Path, keep: Iterable[Json] = ()) -> None:
    delete_named(folder / CHUNKS, _CHUNK, {chunk["name"] for chunk in keep})


def remove_spills(folder: Path) -> None:
    delete_named(folder / SPILLS, _SPILL)


def remove_old_scratch(folder: Path) -> None:
    delete_named(folder / OLD_SCRATCH, _OLD_SCRATCH_FILE)


def remove_store(folder: Path) -> None:
    """All but the lock and the scratch folder. The manifest goes last."""
    remove_chunks(folder)
    remove_spills(folder)
    for path in Journal(folder, STORE).files:
        delete(path)
    for name in (DATABASE, f".{MANIFEST}{PARTIAL_SUFFIX}", MANIFEST):
        delete(folder / name)
