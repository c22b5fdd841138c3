"""Takes hold of the folder that an ingest writes to."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from mmbpe.errors import Error
from mmbpe.runtime.files import PARTIAL_SUFFIX, explained_os_errors
from mmbpe.runtime.integrity import Json
from mmbpe.runtime.locks import locked_scratch
from mmbpe.store.contents import is_store
from mmbpe.store.overwriting import finish_overwriting, overwriting
from mmbpe.store.removal import remove_old_scratch
from mmbpe.store.store_layout import (
    GROUPS,
    LOCK,
    MANIFEST,
    OLD_SCRATCH,
    REPLACEMENT,
    SCRATCH,
    WHOLE_REPLACEMENT,
)
from mmbpe.store.writer import StoreWriter, writing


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
                remove_old_scratch(folder)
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
