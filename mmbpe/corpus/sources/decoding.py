"""From stored bytes to UTF-8, in blocks of bounded size: compressions, and encodings."""

import codecs
import io
import re
import struct
from collections.abc import Callable, Iterator
from itertools import chain
from typing import IO, Any

from mmbpe.corpus.memory import MemoryClaims
from mmbpe.errors import Error
from mmbpe.runtime.sizes import KIB, MIB, format_size

BLOCK_BYTES = 512 * KIB

ORDINARY_WINDOW = 9 * MIB  # `zstd -19` and `xz -6`
SIGNATURES = {
    "gzip": rb"\x1f\x8b\x08",
    "zstd": rb"\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18",
    "xz": rb"\xfd7zXZ\0",
    "bzip2": rb"BZh[1-9](?:1AY&SY|\x17rE8P\x90)",
}
# As `errors=`. What cannot be decoded becomes the byte 0xFF, or in a str a lone surrogate. It is
# replaced along with the bytes that were invalid to begin with, so there is one count.
MARK_INVALID = "mmbpe.mark_invalid"

_ZSTD_FRAME = b"\x28\xb5\x2f\xfd"
_BOMS = (
    (codecs.BOM_UTF8, None),
    (codecs.BOM_UTF32_LE, "utf-32-le"),  # before UTF-16's, which it begins with
    (codecs.BOM_UTF32_BE, "utf-32-be"),
    (codecs.BOM_UTF16_LE, "utf-16-le"),
    (codecs.BOM_UTF16_BE, "utf-16-be"),
)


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
    return _inflated(io.BufferedReader(BlockFile(blocks), 64 * KIB), compression, name, claims)


def inflate_member(packed: IO[bytes], method: str, name: str) -> Iterator[bytes]:
    """Of a zip. The caller knows where it ends."""
    return _inflated(packed, method, name, MemoryClaims())


def _inflated(
    file: IO[bytes], compression: str, name: str, claims: MemoryClaims
) -> Iterator[bytes]:
    def claim_window(size: int) -> None:
        reason = f"for the {format_size(size)} {compression} window of {name}"
        claims.claim("window", size - ORDINARY_WINDOW, reason)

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


def _deflate(file: IO[bytes], _claim_window: Callable[[int], None]) -> Iterator[bytes]:
    from isal import igzip_lib

    try:
        yield from _stream(file, igzip_lib.IgzipDecompressor(), b"")
    except igzip_lib.IsalError as error:  # type: ignore[misc]
        raise ValueError(error) from None


def _lzma(file: IO[bytes], claim_window: Callable[[int], None]) -> Iterator[bytes]:
    """With a zip's header, which is rewritten as that of a .lzma file of unknown length."""
    import lzma

    properties = file.read(9)[4:]
    claim_window(int.from_bytes(properties[1:], "little"))
    try:
        yield from _stream(file, lzma.LZMADecompressor(lzma.FORMAT_ALONE), properties + b"\xff" * 8)
    except lzma.LZMAError as error:
        raise ValueError(error) from None


def _stream(file: IO[bytes], stream: Any, data: bytes) -> Iterator[bytes]:
    while not stream.eof:
        if stream.needs_input and not data and not (data := file.read(64 * KIB)):
            raise EOFError("it ends too early")
        yield stream.decompress(data, BLOCK_BYTES)
        data = b""


def _streams(file: IO[bytes], start: Callable[[bytes], Any]) -> Iterator[bytes]:
    """Streams end to end. `BZ2File` and `LZMAFile` take a damaged later one for the file's end."""
    data = b""
    while data := data + file.read(max(64 * KIB - len(data), 1)):
        if not (data := data.lstrip(b"\0")):  # padding
            continue
        yield from _stream(file, stream := start(data), data)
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
                if not re.match(SIGNATURES["zstd"], magic):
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
_INFLATERS |= {"deflate": _deflate, "lzma": _lzma}


def _mark_invalid(error: UnicodeError) -> tuple[str | bytes, int]:
    if isinstance(error, UnicodeEncodeError):
        return b"\xff" * (error.end - error.start), error.end
    assert isinstance(error, UnicodeDecodeError)
    return "\udfff", error.end


codecs.register_error(MARK_INVALID, _mark_invalid)


def encoding_of(head: bytes, default: str | None) -> tuple[str | None, int]:
    """The encoding of a file that begins with `head`, None for UTF-8, and the size of its BOM."""
    for bom, encoding in _BOMS:
        if head.startswith(bom):
            return encoding, len(bom)
    return f"{default}-le" if default in ("utf-16", "utf-32") else default, 0


def as_utf8(head: bytes, blocks: Iterator[bytes], default: str | None) -> Iterator[bytes]:
    """A file's first block and the others, without the BOM and in UTF-8."""
    encoding, bom_size = encoding_of(head, default)
    blocks = chain([head[bom_size:]], blocks)
    if encoding is None:
        yield from blocks
        return
    decoder = codecs.getincrementaldecoder(encoding)(MARK_INVALID)
    for block in blocks:
        yield decoder.decode(block).encode(errors=MARK_INVALID)
    yield decoder.decode(b"", final=True).encode(errors=MARK_INVALID)
