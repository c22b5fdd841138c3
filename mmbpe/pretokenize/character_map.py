"""The `CharacterMap` normalizer: checks its table, and hands it to the kernel."""

from base64 import b64decode
from collections.abc import Iterator
from functools import lru_cache

import numpy as np

from mmbpe.kernels import character_map as kernel
from mmbpe.pretokenize.limits import MOST_REGEXES, require_within
from mmbpe.pretokenize.rules import CharacterMap
from mmbpe.pretokenize.unicode import CODE_POINTS, ClassName, class_ranges
from mmbpe.runtime.arrays import Int64s

_LARGEST_TABLE = 2_000_000
_LONGEST_REPLACED = 128
_CLUSTER_PARTS: dict[ClassName, int] = {
    "extend": kernel.EXTENDS,
    "prepend": kernel.PREPENDS,
    "control": kernel.CONTROL,
}


@lru_cache(maxsize=8)
def mapper(normalizer: CharacterMap) -> kernel.CharacterMapper:
    """Raises ValueError for a table that is damaged."""
    trie, texts = _parts(b64decode(normalizer.table, validate=True))
    clusters = np.zeros(0 if normalizer.longest_match else CODE_POINTS, np.uint8)
    for name, kind in _CLUSTER_PARTS.items():
        for first, last in class_ranges(name):
            clusters[first : last + 1] = kind
    kept = sorted(map(str.encode, normalizer.kept), key=len, reverse=True)
    return kernel.CharacterMapper(trie, texts, clusters.tobytes(), kept)


@lru_cache(maxsize=8)
def later_bytes(normalizer: CharacterMap) -> frozenset[int]:
    """The bytes that begin a character other than the first, in some text that is replaced."""
    trie, _ = _parts(b64decode(normalizer.table))
    later = list(_levels(trie))[1:]
    found = {byte for nodes in later for byte in np.unique(trie[nodes] & 0xFF).tolist()}
    return frozenset(found.difference(range(0x80, 0xC0)))


def _levels(trie: Int64s) -> Iterator[Int64s]:
    """The nodes that one byte leads to, those that two bytes do, and so on."""
    children = _children(trie)
    labelled = np.flatnonzero((trie & 0x80000000 == 0) & (trie & 0xFF > 0))
    bases, nodes = labelled ^ trie[labelled] & 0xFF, np.zeros(1, np.int64)
    while len(nodes := labelled[np.isin(bases, children[nodes])]):
        yield nodes


@lru_cache(maxsize=MOST_REGEXES)
def map_growth(normalizer: CharacterMap) -> int:
    """The most bytes that it makes of one."""
    trie, texts = _parts(b64decode(normalizer.table))
    growth = 1
    children, ends = _children(trie), np.flatnonzero(np.frombuffer(texts, np.uint8) == 0)
    for size, nodes in enumerate(_levels(trie), 1):  # with no end, if the trie has a cycle
        require_within(_LONGEST_REPLACED, size, "The character map replaces a text of {} bytes")
        places = trie[children[nodes[trie[nodes] & 0x100 > 0]]] & 0x7FFFFFFF
        longest = int((ends[ends.searchsorted(places)] - places).max(initial=0))
        growth = max(growth, -(-longest // size))
    return growth


def _children(trie: Int64s) -> Int64s:
    """By node, where its value is. A child is at that place xor its byte."""
    return np.arange(len(trie)) ^ (trie >> 10 << ((trie & 0x200) >> 6))


def _parts(table: bytes) -> tuple[Int64s, bytes]:
    require_within(_LARGEST_TABLE, len(table), "The character map has {} bytes")
    size = int.from_bytes(table[:4], "little")
    texts = table[4 + size :]
    if size and not size % 4 and texts.endswith(b"\0"):
        trie = np.frombuffer(table, "<u4", size // 4, 4).astype(np.int64)
        leaves = _children(trie)[trie & 0x80000100 == 0x100]
        places = trie[leaves[leaves < len(trie)]] & 0x7FFFFFFF
        if len(places) == len(leaves) and (places < len(texts)).all():
            texts.decode()
            if not (np.frombuffer(texts, np.uint8)[places] & 0xC0 == 0x80).any():
                return trie, texts
    raise ValueError("its precompiled_charsmap is invalid")
