"""Tells whether a packed file holds what lies unpacked beside it, so that only one is read."""

from collections.abc import Iterator
from itertools import islice

from mmbpe.corpus.context import peek
from mmbpe.corpus.data_files import is_side_file
from mmbpe.corpus.formats.registry import HEAD_BYTES, compression_of, kind_of
from mmbpe.corpus.memory import MemoryClaims
from mmbpe.corpus.sources.decoding import inflate
from mmbpe.corpus.sources.folders import Folder
from mmbpe.corpus.sources.source import Source
from mmbpe.errors import Error
from mmbpe.runtime.sizes import MIB

_BYTES_COMPARED = 2 * MIB
_MEMBERS_COMPARED = 200


def is_packed_copy(packed: Source, unpacked: Source | Folder) -> bool:
    """It goes by their starts and sizes. If they begin alike and then differ, that is an error."""
    if packed.is_stream or (isinstance(unpacked, Source) and unpacked.is_stream):
        return False
    kind = kind_of(packed.name)
    if isinstance(unpacked, Source) and kind.compression:
        likenesses = _file_likenesses(packed, unpacked)
    elif kind.type and kind.type.role == "archive":
        members = islice(_members(packed), _MEMBERS_COMPARED)
        likenesses = [_has_member(unpacked, path, size) for path, size in members]
    else:
        return False
    if any(likenesses) and not all(likenesses):
        raise Error(
            f"{unpacked.name} seems to be unpacked from {packed.name}, but in part only, or it was "
            "changed since. Remove one, or name the files to read."
        )
    return any(likenesses)


def first_name_in(archive: Source) -> str:
    """Of the file or folder that unpacking it makes first."""
    return next(_members(archive), ("",))[0].partition("/")[0]


def _inflated(packed: Source) -> Iterator[bytes]:
    head, blocks = peek(packed.blocks())
    compression = compression_of(head)
    return inflate(blocks, compression, packed.name, MemoryClaims()) if compression else blocks


def _file_likenesses(packed: Source, unpacked: Source) -> list[bool]:
    theirs, blocks = peek(_inflated(packed), _BYTES_COMPARED)
    ours = unpacked.read(0, len(theirs) + 1)
    if not ours or ours[:HEAD_BYTES] != theirs[: min(len(ours), HEAD_BYTES)]:
        return []
    if len(theirs) < _BYTES_COMPARED:
        return [True, ours == theirs]
    # A gzip file ends with its length. Any other, or one of several parts, must be measured.
    stated = int.from_bytes(packed.read(packed.size - 4), "little") if packed.can_seek else None
    is_as_long = stated == unpacked.size % 2**32 or sum(map(len, blocks)) == unpacked.size
    return [True, ours.startswith(theirs), is_as_long]


def _members(archive: Source) -> Iterator[tuple[str, int]]:
    if kind_of(archive.name).is_tar:
        from mmbpe.corpus.sources.tar import Forwards, headers_in, path_of

        headers = headers_in(Forwards(_inflated(archive)), archive.name, must_end=True)
        members = ((path_of(header), header.size) for header, _ in headers if header.isreg())
    else:
        from mmbpe.corpus.sources.zip import files_in

        members = ((entry.path, entry.size) for entry in files_in(archive))
    return (each for each in members if not any(map(is_side_file, each[0].split("/"))))


def _has_member(unpacked: Source | Folder, path: str, size: int) -> bool:
    """An archive may hold the folder itself, or only what is in it."""
    if isinstance(unpacked, Source):
        return unpacked.name.endswith(path) and unpacked.size == size
    parts = path.split("/")
    for some in (parts, parts[1:]):
        nodes: list[Source | Folder] = [unpacked]
        for part in some:
            nodes = [n for f in nodes if isinstance(f, Folder) for n, _ in f.child(part)]
        if any(isinstance(node, Source) and node.size == size for node in nodes):
            return True
    return False
