"""Sends the files of one output to a folder on a service, so that a reader finds all or none.

Nothing is kept on the local disk, so each file is made twice: once to learn its size and checksum,
and once to be sent, unless it is there already. While the upload lasts, a record beside the main
file shows whose it is, and lists what a later run may have to remove.
"""

import base64
import hashlib
import logging
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import BinaryIO, NamedTuple

from mmbpe.corpus.outputs.bucket import (
    Bucket,
    Conflict,
    Digest,
    Result,
    Transfer,
    Writer,
    stream_to,
)
from mmbpe.corpus.sources.remote.client import NotFound
from mmbpe.errors import Error, warn
from mmbpe.runtime.budget import claim, claimable
from mmbpe.runtime.integrity import Hasher, Json, StoredFormat, checksum, json_checksum
from mmbpe.runtime.progress import BYTES, advance, show_progress
from mmbpe.runtime.sizes import GIB, MIB, counted, format_size

RECORD = StoredFormat("mmbpe upload", 1, "Delete it, and run the command again.")
_FRESH_STARTS = 3  # of a file whose unfinished upload is lost
_MOST_OVERTAKINGS = 20
_BYTES_A_FILE = 2048  # of memory
_WORTH_A_PROBE = GIB // 4
_LARGEST_RECORD = 256 * MIB

log = logging.getLogger(__name__)


class _File(NamedTuple):
    content: Digest
    write: Writer
    stands_alone: bool = False  # its name says what it holds, so no reader can mistake it
    is_optional: bool = False


