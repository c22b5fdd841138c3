"""Takes hold of the folder that an ingest writes to.

With `--overwrite`, the new store is built inside the old one, which stays until that is done.
"""

import re
import shutil
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from mmbpe.errors import Error
from mmbpe.jobs.database import copy_of
from mmbpe.jobs.journal import Journal
from mmbpe.runtime.files import (
    PARTIAL_SUFFIX,
    delete,
    delete_named,
    explained_os_errors,
    locked_scratch,
    make_folder,
    move,
    remove_if_empty,
    sync_folder,
)
from mmbpe.runtime.integrity import Json
from mmbpe.store.contents import is_store, read_manifest
from mmbpe.store.store_layout import (
    CHUNKS,
    DATABASE,
    GROUPS,
    LOCK,
    MANIFEST,
    NEW_GROUPS,
    OLD_SCRATCH,
    REPLACEMENT,
    SCRATCH,
    STORE,
    WHOLE_REPLACEMENT,
)
from mmbpe.store.writer import (
    GroupWriter,
    StoreWriter,
    groups_on_record,
    remove_chunks,
    remove_spills,
    remove_store,
    write_unfinished,
    writing,
)

_OLD_SCRATCH_FILE = re.compile(r"\.?[0-9a-f]{32}(\.[\w.]+)?|stream-\d+\.spool")
_INPUTS = "inputs"  # the journal's note of the inputs that a replacement is for
_DROPPED = "dropped.json"  # the stores of `--group-by` whose values the replacement lacks


@contextmanager
def opened_for_writing(
    output: Path, settings: Json, kind: type[StoreWriter], replacing_for: str | None
) -> Iterator[tuple[StoreWriter, Path]]:
    """Wait for any other writer, and give a scratch folder too.

    To overwrite, `replacing_for` identifies the inputs. A folder made for nothing is removed again.
    """
    is_grouped = kind is not StoreWriter
    folder = (output / GROUPS if is_grouped else output).absolute()
    made = [path for path in {folder: None, output.absolute(): None} if not path.exists()]
    try:
        with explained_os_errors(output):
            _refuse_foreign(output, is_grouped=is_grouped)
            rival = f"another ingest into {output}"
            with locked_scratch(folder / SCRATCH, folder / LOCK, rival) as scratch:
                delete_named(folder / OLD_SCRATCH, _OLD_SCRATCH_FILE)
                finish_overwriting(folder)
                with (
                    overwriting(folder, settings, scratch, kind, replacing_for)
                    if replacing_for
                    else writing(folder, settings, scratch, kind)
                ) as writer:
                    yield writer, scratch
    except BaseException:
        with suppress(OSError):
            if [path.name for path in folder.iterdir()] == [LOCK]:
                (folder / LOCK).unlink()
                for path in made:
                    path.rmdir()
        raise


def _refuse_foreign(folder: Path, *, is_grouped: bool) -> None:
    def is_own() -> bool:
        return (folder / GROUPS).is_dir() if is_grouped else is_store(folder)

    if not folder.exists() or is_own():
        return
    beginnings = {LOCK, SCRATCH, REPLACEMENT, WHOLE_REPLACEMENT, f".{MANIFEST}{PARTIAL_SUFFIX}"}
    if (folder / LOCK).exists():
        beginnings.add(OLD_SCRATCH)
    is_new = folder.is_dir() and all(path.name in beginnings for path in folder.iterdir())
    if is_new or is_own():  # again, since another ingest may be creating it
        return
    if is_store(folder) or (folder / GROUPS).is_dir():
        how = "without" if is_grouped else "with"
        raise Error(f"{folder} was made {how} --group-by. Do the same, or choose another --output.")
    raise Error(f"{folder} exists and is not an mmbpe store. Choose another --output.")


@contextmanager
def overwriting(
    folder: Path, settings: Json, scratch: Path, kind: type[StoreWriter], inputs: str
) -> Iterator[StoreWriter]:
    """A stopped replacement goes on if it has the same settings and `inputs`, and is sound."""
    draft = folder / REPLACEMENT
    old_groups = groups_on_record(folder) if kind is GroupWriter else {}
    with ExitStack() as stack:
        writer = None
        if draft.exists():
            with suppress(Error):
                stopped = stack.enter_context(writing(draft, settings, scratch, kind))
                writer = stopped if _can_go_on(stopped, inputs) else None
            if writer is None:
                stack.close()
                shutil.rmtree(draft)
        writer = writer or stack.enter_context(writing(draft, settings, scratch, kind))
        writer.journal.write_note(_INPUTS, inputs)
        yield writer
    if isinstance(writer, GroupWriter):
        STORE.write(draft / _DROPPED, {"folders": writer.dropped_from(folder.parent, old_groups)})
    move(draft, folder / WHOLE_REPLACEMENT)
    sync_folder(folder)
    finish_overwriting(folder)


def _can_go_on(writer: StoreWriter, inputs: str) -> bool:
    """Any stream passes for the same input, and what is sealed cannot be taken out if it is not."""
    has_sealed_a_stream = writer.generation and any(each.is_stream for each in writer.inputs())
    return writer.journal.note(_INPUTS) == inputs and not has_sealed_a_stream


def finish_overwriting(folder: Path) -> None:
    """Move a whole replacement into place, if there is one. It can be stopped and called again."""
    ready = folder / WHOLE_REPLACEMENT
    places = {path: folder.parent / path.name for path in (ready / NEW_GROUPS).glob("*")}
    places[ready] = folder
    places = {new: place for new, place in places.items() if (new / MANIFEST).exists()}
    # All at the start, so that old and new stores never pass for one set.
    for new, place in places.items():
        manifest = read_manifest(new)
        group = {"group": manifest["group"]} if "group" in manifest else {}
        make_folder(place)
        write_unfinished(place, manifest["settings"], **group)
    if (ready / _DROPPED).exists():
        for name in STORE.read(ready / _DROPPED)["folders"]:
            remove_store(folder.parent / name)
            remove_if_empty(folder.parent / name)
        sync_folder(folder.parent)
        # Before any new store comes, whose name may be the same to the file system.
        delete(ready / _DROPPED)
        sync_folder(ready)
    for new, place in places.items():
        _move_store(new, place)
    shutil.rmtree(ready, ignore_errors=True)


def _move_store(new: Path, place: Path) -> None:
    chunks = read_manifest(new).get("chunks", [])
    remove_spills(place)
    remove_chunks(place, keep=chunks)
    delete(copy_of(Journal(place, STORE).path))
    make_folder(place / CHUNKS if chunks else place)
    files = [new / CHUNKS / chunk["name"] for chunk in chunks]
    for path in (*files, new / DATABASE, *Journal(new, STORE).files):
        if path.exists():
            move(path, place / path.relative_to(new))
    if chunks:
        sync_folder(place / CHUNKS)
    sync_folder(place)
    move(new / MANIFEST, place / MANIFEST)
    sync_folder(place)
