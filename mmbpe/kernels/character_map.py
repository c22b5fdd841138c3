"""Rewrites text by SentencePiece's `precompiled_charsmap`: a double-array trie of the texts to
replace, whose values point into a list of NUL-terminated replacements.

SentencePiece takes the longest match at each place. Hugging Face takes the shortest: for a whole
grapheme cluster if that is short, and else for each character.
"""

from typing import Final, final

from librt.strings import BytesWriter
from librt.vecs import vec
from mypy_extensions import i32, i64, u8, u64

from mmbpe.kernels.alphabet import character_width, code_point
from mmbpe.kernels.buffers import Array

# A character's part in a grapheme cluster.
EXTENDS: Final = 1
PREPENDS: Final = 2
CONTROL: Final = 3

_SHORT_CLUSTER: Final = 5  # bytes
_LABEL: Final = 0x800000FF
_HAS_LEAF: Final = 0x100


@final
class CharacterMapper:
    """It changes no state of its own, so threads may share one."""

    def __init__(self, trie: Array, texts: bytes, clusters: bytes, kept: list[bytes]) -> None:
        """`trie` is int64. `clusters` goes by code point, or is empty for the longest match.

        A text of `kept`, which has the longest first, is left as it is.
        """
        self.trie = vec[i64](trie)
        self.texts = texts
        self.clusters = clusters
        self.kept = kept
        self.begins_kept = vec[u8]([0] * 256)
        for text in kept:
            self.begins_kept[text[0]] = 1
        # By byte: 1 if it is ASCII, and stays as it is before any other ASCII.
        self.is_plain = vec[u8]([0] * 256)
        for byte in range(i64(128)):
            is_plain = self.begins_kept[byte] == 0
            for other in range(i64(128)):
                is_plain = is_plain and self._match(bytes([byte, other]), 0, 2, True) < 0
            self.is_plain[byte] = u8(is_plain)
        # By code point: 1 if it stays as it is, and joins no neighbour in a cluster.
        self.is_inert = vec[u8]([0] * 0x10000)
        for code in range(i64(0xD800) if clusters else i64(0)):
            text = chr(code).encode()
            is_inert = clusters[code] == 0 and self._match(text, 0, len(text), False) < 0
            self.is_inert[code] = u8(is_inert)

    def rewrite(self, data: bytes, bounds_array: Array) -> tuple[bytes, vec[i32]]:
        """Each stretch `data[bounds[k]:bounds[k + 1]]` on its own, and the new bounds (int32)."""
        bounds = vec[i32](bounds_array)
        new_bounds = vec[i32]([0] * len(bounds))
        out = BytesWriter()
        for index in range(1, len(bounds)):
            self._rewrite_one(data, i64(bounds[index - 1]), i64(bounds[index]), out)
            new_bounds[index] = i32(len(out))
        return out.getvalue(), new_bounds

    def _rewrite_one(self, data: bytes, at: i64, end: i64, out: BytesWriter) -> None:
        is_plain, by_cluster = self.is_plain, len(self.clusters) > 0
        assert len(is_plain) == 256
        written = cluster_end = at
        while at < end:
            if by_cluster and at >= cluster_end:
                at = self._last_inert(data, at, end)
            byte = i64(data[at])
            if not by_cluster and is_plain[byte] and at + 1 < end and i64(data[at + 1]) < 0x80:
                at += 1
                continue
            following = at + character_width(byte)
            if not by_cluster:
                if self.begins_kept[byte] and (length := self._kept_length(data, at, end)) > 0:
                    at += length
                    continue
                match = self._match(data, at, end, True)
                following = at + (match >> 32) if match >= 0 else following
            else:
                match = -1
                if at >= cluster_end:
                    cluster_end = self._cluster_end(data, at, end)
                    if following < cluster_end <= at + _SHORT_CLUSTER:
                        match = self._match(data, at, cluster_end, False)
                if match >= 0:
                    following = cluster_end
                else:
                    match = self._match(data, at, following, False)
            if match >= 0:
                if written < at:
                    out.write(data[written:at])
                place = match & 0x7FFFFFFF
                while self.texts[place] != 0:
                    out.append(self.texts[place])
                    place += 1
                written = following
            at = following
        out.write(data[written:end])

    def _last_inert(self, data: bytes, at: i64, end: i64) -> i64:
        """Where the last of the inert characters from `at` on begins, or else `at`."""
        is_inert, last = self.is_inert, at
        assert len(is_inert) == 0x10000
        while at < end:
            code, width = i64(data[at]), i64(1)
            if code >= 0xF0:
                break
            if code >= 0xE0:
                code = (code << 6 | i64(data[at + 1]) & 0x3F) << 6 | i64(data[at + 2]) & 0x3F
                width = 3
            elif code >= 0x80:
                code, width = (code & 0x1F) << 6 | i64(data[at + 1]) & 0x3F, 2
            if not is_inert[code & 0xFFFF]:
                break
            last, at = at, at + width
        return last

    def _match(self, data: bytes, start: i64, end: i64, longest: bool) -> i64:
        """`length << 32 | where the replacement is`, or -1."""
        trie = self.trie
        node = _offset(trie[0])
        match: i64 = -1
        for at in range(start, end):
            byte = i64(data[at])
            node ^= byte
            if byte == 0 or u64(node) >= u64(len(trie)) or trie[node] & _LABEL != byte:
                break
            unit = trie[node]
            node ^= _offset(unit)
            if unit & _HAS_LEAF:
                match = at + 1 - start << 32 | trie[node] & 0x7FFFFFFF
                if not longest:
                    break
        return match

    def _kept_length(self, data: bytes, at: i64, end: i64) -> i64:
        for text in self.kept:
            if at + len(text) <= end and data[at : at + len(text)] == text:
                return len(text)
        return 0

    def _cluster_end(self, data: bytes, at: i64, end: i64) -> i64:
        """Without the rules for Hangul, emoji and conjuncts, which only join long clusters."""
        if data[at] == 13 and at + 1 < end and data[at + 1] == 10:
            return at + 2
        before: i64 = PREPENDS
        start = at
        while at < end:
            width = character_width(i64(data[at]))
            kind = i64(self.clusters[code_point(data, at, width)])
            if kind == CONTROL:
                return at if at > start else at + width
            if before != PREPENDS and kind != EXTENDS:
                break
            at, before = at + width, kind
        return at


def _offset(unit: i64) -> i64:
    return unit >> 10 << ((unit & 0x200) >> 6)
