"""Remembers which cache a set of unchanged files gave, so that a hit reads none of them.

A memo is a tiny file and not a row of the journal: reading one takes no lock and no write access.
"""

import json
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from mmbpe.cache.layout import CACHE_NAME, CHECKSUM, MANIFEST, KeyFolder
from mmbpe.runtime.integrity import Json


class Memo(NamedTuple):
    cache: Path
    read: Json  # fields of the manifest as reading again found them, where its own are too old


def recall(key_folder: KeyFolder, stamps: str) -> Memo | None:
    try:
        name, _, read = (key_folder.memos / stamps).read_text(encoding="ascii").partition("\n")
        memo = Memo(key_folder.root / name, json.loads(read or "{}"))
    except (OSError, ValueError):
        return None
    return memo if CACHE_NAME.fullmatch(name) else None


def memorize(key_folder: KeyFolder, stamps: str, memo: Memo) -> None:
    """A memo that is lost or half written costs one more pass over the inputs, and no more."""
    text = memo.cache.name + (f"\n{json.dumps(memo.read)}" if memo.read else "")
    with suppress(OSError):
        key_folder.memos.mkdir(parents=True, exist_ok=True)
        (key_folder.memos / stamps).write_text(text, encoding="ascii")


def forget_pruned(key_folder: KeyFolder) -> None:
    for memo in key_folder.memos.glob("*"):
        if CHECKSUM.fullmatch(memo.name):
            found = recall(key_folder, memo.name)
            if found is None or not (found.cache / MANIFEST).exists():
                memo.unlink()