class Upload:
    """`main` is the file that readers go by. It comes last, and is the first to go."""

    def __init__(
        self, bucket: Bucket, address: str, main: str, *, overwrite: bool, progress: bool
    ) -> None:
        self._bucket, self._main = bucket, main
        self._overwrite, self._progress = overwrite, progress
        self._name, self._folder = bucket.client.locate(address)
        self._record_name = f".{main}.upload"
        self._record: Json = {}
        self._files: dict[str, _File] = {}
        self._to_retire: list[str] = []
        self._placeholder: _File | None = None
        self._has_placeholder = False

    def has(self, name: str) -> bool:
        return self._about(name) is not None

    def read(self, name: str) -> bytes | None:
        """A small file."""
        if (about := self._about(name)) is None:
            return None
        if about.size > _LARGEST_RECORD:
            raise self.in_the_way(name)
        try:
            return b"".join(self._chunks(name))
        except Error:
            if self._about(name) == about:
                raise
        return self.read(name)  # another writer of the same output has replaced it

    def names(self, folder: str = "") -> Iterator[str]:
        """Of the files directly in a folder."""
        path = self._path(folder) if folder else self._folder
        with suppress(NotFound):
            for entry, stat in self._bucket.client.entries(path, self._name):
                if not stat.is_folder:
                    yield entry

    @property
    def is_unfinished(self) -> bool:
        return self.has(self._record_name)

    def in_the_way(self, name: str) -> Error:
        return Error(
            f"{self._shown(name)} is there already, and is no part of this output. Choose another "
            "address, or pass --overwrite to replace it."
        )

    def require_writable(self) -> None:
        probe = f".{self._main}.probe"
        self._send(probe, self._small(b""), replace=True)
        self._delete(probe)

    def expect(self, largest: int, total: int) -> None:
        """Refuse now what would otherwise fail only after all the files have been measured."""
        self._lanes(largest)
        if not self.has(self._main) and total >= _WORTH_A_PROBE:
            self.require_writable()

    def add(self, name: str, write: Writer, *, is_optional: bool = False) -> Digest:
        """With or without an optional file, it is the same output."""
        self._files[name] = _File(self._measured(write)[0], write, is_optional, is_optional)
        return self._files[name].content

    def add_by_content(self, write: Callable[[BinaryIO], Result], name: str) -> Result:
        """A file whose `name` has its checksum in place of `{}`, and so disturbs no reader."""
        content, result = self._measured(write)
        self._files[name.format(content.checksum)] = _File(content, write, True)
        return result

    def finish(
        self,
        stale: Sequence[str] = (),
        old: Mapping[str, Digest | None] | None = None,
        placeholder: bytes | None = None,
    ) -> None:
        """Send the files in the order that they were added, and the main one last.

        What is `stale` must never stand beside them. What is `old` belongs to the output that they
        replace, and goes at the end, unless it differs from a digest that is given. Until then, a
        `placeholder` stands for the main file.
        """
        files, main = self._files, self._main
        files[main] = files.pop(main)
        self._lanes(max(file.content.size for file in files.values()))
        self._placeholder = None if placeholder is None else self._small(placeholder)
        for _ in range(_MOST_OVERTAKINGS):
            with suppress(_Overtaken):
                return self._send_all(stale, old or {})
        raise self._rival()

    def _send_all(self, stale: Sequence[str], old: Mapping[str, Digest | None]) -> None:
        files, main = self._files, self._main
        self._to_retire, self._has_placeholder = [], False
        missing, different = self._compare()
        stale = [name for name in stale if name not in files and self.has(name)]
        if (different or stale) and not self._overwrite:
            raise self.in_the_way([*different, *stale][0])
        # Only a lone file can be replaced in one step.
        mixed = [name for name in different if not files[name].stands_alone]
        if stale or (mixed and len(files) > 1):
            self._to_retire = list(dict.fromkeys([main, *mixed, *stale]))
        unsent = {*missing, *different, *self._to_retire}
        unsent |= {main} if unsent and self._placeholder else set()
        if not self._begin(unsent, old):
            log.info("All of it is in %s already.", self._name)
            return
        if there := len(files.keys() - unsent):
            log.info("Found %s of %s there already.", f"{there:,}", counted(len(files), "file"))
        total = sum(file.content.size for name, file in files.items() if name in unsent)
        with show_progress("Uploading", total, BYTES, enabled=self._progress):
            for name in sorted(files, key=lambda name: not files[name].stands_alone):
                if name in unsent:
                    replace = self._overwrite or (name == main and bool(self._placeholder))
                    self._send(name, files[name], replace=replace)
        self._tidy()

    def _compare(self) -> tuple[list[str], list[str]]:
        """The files that are missing, and those whose names hold something else."""
        missing, different = [], []
        for name, file in self._files.items():
            about = self._about(name)
            if about and self._holds(name, file.content, about):
                continue
            if about and name == self._main and self._placeholder:
                self._has_placeholder = self._holds(name, self._placeholder.content, about)
            if not about or (name == self._main and self._has_placeholder):
                missing.append(name)
            elif not self._holds(name, file.content):  # a rival may have put it there by now
                different.append(name)
        return missing, different

    def _begin(self, unsent: set[str], old: Mapping[str, Digest | None]) -> bool:
        """Write the record. False if nothing is left to do."""
        needed = ((name, file) for name, file in self._files.items() if not file.is_optional)
        identity = json_checksum({name: file.content[:2] for name, file in needed})
        earlier = self._read_record()
        if not unsent and not earlier:
            return False
        if earlier and earlier["identity"] != identity and not self._overwrite:
            raise self._rival()
        new = {name: file.content for name, file in self._files.items() if name in unsent}
        listed = {name: content and list(content[:2]) for name, content in {**old, **new}.items()}
        self._record = {
            "identity": identity,
            "files": earlier.get("files", {}) | listed,
            "uploads": earlier.get("uploads", {}),  # the name and the checksum of each
        }
        if self._record != earlier:
            try:
                self._write_record(replace=bool(earlier))
            except _Taken:
                self._require_own_record()
        return True

    def _read_record(self) -> Json:
        data = self.read(self._record_name)
        return {} if data is None else RECORD.loads(data, Path(self._record_name))

    def _write_record(self, *, replace: bool) -> None:
        self._send(self._record_name, self._small(RECORD.dumps(self._record)), replace=replace)

    def _require_own_record(self) -> None:
        if not (record := self._read_record()):
            raise _Overtaken
        if record["identity"] != self._record["identity"]:
            raise self._rival()

    def _rival(self) -> Error:
        return Error(
            f"{self._shown(self._record_name)} shows that another output is being written there, "
            "or was stopped. Choose another address, or pass --overwrite to replace it."
        )

    def _note(self, name: str, upload: str) -> None:
        if upload not in (uploads := self._record["uploads"]):
            self._require_own_record()
            uploads[upload] = [name, self._files[name].content.checksum]
            self._write_record(replace=True)

    def _before_commit(self, name: str) -> None:
        if name in self._files and not self._files[name].stands_alone:
            if name == self._main or self._overwrite:
                self._require_own_record()
            self._retire()

    def _retire(self) -> None:
        """Make way for the first file that a reader could mix with old ones, and no sooner."""
        names, self._to_retire = self._to_retire, []
        if self._placeholder and not self._has_placeholder:
            self._has_placeholder = True
            try:
                self._send(self._main, self._placeholder, replace=self._overwrite)
            except _Taken:
                if not self._holds(self._main, self._files[self._main].content):
                    raise
        for name in names:
            if name != self._main or not self._placeholder:
                self._delete(name)

    def _tidy(self) -> None:
        listed = {name: about for name, about in self._record["files"].items() if _is_inside(name)}
        noted = {upload: self._path(name) for upload, (name, _) in self._record["uploads"].items()}
        try:
            for name in listed.keys() - self._files.keys():
                if not listed[name] or self._holds(name, Digest(*listed[name])):
                    self._delete(name)
            paths = map(self._path, [*listed, self._record_name])
            self._bucket.clear(self._name, self._folder, paths, noted)
            self._delete(self._record_name)
        except Error as error:
            warn(f"The output is whole, but what it no longer needs is still there. {error}")

    def _send(self, name: str, file: _File, *, replace: bool) -> None:
        is_listed = self._files.get(name) is file
        uploads, this = self._record.get("uploads", {}), [name, file.content.checksum]
        transfer = Transfer(
            self._shown(name),
            self._path(name),
            file.content,
            partial(self._pour, name, file, is_listed),
            partial(self._before_commit, name) if is_listed else lambda: None,
            replace,
            self._lanes(file.content.size) if is_listed else 1,
            next((upload for upload, about in reversed(uploads.items()) if about == this), ""),
            partial(self._note, name) if is_listed else lambda _: None,
        )
        for _ in range(_FRESH_STARTS):
            try:
                if finished := self._bucket.send(transfer):
                    uploads.pop(finished, None)
                return
            except Conflict:
                transfer = transfer._replace(resumed="")
            # It may be this very request, whose first answer was lost.
            if (about := self._about(name)) and self._holds(name, file.content, about):
                return
            if about and not replace:
                raise _Taken(*self.in_the_way(name).args)
        raise Error(
            f"{transfer.name}: the service refused or lost the upload {_FRESH_STARTS} times. Check "
            "the address and the network, and run the command again: it goes on where it stopped."
        )

    def _pour(
        self, name: str, file: _File, is_counted: bool, take: Callable[[memoryview], object]
    ) -> None:
        hasher = Hasher()

        def passing(data: memoryview) -> None:
            hasher.update(data)
            take(data)
            advance(len(data) * is_counted)

        file.write(stream_to(passing))
        if hasher.hexdigest() != file.content.checksum:
            raise Error(
                f"{self._shown(name)} was not written, since its source changed meanwhile. Check "
                "that with `mmbpe verify`, and run the command again."
            )

    def _measured(self, write: Callable[[BinaryIO], Result]) -> tuple[Digest, Result]:
        hasher, md5 = Hasher(), hashlib.md5(usedforsecurity=False)

        def take(data: memoryview) -> None:
            hasher.update(data)
            if self._bucket.needs_md5:
                md5.update(data)
            advance(len(data))

        result = write(file := stream_to(take))
        digest = base64.b64encode(md5.digest()).decode() * self._bucket.needs_md5
        return Digest(file.tell(), hasher.hexdigest(), digest), result

    def _small(self, data: bytes) -> _File:
        md5 = base64.b64encode(hashlib.md5(data, usedforsecurity=False).digest()).decode()
        return _File(Digest(len(data), checksum(data), md5), lambda file: file.write(data))

    def _lanes(self, size: int) -> int:
        """How many parts of such a file may be under way, while one more is being filled."""
        if size > self._bucket.largest_object:
            raise Error(
                f"{self._name} takes files of up to {format_size(self._bucket.largest_object)}, "
                f"and this one has {format_size(size)}. Use --format mmbpe, or export in shards."
            )
        part, listing = self._bucket.part_bytes(size), _BYTES_A_FILE * len(self._files)
        claim(2 * part + listing, f"for the parts of a file of {format_size(size)}")
        return max(min((claimable() - listing) // part - 1, self._bucket.most_lanes), 1)

    def _holds(self, name: str, content: Digest, about: Digest | None = None) -> bool:
        """An object without a stamp, such as a copy that another tool made, has to be read."""
        if not (about := about or self._about(name)) or about.size != content.size:
            return False
        if about.checksum:
            return about.checksum == content.checksum
        hasher = Hasher()
        try:
            for chunk in self._chunks(name):
                hasher.update(chunk)
        except Error:
            if self._about(name) == about:
                raise
            return self._holds(name, content)  # a rival has replaced it
        return hasher.hexdigest() == content.checksum

    def _chunks(self, name: str) -> Iterator[bytes]:
        client, shown, path = self._bucket.client, self._shown(name), self._path(name)
        stat = client.retrying(shown, partial(client.stat, path))
        return client.fetch(shown, path, stat, 0, stat.size or 0)

    def _about(self, name: str) -> Digest | None:
        return self._bucket.about(self._shown(name), self._path(name))

    def _delete(self, name: str) -> None:
        self._bucket.delete(self._shown(name), self._path(name))

    def _path(self, name: str) -> str:
        return self._bucket.client.below(self._folder, name)

    def _shown(self, name: str) -> str:
        return f"{self._name.removesuffix('/')}/{name}"


class _Taken(Error):
    """Another writer has put something else under a name that was free."""


class _Overtaken(Exception):
    """A rival has finished and removed the record, so what is there has to be looked at again."""


def _is_inside(name: str) -> bool:
    return not {"", ".", ".."} & {*name.replace("\\", "/").split("/")}
