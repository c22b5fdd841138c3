"""The place that `-o` names, and the one way to write some files there."""

import os
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from importlib import import_module
from pathlib import Path
from typing import Any, BinaryIO, TypeAlias

from mmbpe.corpus.outputs.bucket import PART_BYTES, Bucket, Writer, stream_to
from mmbpe.corpus.outputs.upload import Upload
from mmbpe.corpus.sources.remote.addresses import protocol_of, shown, user_of
from mmbpe.corpus.sources.remote.services import Service, Services
from mmbpe.errors import UsageError
from mmbpe.runtime import files
from mmbpe.runtime.budget import Needs, RunOptions, alone_in_budget
from mmbpe.runtime.progress import BYTES, advance, show_progress
from mmbpe.runtime.sizes import MIB

_BUCKETS = {"s3": "s3.S3Bucket", "gcs": "gcs.GcsBucket", "": "file_systems.FsspecBucket"}
_READ_ONLY = ("http", "https", "hf")
_WILDCARD = re.compile(r"\*|(?<!://)\[")  # the bracket of an IPv6 address is none
_SENDING_MEMORY = 8 * MIB


@dataclass(frozen=True)
class Destination:
    """A local path, or else an address. As a string, it shows no secret."""

    local: Path | None
    is_folder: bool  # it ends in a slash, or is known to be one
    overwrite: bool
    progress: bool
    _address: str = field(default="", repr=False)
    _service: Service | None = None

    @classmethod
    def of(
        cls,
        given: "AnyDestination",
        storage_options: Mapping[str, Any] | None = None,
        *,
        overwrite: bool = False,
        progress: bool = False,
    ) -> "Destination":
        """A `Destination` stays as it is, but for `overwrite`."""
        if isinstance(given, Destination):
            return replace(given, overwrite=given.overwrite or overwrite)
        if not isinstance(given, str) or not (protocol := protocol_of(given)):
            return cls(files.user_path(given), files.names_a_folder(given), overwrite, progress)
        if protocol in _READ_ONLY or re.match(r"\w+::|.*::\w+://", given):
            raise UsageError(
                f"{shown(given)} is an address that cannot be written. Give a local path, or one "
                "on s3://, gs:// or another file system of fsspec, with no `::` in it."
                + " `hf upload` sends a local one to the Hub."
                * (protocol == "hf")
            )
        rest = given.partition("://")[2]
        if re.search(r"[?#]", rest.rpartition("@")[2]) or not rest:
            raise UsageError(f"{shown(given)}: an output's address needs a name, without ? or #.")
        address = f"{protocol}://{rest.rstrip('/') or '/'}"
        service = Services(storage_options).of(address)
        if not service.kind.extra and _WILDCARD.search(shown(address)):
            raise UsageError(
                f"{shown(given)}: fsspec takes * and [ for wildcards, and would move or delete "
                "other files. Choose an address without them."
            )
        is_bucket = bool(service.kind.extra or user_of(address)) and "/" not in rest
        return cls(None, rest.endswith("/") or is_bucket, overwrite, progress, address, service)

    def __str__(self) -> str:
        return str(self.local or shown(self._address))

    @property
    def name(self) -> str:
        return self.local.name if self.local else shown(self._address).rpartition("/")[2]

    @property
    def memory(self) -> int:
        """That reaching it takes, besides the parts of an upload."""
        return self._service.kind.memory + _SENDING_MEMORY if self._service else 0

    def needs(self, writing: int) -> Needs:
        """Of an export whose writers take so much."""
        parts = 0 if self.local else 2 * PART_BYTES + MIB
        return Needs(driver=writing + self.memory, tables=0, reserve=parts)

    @property
    def parent(self) -> "Destination":
        if self.local:
            return replace(self, local=self.local.parent, is_folder=True)
        protocol, _, rest = self._address.partition("://")
        folder, slash, _ = rest.rpartition("/")
        return replace(self, _address=f"{protocol}://{folder or slash}", is_folder=True)

    def __truediv__(self, name: str) -> "Destination":
        if self.local:
            return replace(self, local=self.local / name, is_folder=False)
        slash = "/" * (not self._address.endswith("/"))
        return replace(self, _address=f"{self._address}{slash}{name}", is_folder=False)

    def absolute(self) -> "Destination":
        return replace(self, local=self.local and self.local.absolute())

    def names(self) -> Iterable[str]:
        """Of the files in this folder."""
        if self.local:
            return (path.name for path in self.local.glob("*") if os.path.isfile(path))
        return self.upload("").names()

    def upload(self, main: str) -> Upload:
        """Into this folder, which is on a service."""
        assert self._service
        client = self._service.client
        client.is_writing = True
        module, _, name = _BUCKETS[self._service.kind.extra].partition(".")
        bucket: Bucket = getattr(import_module(f"{__package__}.{module}"), name)(client)
        return Upload(bucket, self._address, main, overwrite=self.overwrite, progress=self.progress)

    def write_files(
        self, writers: Mapping[str, Writer], stale: Sequence[str] = (), sizes: Sequence[int] = (0,)
    ) -> None:
        """Write files into this folder. Readers go by the last, so it appears last and goes first.

        What is `stale` must never stand beside them. `sizes` are about theirs, if that is known.
        """
        *others, main = writers
        if (folder := self.local) is None:
            upload = self.upload(main)
            upload.expect(max(sizes), sum(sizes))
            for name, write in writers.items():
                upload.add(name, write)
            upload.finish(stale)
            return
        files.make_folder(folder)
        with files.drafting(folder / main) as drafts:
            for name, write in writers.items():
                with drafts.open(folder / name) as file:
                    write(with_progress(file))
            if others or stale:
                drafts.remove_old(*(folder / name for name in (main, *others, *stale)))
                drafts.publish(*(folder / name for name in others))
            drafts.publish(folder / main)

    def write_file(self, write: Writer, size: int = 0) -> None:
        if self.is_folder:
            raise UsageError(f"{self} is a folder, where a file is needed. Add the file's name.")
        self.parent.write_files({self.name: write}, sizes=[size])


AnyDestination: TypeAlias = files.StrPath | Destination


@contextmanager
def exporting(
    place: Destination, run: RunOptions, writing: int, size: int | None = None
) -> Iterator[None]:
    """The budget and the progress of an export of about `size`, whose writers take so much."""
    with (
        alone_in_budget(run, place.needs(writing)),
        show_progress(
            "Exporting" if place.local else "Checking", size, BYTES, enabled=place.progress
        ),
    ):
        yield


def with_progress(file: BinaryIO) -> BinaryIO:
    return stream_to(lambda data: advance(file.write(data)), file)


def writer_of(parts: Callable[[], Iterable[Any]]) -> Writer:
    """`parts` gives all the bytes of a file, anew on each call."""
    return lambda file: file.writelines(parts())
