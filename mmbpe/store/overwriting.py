"""`--overwrite`: the new store is built inside the old one, which stays until that is done."""

import shutil
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from mmbpe.errors import Error
from mmbpe.jobs.journal import Journal
from mmbpe.runtime.files import move, sync_folder
from mmbpe.runtime.integrity import Json
from mmbpe.store.contents import read_manifest
from mmbpe.store.store_layout import (
    CHUNKS,
    DATABASE,
    MANIFEST,
    REPLACEMENT,
    SPILLS,
    STORE,
    WHOLE_REPLACEMENT,
)
from mmbpe.store.writer import StoreWriter, write_unfinished, writing

_INPUTS = "inputs"  # the journal's note of the inputs that a replacement is for


@contextmanager
def overwriting(
    folder: Path, settings: Json, scratch: Path, kind: type[StoreWriter], inputs: str
) -> Iterator[StoreWriter]:
    """A stopped replacement goes on if it has the same settings and `inputs`, and is sound."""
    draft = folder / REPLACEMENT
    with ExitStack() as stack:
        writer = None
        with suppress(Error):
            writer = stack.enter_context(writing(draft, settings, scratch, kind))
        if writer is None or writer.journal.note(_INPUTS) not in (None, inputs):
            stack.close()
            shutil.rmtree(draft)
            writer = stack.enter_context(writing(draft, settings, scratch, kind))
        writer.journal.write_note(_INPUTS, inputs)
        yield writer
    move(draft, folder / WHOLE_REPLACEMENT)
    finish_overwriting(folder)


def finish_overwriting(folder: Path) -> None:
    """Move a whole replacement into place, if there is one. It can be stopped and called again."""
    ready = folder / WHOLE_REPLACEMENT
    if (ready / MANIFEST).exists():
        write_unfinished(folder, read_manifest(ready)["settings"])
        shutil.rmtree(folder / SPILLS, ignore_errors=True)
        if (ready / CHUNKS).exists():
            shutil.rmtree(folder / CHUNKS, ignore_errors=True)
        for path in (ready / CHUNKS, ready / DATABASE, *Journal(ready, STORE).files):
            if path.exists():
                move(path, folder / path.name)
        sync_folder(folder)
        move(ready / MANIFEST, folder / MANIFEST)
        sync_folder(folder)
    shutil.rmtree(ready, ignore_errors=True)
