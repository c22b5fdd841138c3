"""The members of a tar as they pass, each as a source that lasts until the next."""

import io
import tarfile
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import IO, Any

from mmbpe.corpus.sources.decoding import BLOCK_BYTES, BlockFile, damaged
from mmbpe.corpus.sources.source import Opened, Source
from mmbpe.errors import Error
from mmbpe.runtime.sizes import MIB, format_size

KEPT_BYTES = 64 * MIB  # of a member's start, which its reader may go through more than once
_LONGEST_READ = MIB


class Forwards:
    """Blocks as a file for `tarfile`, which goes back no further than its last read."""

    def __init__(self, blocks: Iterator[bytes]) -> None:
        self._blocks, self._block = blocks, b""
        self._block_start = self._position = 0

    def tell(self) -> int:
        return self._position

    def seekable(self) -> bool:
        return True

    def seek(self, position: int) -> None:
        if position < self._block_start:
            raise tarfile.ReadError("a header makes no sense")
        self._position = position

    def read(self, size: int) -> bytes:
        while self._position + size > self._block_start + len(self._block):
            if (block := next(self._blocks, None)) is None:
                break
            passed = min(self._position - self._block_start, len(self._block))
            self._block, self._block_start = (
                self._block[passed:] + block,
                self._block_start + passed,
            )
        at = self._position - self._block_start
        data = self._block[at : at + size]
        self._position += len(data)
        return data


class _Watched:
    """Keeps the latest read, and refuses one that only a damaged header would ask for."""

    def __init__(self, file: Forwards | IO[bytes]) -> None:
        self.seek, self.tell, self.seekable = file.seek, file.tell, file.seekable
        self._file, self.latest = file, b""

    def read(self, size: int) -> bytes:
        if not 0 <= size <= _LONGEST_READ:
            raise tarfile.ReadError("a header makes no sense")
        self.latest = self._file.read(size)
        return self.latest


def headers_in(
    raw: Forwards | IO[bytes], name: str, *, must_end: bool
) -> Iterator[tuple[tarfile.TarInfo, Any]]:
    """Each header, with the `TarFile` that it is from.

    `tarfile` takes a damaged header or a cut for the end, and stops at the first of joined tars.
    """
    file: Any = _Watched(raw)
    has_ended = False
    try:
        while block := file.read(tarfile.BLOCKSIZE):
            if has_ended := not block.strip(b"\0"):
                continue
            file.seek(file.tell() - len(block))
            archive: Any = tarfile.TarFile(fileobj=file, encoding="utf-8")
            while header := archive.next():
                archive.members.clear()
                if header.size < 0:
                    raise tarfile.ReadError("a header makes no sense")
                yield header, archive
            if file.latest.strip(b"\0"):
                raise tarfile.ReadError("a header makes no sense")
            has_ended = bool(file.latest)
    except tarfile.TarError as error:
        raise damaged(name, error) from None
    if must_end and not has_ended:
        raise damaged(name, "it ends too early")


def path_of(header: tarfile.TarInfo) -> str:
    return "/".join(part for part in header.name.split("/") if part not in ("", ".", ".."))


class MemberBytes:
    def __init__(self, name: str, header: tarfile.TarInfo, archive: Any) -> None:
        self._name, self._size, self._taken = name, header.size, 0
        self._file = archive.extractfile(header).raw if header.issparse() else archive.fileobj
        # A small member, which most are, is simply held.
        self.whole = self._take() if header.size <= BLOCK_BYTES else None
        self._kept: IO[bytes] | None = None

    def blocks(self, position: int) -> Iterator[bytes]:
        self._kept = self._kept or tempfile.SpooledTemporaryFile(2 * MIB)  # noqa: SIM115
        while position < self._size:
            if (start := min(position, self._taken)) == self._taken:
                block = self._take()
                if start < KEPT_BYTES:
                    self._kept.seek(start)
                    self._kept.write(block)
            else:
                self._kept.seek(start)
                if not (block := self._kept.read(BLOCK_BYTES)):
                    raise Error(
                        f"{self._name} must be read twice beyond its first "
                        f"{format_size(KEPT_BYTES)}, which a tar does not allow. Unpack it."
                    )
            yield block[position - start :]
            position = max(position, start + len(block))

    def close(self) -> None:
        if self._kept:
            self._kept.close()

    def _take(self) -> bytes:
        size = min(self._size - self._taken, BLOCK_BYTES)
        try:
            block: bytes = self._file.read(size)
        except tarfile.TarError as error:
            raise damaged(self._name, error) from None
        if len(block) < size:
            raise damaged(self._name, "the tar ends inside it")
        self._taken += size
        return block


@dataclass(frozen=True, kw_only=True)
class TarMember(Source):
    path: str  # inside the tar
    content: MemberBytes | None = field(compare=False)  # none of a picture or the like
    depth: int  # the tars around it
    version: tuple[int | str, ...] = ()
    is_named: bool = False

    def open(self, start: int = 0, end: int | None = None) -> Opened:
        assert self.content is not None
        if self.content.whole is None:
            return io.BufferedReader(BlockFile(self.content.blocks(start)))
        return io.BytesIO(self.content.whole[start:])

    @property
    def can_seek(self) -> bool:
        return False
