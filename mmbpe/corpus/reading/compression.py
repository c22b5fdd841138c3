"""Inflates gzip, zstd, xz and bzip2 in blocks of bounded size, and notices a truncated file."""

import io
import struct
from collections.abc import Callable, Iterator
from typing import IO, Any

from mmbpe.corpus.listing.file_types import compression_of
from mmbpe.corpus.reading.claims import MemoryClaims
from mmbpe.errors import Error
from mmbpe.runtime.sizes import KIB, MIB, format_size

BLOCK_BYTES = 512 * KIB

ORDINARY_WINDOW = 9 * MIB  # `zstd -19` and `xz -6`
_ZSTD_FRAME = b"\x28\xb5\x2f\xfd"


class BlockFile(io.RawIOBase):
    """Blocks as a file, for the libraries that read from one."""

    def __init__(self, blocks: Iterator[bytes]) -> None:
        self._blocks = blocks
        self._rest = memoryview(b"")

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        if not self._rest:
            self._rest = memoryview(next(filter(None, self._blocks), b""))
        size = min(len(buffer), len(self._rest))
        buffer[:size] = self._rest[:size]
        self._rest = self._rest[size:]
        return size


def damaged(name: str, how: object) -> Error:
    return Error(
        f"{name} is truncated or corrupt ({str(how).strip().splitlines()[0].rstrip('.')}). "
        "Download or write it again, or leave it out."
    )


def inflate(
    blocks: Iterator[bytes], compression: str, name: str, claims: MemoryClaims
) -> Iterator[bytes]:
    def claim_window(size: int) -> None:
        reason = f"for the {format_size(size)} {compression} window of {name}"
        claims.claim("window", max(size - ORDINARY_WINDOW, 0), reason)

    file = io.BufferedReader(BlockFile(blocks), 64 * KIB)
    try:
        yield from _INFLATERS[compression](file, claim_window)
    except (EOFError, ValueError) as error:
        raise damaged(name, error) from None
    except OSError as error:
        if error.errno is not None:
            raise
        raise damaged(name, error) from None


def _gzip(file: IO[bytes], _claim_window: Callable[[int], None]) -> Iterator[bytes]:
    from isal import igzip, isal_zlib  # faster than zlib

    try:
        with igzip.IGzipFile(fileobj=file) as inflated:
            while block := inflated.read(BLOCK_BYTES):
                yield block
    except isal_zlib.error as error:  # type: ignore[misc]  # its stub has it as an instance
        raise ValueError(error) from None


def _bzip2(file: IO[bytes], _claim_window: Callable[[int], None]) -> Iterator[bytes]:
    import bz2

    return _streams(file, lambda _head: bz2.BZ2Decompressor())


def _xz(file: IO[bytes], claim_window: Callable[[int], None]) -> Iterator[bytes]:
    import lzma

    def start(head: bytes) -> lzma.LZMADecompressor:
        # The library tells what a stream needs only by refusing a lower limit.
        limit = ORDINARY_WINDOW
        while True:
            try:
                lzma.LZMADecompressor(lzma.FORMAT_XZ, limit).decompress(head, 1)
                break
            except lzma.LZMAError as error:
                if "limit" not in str(error):
                    raise
                limit += limit // 8
        claim_window(limit)
        return lzma.LZMADecompressor(lzma.FORMAT_XZ)

    try:
        yield from _streams(file, start)
    except lzma.LZMAError as error:
        raise ValueError(error) from None


def _streams(file: IO[bytes], start: Callable[[bytes], Any]) -> Iterator[bytes]:
    """Streams end to end. `BZ2File` and `LZMAFile` take a damaged later one for the file's end."""
    data = b""
    while data := data + file.read(max(64 * KIB - len(data), 1)):
        if not (data := data.lstrip(b"\0")):  # padding
            continue
        stream = start(data)
        while not stream.eof:
            if stream.needs_input and not data and not (data := file.read(64 * KIB)):
                raise EOFError("it ends too early")
            yield stream.decompress(data, BLOCK_BYTES)
            data = b""
        data = stream.unused_data


def _zstd(file: IO[bytes], claim_window: Callable[[int], None]) -> Iterator[bytes]:
    """Feeds one zstd block at a time, since a few bytes can inflate to any size."""
    import zstandard

    def take(size: int) -> bytes:
        if len(data := file.read(size)) < size:
            raise EOFError("it ends too early")
        return data

    inflater = zstandard.ZstdDecompressor(max_window_size=1 << zstandard.WINDOWLOG_MAX)
    try:
        while magic := file.read(4):
            if magic != _ZSTD_FRAME:
                if compression_of(magic) != "zstd":
                    raise ValueError("other data follows a frame")
                (skipped,) = struct.unpack("<I", take(4))
                for done in range(0, skipped, BLOCK_BYTES):
                    take(min(BLOCK_BYTES, skipped - done))
                continue
            header = magic + take(1)
            header += take(zstandard.frame_header_size(header + bytes(13)) - len(header))
            parameters = zstandard.get_frame_parameters(header)
            claim_window(min(parameters.window_size, parameters.content_size))
            frame = inflater.decompressobj()
            frame.decompress(header)
            is_last = False
            while not is_last:
                header = take(3)
                fields = int.from_bytes(header, "little")
                is_last, is_one_byte_repeated = fields & 1 == 1, fields >> 1 & 3 == 1
                yield frame.decompress(header + take(1 if is_one_byte_repeated else fields >> 3))
            if parameters.has_checksum:
                yield frame.decompress(take(4))
            if not frame.eof:
                raise EOFError("it ends too early")
    except zstandard.ZstdError as error:
        raise ValueError(error) from None


_INFLATERS = {"gzip": _gzip, "zstd": _zstd, "xz": _xz, "bzip2": _bzip2}
