"""Hashes runs of ids, and finds those of a text that may be in a large set.

The set is its hashes in order. Their top bits choose a bucket, and the next `TAG_BITS` are kept as
a tag. Before that stands a sieve, with a few bits in one word for each somewhat shorter run: a run
of 13 holds four of 10, so only every fourth place of a text need be sifted.
"""

from collections.abc import Iterator
from typing import Final, final

from librt.strings import read_u16_le, read_u32_le
from librt.vecs import append, extend, vec
from mypy_extensions import i32, i64, u8, u16, u32, u64

from mmbpe.kernels.buffers import Array, assert_within, prefer_huge_pages
from mmbpe.kernels.word_keys import MIX_ONE, MIX_TWO

TAG_BITS: Final = 16
# What a token holds. One that only goes on with a character is as the token before it.
NO_WORD: Final = 0
WORD: Final = 1
AS_BEFORE: Final = 2

_BLOCK: Final = 1024
_IN_BLOCK: Final = 1023
_PATTERNS: Final = 1024
_BITS_OF_A_PATTERN: Final = 4


def run_hashes(ids: Array, length: i64) -> vec[u64]:
    """The hash of the run that begins at each of `ids`, which are u32."""
    tokens, weight = vec[u32](ids), _weight(length)
    sums = vec[u64]([0] * (len(tokens) + 1))
    _sum_up(tokens, 0, len(tokens), sums)
    return vec[u64]([sums[at + length] - sums[at] * weight for at in range(len(sums) - length)])


@final
class WordCounter:
    def __init__(self, kinds: Array) -> None:
        """`kinds` are u8, by id."""
        self.kinds = vec[u8](kinds)
        self.times = vec[i32]([0] * len(self.kinds))  # in the current run

    def count(self, ids: Array, length: i64) -> vec[i32]:
        """How many distinct tokens of words are in the run that begins at each of `ids`."""
        tokens, kinds, times = vec[u32](ids), self.kinds, self.times
        is_word = vec[u8]([0] * len(tokens))
        counts = vec[i32]([0] * max(len(tokens) - length + 1, 0))
        distinct: i32 = 0
        kind: u8 = NO_WORD
        for at in range(len(tokens) + length):
            if at >= length:
                id_ = i64(tokens[at - length])
                times[id_] -= i32(is_word[at - length])
                distinct -= i32(is_word[at - length]) & i32(times[id_] == 0)
            if at < len(tokens):
                id_ = i64(tokens[at])
                kind = kind if kinds[id_] == AS_BEFORE else kinds[id_]
                is_word[at] = kind
                distinct += i32(kind) & i32(times[id_] == 0)
                times[id_] += i32(kind)
                if at >= length - 1:
                    counts[at - length + 1] = distinct
        return counts


@final
class Sieve:
    def __init__(self, length: i64, blocks: Iterator[Array], size: i64) -> None:
        """For runs of `length`. Its `size` words come in blocks, so that none is held twice."""
        self.stride = (length + 3) // 4
        self.length = length - self.stride + 1
        words = vec[u64](next(blocks), capacity=size)
        prefer_huge_pages(words, 8 * size)
        for block in blocks:
            words = extend(words, vec[u64](block))
        self.words, self.patterns = words, _patterns()
        self.keys = vec[u64]([0] * _BLOCK)
        self.passed = vec[i64]([0] * _BLOCK)

    def add(self, ids: Array) -> None:
        words, patterns = self.words, self.patterns
        for key in run_hashes(ids, self.length):
            words[_word_of(key, u64(len(words)))] |= patterns[_pattern_of(key)]

    def sift(self, sums: vec[u64], count: i64) -> i64:
        """List in `passed` which of the first `count` strides of runs pass, and count those."""
        words, patterns, keys, passed = self.words, self.patterns, self.keys, self.passed
        assert len(keys) == len(passed) == _BLOCK
        assert len(patterns) == _PATTERNS
        assert count <= _BLOCK
        stride, length, weight = self.stride, self.length, _weight(self.length)
        for index in range(count):
            at = index * stride + stride - 1  # what all the runs of this stride have in common
            keys[index] = sums[at + length] - sums[at] * weight
        for index in range(count):
            word = _word_of(keys[index], u64(len(words)))
            assert_within(word, len(words))
            keys[index] = patterns[_pattern_of(keys[index])] & ~words[word]
        passes: i64 = 0
        for index in range(count):
            passed[passes & _IN_BLOCK] = index
            passes += i64(keys[index] == 0)
        return passes


