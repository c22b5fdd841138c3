"""Opens a store for its one writer, and keeps the manifest true whenever the writer stops."""

import heapq
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict
from pathlib import Path

from mmbpe.errors import Error
from mmbpe.runtime.files import PARTIAL_SUFFIX, explained_os_errors
from mmbpe.runtime.integrity import Json, file_checksum
from mmbpe.runtime.locks import locked
from mmbpe.store.contents import is_store, read_manifest
from mmbpe.store.ledger import DIGEST_MODULUS, Ledger
from mmbpe.store.store_layout import CHUNKS, DATABASE, LOCK, MANIFEST, MOST_FILES_LISTED, STORE
from mmbpe.store.store_settings import first_difference


class StoreWriter:
    def __init__(self, folder: Path, settings: Json) -> None:
        self._folder = folder
        self._settings = settings
        self._is_complete = False
        if is_store(folder):
            self._check_existing(read_manifest(folder))
        else:
            STORE.write(folder / MANIFEST, {"complete": False, "settings": settings})
        self.ledger = Ledger(folder.absolute(), before_change=self._mark_unfinished)

    def finish(self, shard_of: str | None) -> None:
        """Describe the sealed store in its manifest. `shard_of` identifies a sharded corpus."""
        if self._is_complete:
            return
        chunks = self.ledger.chunks
        names = {chunk.name for chunk in chunks}
        for path in (self._folder / CHUNKS).iterdir():
            if path.name not in names:
                path.unlink()
        database = self._folder / DATABASE
        manifest = {
            "complete": True,
            "settings": self._settings,
            "shard_of": shard_of,
            "read": self.ledger.statistics().to_json(),
            "inputs": self._inputs(),
            "database": {"size": database.stat().st_size, "checksum": file_checksum(database)},
            "chunks": [*map(asdict, chunks)],
        }
        STORE.write(self._folder / MANIFEST, manifest)
        self._is_complete = True

    def _inputs(self) -> Json:
        listed = heapq.nsmallest(MOST_FILES_LISTED, self.ledger.files(), lambda file: file.path)
        count = digest = 0
        for file in self.ledger.files():
            count, digest = count + 1, (digest + file.digest) % DIGEST_MODULUS
        files = [
            {
                "path": file.name if file.is_stream else file.path,
                "size": file.size,
                "digest": f"{file.digest:032x}",
            }
            for file in listed
        ]
        return {"count": count, "digest": f"{digest:032x}", "files": files}

    def _mark_unfinished(self) -> None:
        if self._is_complete:
            STORE.write(self._folder / MANIFEST, {"complete": False, "settings": self._settings})
            self._is_complete = False

    def _check_existing(self, manifest: Json) -> None:
        if difference := first_difference(manifest["settings"], self._settings):
            raise Error(
                f"{self._folder} was made with other settings: {difference}. "
                "Use the same ones, or ingest into a new store."
            )
        self._is_complete = manifest["complete"]
        if self._is_complete:
            expected = manifest["database"]
            STORE.check_file(self._folder / DATABASE, expected["size"], expected["checksum"])
        elif (self._folder / CHUNKS).exists() and not (self._folder / DATABASE).exists():
            raise STORE.damaged(self._folder / DATABASE, "the file is missing")


@contextmanager
def writing(folder: Path, settings: Json) -> Iterator[StoreWriter]:
    """Wait for any other writer. A new store in which nothing got counted is removed again."""
    with explained_os_errors(folder):
        _refuse_foreign(folder)
        existed = folder.exists()
        folder.mkdir(parents=True, exist_ok=True)
        with locked(folder / LOCK, f"another ingest into {folder}"):
            writer = StoreWriter(folder, settings)
            holds_nothing = False
            try:
                for chunk in writer.ledger.chunks:
                    chunk.check(folder / CHUNKS)
                yield writer
            except BaseException:
                with suppress(Error):
                    holds_nothing = not writer.ledger.generation and not writer.ledger.text_bytes
                raise
            finally:
                writer.ledger.close()
                if holds_nothing:
                    _remove(folder, with_folder=not existed)


def _refuse_foreign(folder: Path) -> None:
    if not folder.exists() or is_store(folder):
        return
    beginnings = {LOCK, f".{MANIFEST}{PARTIAL_SUFFIX}"}
    is_new = folder.is_dir() and all(path.name in beginnings for path in folder.iterdir())
    if not is_new and not is_store(folder):  # again, since another ingest may be creating it
        raise Error(f"{folder} exists and is not an mmbpe store. Choose another --output.")


def _remove(folder: Path, *, with_folder: bool) -> None:
    shutil.rmtree(folder / CHUNKS, ignore_errors=True)
    with suppress(OSError):
        for name in (DATABASE, MANIFEST, LOCK):
            (folder / name).unlink(missing_ok=True)
        if with_folder:
            folder.rmdir()
