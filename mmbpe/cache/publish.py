"""Gives a cache its folder, which appears whole or not at all, even in a power cut."""

from pathlib import Path

from mmbpe.cache.layout import MANIFEST
from mmbpe.cache.locks import folder_locked
from mmbpe.cache.manifest import Manifest
from mmbpe.cache.read.token_cache import TokenCache
from mmbpe.errors import Error
from mmbpe.runtime.files import move, sync_file, sync_folder


def publish(manifest: Manifest, draft: Path, path: Path, segments: Path | None = None) -> None:
    """`draft` has its other files. A sound cache at `path` stays, and a damaged one is mended.

    `segments` is their folder, if some may not have reached the disk yet.
    """
    manifest.write(draft)
    if segments and manifest.segments:
        for segment in manifest.segments:
            sync_file(segment.path_in(segments))
        sync_folder(segments)
    for file in draft.iterdir():
        sync_file(file)
    sync_folder(draft)
    with folder_locked(path.parent):
        if not path.exists():
            move(draft, path)
        elif not _is_sound(path):
            for name in (*manifest.own_files, MANIFEST):
                move(draft / name, path / name)
            sync_folder(path)
    sync_folder(path.parent)


def _is_sound(cache: Path) -> bool:
    try:
        (manifest := Manifest.read(cache)).check_for_use(cache, thoroughly=True)
        TokenCache(cache, manifest)  # a view's bases may have moved
    except Error:
        return False
    return True
