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
from mmbpe.runtime import files
from mmbpe.runtime.integrity import Json
from mmbpe.store import layout
from mmbpe.store.contents import is_store, read_manifest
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
    folder = (output / layout.GROUPS if is_grouped else output).absolute()
    made = [path for path in {folder: None, output.absolute(): None} if not path.exists()]
    try:
        with files.explained_os_errors(output):
            _refuse_foreign(output, is_grouped=is_grouped)
            rival = f"another ingest into {output}"
            with files.locked_scratch(
                folder / layout.SCRATCH, folder / layout.LOCK, rival
            ) as scratch:
                files.delete_named(folder / layout.OLD_SCRATCH, _OLD_SCRATCH_FILE)
                finish_overwriting(folder)
                with (
                    overwriting(folder, settings, scratch, kind, replacing_for)
                    if replacing_for
                    else writing(folder, settings, scratch, kind)
                ) as writer:
                    yield writer, scratch
    except BaseException:
        with suppress(OSError):
            if [path.name for path in folder.iterdir()] == [layout.LOCK]:
                (folder / layout.LOCK).unlink()
                for path in made:
                    path.rmdir()
        raise


def _refuse_foreign(folder: Path, *, is_grouped: bool) -> None:
    def is_own() -> bool:
        return (folder / layout.GROUPS).is_dir() if is_grouped else is_store(folder)

    if not folder.exists() or is_own():
        return
    beginnings = {
        layout.LOCK,
        layout.SCRATCH,
        layout.REPLACEMENT,
        layout.WHOLE_REPLACEMENT,
        f".{layout.MANIFEST}{files.PARTIAL_SUFFIX}",
    }
    if (folder / layout.LOCK).exists():
        beginnings.add(layout.OLD_SCRATCH)
    is_new = folder.is_dir() and all(path.name in beginnings for path in folder.iterdir())
    if is_new or is_own():  # again, since another ingest may be creating it
        return
    if is_store(folder) or (folder / layout.GROUPS).is_dir():
        how = "without" if is_grouped else "with"
        raise Error(f"{folder} was made {how} --group-by. Do the same, or choose another --output.")
    raise Error(f"{folder} exists and is not an mmbpe store. Choose another --output.")


@contextmanager
def overwriting(
    folder: Path, settings: Json, scratch: Path, kind: type[StoreWriter], inputs: str
) -> Iterator[StoreWriter]:
    """A stopped replacement goes on if it has the same settings and `inputs`, and is sound."""
    draft = folder / layout.REPLACEMENT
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
        layout.STORE.write(
            draft / _DROPPED, {"folders": writer.dropped_from(folder.parent, old_groups)}
        )
    files.move(draft, folder / layout.WHOLE_REPLACEMENT)
    files.sync_folder(folder)
    finish_overwriting(folder)


def _can_go_on(writer: StoreWriter, inputs: str) -> bool:
    """Any stream passes for the same input, and what is sealed cannot be taken out if it is not."""
    has_sealed_a_stream = writer.generation and any(each.is_stream for each in writer.inputs())
    return writer.journal.note(_INPUTS) == inputs and not has_sealed_a_stream


def finish_overwriting(folder: Path) -> None:
    """Move a whole replacement into place, if there is one. It can be stopped and called again."""
    ready = folder / layout.WHOLE_REPLACEMENT
    places = {path: folder.parent / path.name for path in (ready / layout.NEW_GROUPS).glob("*")}
    places[ready] = folder
    places = {new: place for new, place in places.items() if (new / layout.MANIFEST).exists()}
    # All at the start, so that old and new stores never pass for one set.
    for new, place in places.items():
        manifest = read_manifest(new)
        group = {"group": manifest["group"]} if "group" in manifest else {}
        files.make_folder(place)
        write_unfinished(place, manifest["settings"], **group)
    if (ready / _DROPPED).exists():
        for name in layout.STORE.read(ready / _DROPPED)["folders"]:
            remove_store(folder.parent / name)
            files.remove_if_empty(folder.parent / name)
        files.sync_folder(folder.parent)
        # Before any new store comes, whose name may be the same to the file system.
        files.delete(ready / _DROPPED)
        files.sync_folder(ready)
    for new, place in places.items():
        _move_store(new, place)
    shutil.rmtree(ready, ignore_errors=True)


def _move_store(new: Path, place: Path) -> None:
    chunks = read_manifest(new).get("chunks", [])
    remove_spills(place)
    remove_chunks(place, keep=chunks)
    files.delete(copy_of(Journal(place, layout.STORE).path))
    files.make_folder(place / layout.CHUNKS if chunks else place)
    chunk_files = [new / layout.CHUNKS / chunk["name"] for chunk in chunks]
    for path in (*chunk_files, new / layout.DATABASE, *Journal(new, layout.STORE).files):
        if path.exists():
            files.move(path, place / path.relative_to(new))
    if chunks:
        files.sync_folder(place / layout.CHUNKS)
    files.sync_folder(place)
    files.move(new / layout.MANIFEST, place / layout.MANIFEST)
    files.sync_folder(place)
