"""`mmbpe info` and `mmbpe verify` for a store."""

from pathlib import Path

from mmbpe.errors import Error
from mmbpe.runtime.integrity import Json
from mmbpe.store.contents import Contents
from mmbpe.store.store_layout import CHUNKS, DATABASE, STORE


def describe_store(path: Path) -> Json:
    store = Contents.of(path)
    return {
        **store.totals,
        "replaced": store.read["replaced"],
        "longest_word": max((chunk.longest_word for chunk in store.chunks), default=0),
        "splitting": store.rules.describe(),
        **store.rules.token_lists(),
        "files": store.inputs["count"],
        "reading": store.settings["reading"],
        "inputs": store.inputs["files"],
        "disk_bytes": store.database["size"] + sum(chunk.size for chunk in store.chunks),
    }


def verify_store(path: Path) -> list[Error]:
    """An error for each damaged file."""
    store = Contents.of(path)
    files = [(path / DATABASE, store.database["size"], store.database["checksum"])]
    files += [(path / CHUNKS / chunk.name, chunk.size, chunk.checksum) for chunk in store.chunks]
    faults = []
    for file in files:
        try:
            STORE.check_file(*file)
        except Error as fault:
            faults.append(fault)
    return faults