@final
class RunSet:
    def __init__(self, length: i64, sieve: Sieve, starts: bytes, tags: bytes) -> None:
        """`starts` are u32: where each of a power of two of buckets begins among the u16 `tags`."""
        self.length, self.sieve, self.starts, self.tags = length, sieve, starts, tags
        self.shift = u64(65 - (len(starts) // 4 - 1).bit_length())
        most = _BLOCK * sieve.stride
        self.sums = vec[u64]([0] * (most + length))
        self.keys = vec[u64]([0] * most)
        self.places = vec[i64]([0] * most)
        self.entries = vec[i64]([0] * most)
        self.fetched: u16 = 0  # keeps the loads that warm the cache from being optimised away

    def candidates(self, ids: Array) -> vec[i32]:
        """For each run whose tag is in its bucket: its start, and the range of tags like it."""
        tokens, found = vec[u32](ids), vec[i32]()
        sums, length, stride = self.sums, self.length, self.sieve.stride
        runs, weight = len(tokens) - length + 1, _weight(length)
        first: i64 = 0
        while first < runs:
            count = min(runs - first, _BLOCK * stride)
            _sum_up(tokens, first, count + length - 1, sums)
            passes: i64 = 0
            for index in range(self.sieve.sift(sums, (count + stride - 1) // stride)):
                start = self.sieve.passed[index] * stride
                for at in range(start, min(start + stride, count)):
                    self.keys[passes] = sums[at + length] - sums[at] * weight
                    self.places[passes] = first + at
                    passes += 1
            found = self._look_up(passes, found)
            first += count
        return found

    def _look_up(self, count: i64, found: vec[i32]) -> vec[i32]:
        keys, entries = self.keys, self.entries
        starts, tags, shift = self.starts, self.tags, self.shift
        for index in range(count):
            entries[index] = i64(read_u32_le(starts, 4 * i64(keys[index] >> shift)))
        fetched: u16 = 0
        for index in range(count):
            fetched ^= read_u16_le(tags, min(2 * entries[index], len(tags) - 2))
        self.fetched = fetched
        for index in range(count):
            end = i64(read_u32_le(starts, 4 * i64(keys[index] >> shift) + 4))
            tag = i64(keys[index] >> shift - TAG_BITS) & 0xFFFF
            low = _first_at_least(tags, entries[index], end, tag)
            if low < end and i64(read_u16_le(tags, 2 * low)) == tag:
                found = append(found, i32(self.places[index]))
                found = append(found, i32(low))
                found = append(found, i32(_first_at_least(tags, low, end, tag + 1)))
        return found


def _first_at_least(tags: bytes, low: i64, high: i64, tag: i64) -> i64:
    while low < high:
        middle = low + high >> 1
        if i64(read_u16_le(tags, 2 * middle)) < tag:
            low = middle + 1
        else:
            high = middle
    return low


def _sum_up(tokens: vec[u32], first: i64, count: i64, sums: vec[u64]) -> None:
    """The hash of a run is the sum at its end, less `_weight` times that at its start."""
    total: u64 = 0
    for index in range(count):
        assert_within(first + index, len(tokens))
        assert_within(index + 1, len(sums))
        total = (total + (u64(tokens[first + index]) + 1)) * MIX_ONE
        sums[index + 1] = total


def _weight(length: i64) -> u64:
    weight: u64 = 1
    for _ in range(length):
        weight *= MIX_ONE
    return weight


def _word_of(key: u64, words: u64) -> i64:
    return i64((key >> 32) * words >> 32)


def _pattern_of(key: u64) -> i64:
    return i64(key >> 24) & _PATTERNS - 1


def _patterns() -> vec[u64]:
    patterns = vec[u64]([0] * _PATTERNS)
    chance: u64 = 1
    for index in range(i64(_PATTERNS)):
        for _ in range(i64(_BITS_OF_A_PATTERN)):
            chance = chance * MIX_TWO + 1
            patterns[index] |= u64(1) << (chance >> 58)
    return patterns
