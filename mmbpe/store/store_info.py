"""`mmbpe info` and `mmbpe verify` for a store."""

from functools import partial
from pathlib import Path

from mmbpe.errors import Error
from mmbpe.jobs import JOURNAL
from mmbpe.jobs.checked_rows import verify_rows
from mmbpe.pretokenize.wording import in_words
from mmbpe.runtime.integrity import Json, faults_of
from mmbpe.store.contents import Contents
from mmbpe.store.store_layout import CHUNKS, DATABASE, STORE


def describe_store(path: Path) -> Json:
    store = Contents.of(path)
    files = [*path.glob("*.lmdb"), *(path / CHUNKS / chunk.name for chunk in store.chunks)]
    return {
        **({} if store.group is None else {"group": store.group}),
        **store.totals,
        **store.read.describe(),
        "replaced": store.read.replaced,
        "longest_word": max((chunk.longest_word for chunk in store.chunks), default=0),
        "splitting": in_words(store.rules),
        **store.rules.token_lists(),
        "files": store.inputs["count"],
        "reading": store.settings["reading"],
        "inputs": store.inputs["files"],
        "disk_bytes": sum(file.stat().st_size for file in files if file.is_file()),
    }


def verify_store(path: Path) -> list[Error]:
    """An error for each damaged file."""
    store = Contents.of(path)
    database = store.database or store.ledger or {}
    checks = [partial(STORE.check_file, path / DATABASE, database["size"], database["checksum"])]
    checks += [partial(chunk.check, path / CHUNKS) for chunk in store.chunks]
    if store.database and store.group is None:
        checks.append(partial(verify_rows, path / JOURNAL, STORE))
    return faults_of(checks)
