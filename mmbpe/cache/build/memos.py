"""Remembers which cache a set of unchanged files gave, so that a hit reads none of them.

A memo is a tiny file and not a row of the journal: reading one takes no lock and no write access.
"""

from contextlib import suppress
from pathlib import Path

from mmbpe.cache.cache_layout import CACHE_NAME, CHECKSUM, MANIFEST, KeyFolder


def recall(key_folder: KeyFolder, stamps: str) -> Path | None:
    try:
        name = (key_folder.memos / stamps).read_text(encoding="ascii")
    except (OSError, ValueError):
        return None
    return key_folder.root / name if CACHE_NAME.fullmatch(name) else None


def memorize(key_folder: KeyFolder, stamps: str, cache: Path) -> None:
    """A memo that is lost or half written costs one more pass over the inputs, and no more."""
    with suppress(OSError):
        key_folder.memos.mkdir(parents=True, exist_ok=True)
        (key_folder.memos / stamps).write_text(cache.name, encoding="ascii")


def forget_pruned(key_folder: KeyFolder) -> None:
    for memo in key_folder.memos.glob("*"):
        if CHECKSUM.fullmatch(memo.name):
            cache = recall(key_folder, memo.name)
            if cache is None or not (cache / MANIFEST).exists():
                memo.unlink()
