"""The `CharacterMap` normalizer: checks its table, and hands it to the kernel."""

from base64 import b64decode
from functools import lru_cache

import numpy as np

from mmbpe.kernels import character_map as kernel
from mmbpe.pretokenize.normalizer_table import ClassName, class_ranges
from mmbpe.pretokenize.rules import CharacterMap
from mmbpe.pretokenize.unicode import CODE_POINTS
from mmbpe.runtime.arrays import Int64s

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
    children = _children(trie)
    found: set[int] = set()
    seen = np.zeros(len(trie), np.bool_)  # equal endings share their nodes
    level, is_first = np.zeros(1, np.int64), True
    while len(level):
        bases = np.unique(children[level])
        nodes = np.minimum(bases[:, None] ^ np.arange(1, 256), len(trie) - 1)
        nodes = nodes[trie[nodes] & 0x800000FF == np.arange(1, 256)]
        if not is_first:
            found.update((trie[nodes] & 0xFF).tolist())
        level, is_first = nodes[~seen[nodes]], False
        seen[level] = True
    return frozenset(found.difference(range(0x80, 0xC0)))


def _children(trie: Int64s) -> Int64s:
    """By node, where its value is. A child is at that place xor its byte."""
    return np.arange(len(trie)) ^ (trie >> 10 << ((trie & 0x200) >> 6))


def _parts(table: bytes) -> tuple[Int64s, bytes]:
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
