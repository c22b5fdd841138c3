"""Writes to fsspec's other file systems: under a hidden name, which is read back and renamed."""

import os
import re
from collections.abc import Iterable
from contextlib import suppress
from functools import partial

from mmbpe.corpus.outputs.bucket import PART_BYTES, Bucket, Conflict, Digest, Transfer, at_best
from mmbpe.corpus.sources.remote.client import Fault
from mmbpe.corpus.sources.remote.file_systems import FsspecClient
from mmbpe.errors import Error
from mmbpe.runtime.files import PARTIAL_SUFFIX
from mmbpe.runtime.integrity import Hasher

_DRAFT = re.compile(rf"\.(.+)\.[0-9a-f]{{16}}{re.escape(PARTIAL_SUFFIX)}")


class FsspecBucket(Bucket):
    client: FsspecClient

    def about(self, name: str, path: str) -> Digest | None:
        if (stat := self.ask(name, partial(self.client.stat, path), (404,))) is None:
            return None
        if stat.is_folder:
            raise Error(f"{name} is a folder, where a file is needed. Add the file's name.")
        return Digest(stat.size or 0, "")

    def delete(self, name: str, path: str) -> None:
        self.ask(name, partial(self.client._files.rm, path), (404,))

    def send(self, file: Transfer) -> str:
        files, (folder, slash, entry) = self.client._files, file.path.rpartition("/")
        draft = f"{folder}{slash}.{entry}.{os.urandom(8).hex()}{PARTIAL_SUFFIX}"

        def write() -> bool:
            """A stream cannot be taken up again, so each attempt begins at the first byte."""
            if folder:
                files.makedirs(folder, exist_ok=True)
            with files.open(draft, "wb", block_size=PART_BYTES) as out:
                file.pour(lambda data: out.write(bytes(data)))
            arrived = Hasher()
            with files.open(draft, "rb", block_size=PART_BYTES) as back:
                while data := back.read(PART_BYTES):
                    arrived.update(data)
            if arrived.hexdigest() != file.content.checksum:
                raise Fault(None, "other bytes arrived than were sent")
            return True

        def rename() -> bool:
            files.mv(draft, file.path)
            return True

        try:
            if not self.ask(file.name, write, (404,)):
                raise Conflict
            file.before_commit()
            is_taken = not file.replace and self.about(file.name, file.path)
            if is_taken or not self.ask(file.name, rename, (404,)):
                raise Conflict
        except BaseException:
            at_best(partial(files.rm, draft))
            raise
        return ""

    def clear(self, name: str, folder: str, paths: Iterable[str], noted: dict[str, str]) -> None:
        ours = set(paths)
        for parent in {path.rpartition("/")[0] for path in ours}:
            with suppress(Error):  # the folder may never have been made
                for entry, _ in [*self.client.entries(parent, name)]:
                    draft = _DRAFT.fullmatch(entry)
                    if draft and self.client.below(parent, draft[1]) in ours:
                        self.delete(name, self.client.below(parent, entry))
