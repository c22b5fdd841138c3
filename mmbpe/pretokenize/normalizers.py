"""Rewrites many stretches of text at once, each on its own, as Hugging Face's normalizers do.

The stretches are `data[bounds[i]:bounds[i + 1]]`. What needs no change is returned as it is.
"""

import math
import re
import unicodedata
from base64 import b64decode
from collections.abc import Callable, Iterable, Iterator
from functools import cache, lru_cache, partial
from itertools import pairwise
from typing import Literal, TypeAlias

import numpy as np
from numpy.typing import NDArray

from mmbpe.kernels import character_map as kernel
from mmbpe.kernels.normal_forms import DoubtFinder
from mmbpe.kernels.whitespace import mark_spaces
from mmbpe.pretokenize.limits import (
    MOST_REGEXES,
    MOST_STAGES,
    ORDINARY_GROWTH,
    admit_growth,
    require_within,
)
from mmbpe.pretokenize.regex.pattern import compiled
from mmbpe.pretokenize.rules import (
    COLLAPSE_SPACES,
    TRIM_END,
    TRIM_START,
    CharacterMap,
    Normalizer,
    Prepend,
    Replace,
    SplitRules,
    Transform,
    acts_on_the_start,
)
from mmbpe.pretokenize.unicode import CODE_POINTS, ClassName, class_ranges, lowercase_forms
from mmbpe.runtime.arrays import Int32s, Int64s, bounds_of, view

Stretches: TypeAlias = tuple[bytes, Int32s]
_Form: TypeAlias = Literal["NFC", "NFD", "NFKC", "NFKD"]

_BYTES_WORTH_A_SLICE = 100
_DOTTED_I = "İ"  # the one letter whose lowercase is two characters

_LARGEST_TABLE = 2_000_000
_LONGEST_REPLACED = 128
_CLUSTER_PARTS: dict[ClassName, int] = {
    "extend": kernel.EXTENDS,
    "prepend": kernel.PREPENDS,
    "control": kernel.CONTROL,
}


def _trim_end(text: bytes) -> bytes:
    text = text.rstrip(b" ")
    return text.decode().rstrip(" ▁").encode() if text.endswith("▁".encode()) else text


_QUICK_REPLACEMENTS: dict[Normalizer, Callable[[bytes], bytes]] = {
    TRIM_START: lambda text: text.lstrip(b" "),
    TRIM_END: _trim_end,
    COLLAPSE_SPACES: partial(re.compile(b"  +").sub, b" "),
}


def normalize(
    normalizers: Iterable[Normalizer], data: bytes, bounds: Int32s, *, continued: bool = False
) -> Stretches:
    """With `continued`, the first stretch goes on from a cut in a long document."""
    before = len(data) + len(bounds)
    for normalizer in normalizers:
        admit_growth(before, len(data), growth_of(normalizer))
        if continued and acts_on_the_start(normalizer):
            size = bounds[1]
            rest, later = _apply(normalizer, data[size:], bounds[1:] - size)
            data, bounds = data[:size] + rest, np.r_[bounds[:1], later + size]
        else:
            data, bounds = _apply(normalizer, data, bounds)
    admit_growth(before, len(data))
    return data, bounds


@lru_cache(maxsize=MOST_STAGES)
def growth_of(normalizer: Normalizer) -> int:
    """The most bytes that it makes of one, as far as that is its file's choice."""
    match normalizer:
        case Prepend(text):
            return 1 + len(text.encode())
        case Replace(old, new, is_regex) if len(new.encode()) > 1:
            shortest = compiled(old).shortest_match if is_regex else len(old.encode())
            return -(-len(new.encode()) // shortest)
        case CharacterMap():
            return _map_growth(normalizer)
    return 1


def suits_large_batches(rules: SplitRules) -> bool:
    """Not if they can make a text much longer: what is claimed for that grows with the batch."""
    parts = [part for part in rules.normalizers if not isinstance(part, Prepend)]
    is_unfolding = Transform("NFKC") in parts or Transform("NFKD") in parts
    return not is_unfolding and math.prod(map(growth_of, parts)) <= ORDINARY_GROWTH


def normalize_texts(normalizers: Iterable[Normalizer], texts: Iterable[str]) -> list[bytes]:
    return _parts(*normalize(normalizers, *_joined([text.encode() for text in texts])))


def token_spellings(rules: SplitRules) -> tuple[list[bytes], list[bytes]]:
    """By added token, what is looked for before normalizing and what after. One is empty."""
    tokens = rules.added_tokens
    contents = (token.content if token.normalized else "" for token in tokens)
    raw, normal = [], normalize_texts(rules.normalizers, contents)
    for index, token in enumerate(tokens):
        if is_symbol := rules.user_symbols and not token.special:
            normal[index] = token.content.encode()
        raw.append(b"" if token.normalized or is_symbol else token.content.encode())
    return raw, normal


def replace_text(data: bytes, bounds: Int32s, old: bytes, new: bytes) -> Stretches:
    if old == new or old not in data:
        return data, bounds
    if old == b" " and new == "▁".encode():
        data, new_bounds = mark_spaces(data, bounds.astype(np.int32))
        return data, view(new_bounds, np.int32)
    if len(old) > 1:  # a match could straddle two stretches
        return _joined([part.replace(old, new) for part in _parts(data, bounds)])
    places = np.flatnonzero(np.frombuffer(data, np.uint8) == old[0])
    growth = np.searchsorted(places, bounds) * (len(new) - 1)
    return data.replace(old, new), (bounds + growth).astype(np.int32)


def add_prefix(data: bytes, bounds: Int32s, prefix: bytes, chosen: NDArray[np.bool_]) -> Stretches:
    """Put `prefix` before the chosen stretches."""
    places = bounds[:-1][chosen]
    if not len(places):
        return data, bounds
    if len(places) * _BYTES_WORTH_A_SLICE < len(data):
        grown = prefix.join(_parts(data, np.r_[0, places, len(data)]))
    else:
        inserted = np.frombuffer(prefix * len(places), np.uint8)
        codes = np.frombuffer(data, np.uint8)
        grown = np.insert(codes, places.repeat(len(prefix)), inserted).tobytes()
    return grown, bounds + bounds_of(chosen * len(prefix), np.int32)


@cache
def class_mask(name: ClassName) -> NDArray[np.bool_]:
    """By code point, whether it is in the class."""
    mask = np.zeros(CODE_POINTS, np.bool_)
    for first, last in class_ranges(name):
        mask[first : last + 1] = True
    return mask


def _apply(normalizer: Normalizer, data: bytes, bounds: Int32s) -> Stretches:
    match normalizer:
        case Prepend(text):
            return add_prefix(data, bounds, text.encode(), bounds[1:] > bounds[:-1])
        case Replace(old, new, is_regex=False):
            return replace_text(data, bounds, old.encode(), new.encode())
        case Replace() if normalizer in _QUICK_REPLACEMENTS:
            return _joined(list(map(_QUICK_REPLACEMENTS[normalizer], _parts(data, bounds))))
        case CharacterMap():
            data, new_bounds = mapper(normalizer).rewrite(data, bounds.astype(np.int32))
            return data, view(new_bounds, np.int32)
        case Replace(old, new):
            return _each(compiled(old).backtracker.replacing(new), data, bounds)
        case Transform("StripLeft"):
            return _each(lambda text: text.lstrip(_whitespace()), data, bounds)
        case Transform("StripRight"):
            return _each(lambda text: text.rstrip(_whitespace()), data, bounds)
        case Transform("Lowercase"):
            return _each_beyond_ascii(_lowercase, data.lower(), bounds)
        case Transform("StripAccents"):
            return _each_beyond_ascii(_strip_accents, data, bounds)
        case Transform("NFC" | "NFD" | "NFKC" | "NFKD" as form):
            return _in_normal_form(form, data, bounds)
    raise AssertionError(normalizer)


def _parts(data: bytes, bounds: Int32s) -> list[bytes]:
    return [data[start:end] for start, end in pairwise(bounds.tolist())]


def _joined(parts: list[bytes]) -> Stretches:
    return b"".join(parts), bounds_of(list(map(len, parts)), np.int32)


def _each(change: Callable[[str], str], data: bytes, bounds: Int32s) -> Stretches:
    return _joined([part and change(part.decode()).encode() for part in _parts(data, bounds)])


def _each_beyond_ascii(change: Callable[[str], str], data: bytes, bounds: Int32s) -> Stretches:
    """For a change that keeps ASCII, and keeps every part of a text that it keeps."""
    if data.isascii():
        return data, bounds
    # Most text is mostly ASCII, so look only at the other characters and the byte before each.
    codes = np.frombuffer(data, np.uint8)
    wanted = codes >= 0x80
    wanted[:-1] |= wanted[1:].copy()
    sample = codes[wanted].tobytes().decode()
    if change(sample) == sample:
        return data, bounds
    parts = _parts(data, bounds)
    return _joined([part if part.isascii() else change(part.decode()).encode() for part in parts])


def code_points(text: str) -> NDArray[np.uint32]:
    return np.frombuffer(text.encode("utf-32-le"), "<u4")


def _in_normal_form(form: _Form, data: bytes, bounds: Int32s) -> Stretches:
    if data.isascii():
        return data, bounds
    spans = view(_doubt_finder(form).spans(data, np.ascontiguousarray(bounds, np.int32)), np.int32)
    parts: list[bytes] = []
    done, growth = 0, np.zeros(len(bounds), np.int32)
    for start, end in spans.reshape(-1, 2).tolist():
        text = data[start:end].decode()
        if (normal := _normal_form(form, text)) != text:
            parts += data[done:start], normal.encode()
            growth[bounds.searchsorted(np.int32(end))] += len(parts[-1]) - (end - start)
            done = end
    if not parts:
        return data, bounds
    return b"".join([*parts, data[done:]]), (bounds + growth.cumsum()).astype(np.int32)


@cache
def _doubt_finder(form: _Form) -> DoubtFinder:
    def is_inert(character: str) -> bool:
        """Only marks and Hangul's jamo can join, or change places with, what is before them."""
        may_join = unicodedata.category(character)[0] == "M" or "\u1100" <= character <= "\u11ff"
        return not may_join and unicodedata.is_normalized(form, character)

    return DoubtFinder(is_inert)


def _normal_form(form: _Form, text: str) -> str:
    """`text` normalized by Unicode 9, whatever version Python has.

    Unicode never changes how a character normalizes once it is assigned, so Python's result is
    right between the later characters. Those stay as they are, and nothing combines across them.
    """
    normal = unicodedata.normalize(form, text)
    if normal == text:
        return text
    later = np.flatnonzero(~class_mask("normalized")[code_points(text)]).tolist()
    if not later:
        return normal
    return "".join(
        unicodedata.normalize(form, text[before + 1 : place]) + text[place : place + 1]
        for before, place in pairwise([-1, *later, len(text)])
    )


def _strip_accents(text: str) -> str:
    codes = code_points(text)
    return codes[~class_mask("accent")[codes]].tobytes().decode("utf-32-le")


@cache
def _lowercase_table() -> NDArray[np.uint32]:
    table = np.arange(CODE_POINTS, dtype="<u4")
    for capital, small in lowercase_forms().items():
        table[ord(capital)] = ord(small[0])
    return table


def _lowercase(text: str) -> str:
    """Character by character: unlike `str.lower`, with no final sigma."""
    text = text.replace(_DOTTED_I, lowercase_forms()[_DOTTED_I])
    return _lowercase_table()[code_points(text)].tobytes().decode("utf-32-le")


@cache
def _whitespace() -> str:
    runs = class_ranges("whitespace")
    return "".join(chr(code) for first, last in runs for code in range(first, last + 1))


@lru_cache(maxsize=8)
def mapper(normalizer: CharacterMap) -> kernel.CharacterMapper:
    """Raises ValueError for a table that is damaged."""
    trie, texts = _trie_and_texts(normalizer)
    clusters = np.zeros(0 if normalizer.longest_match else CODE_POINTS, np.uint8)
    for name, kind in _CLUSTER_PARTS.items():
        for first, last in class_ranges(name):
            clusters[first : last + 1] = kind
    kept = sorted(map(str.encode, normalizer.kept), key=len, reverse=True)
    return kernel.CharacterMapper(trie, texts, clusters.tobytes(), kept)


@lru_cache(maxsize=8)
def later_bytes(normalizer: CharacterMap) -> frozenset[int]:
    """The bytes that begin a character other than the first, in some text that is replaced."""
    trie, _ = _trie_and_texts(normalizer)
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
def _map_growth(normalizer: CharacterMap) -> int:
    """The most bytes that it makes of one."""
    trie, texts = _trie_and_texts(normalizer)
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


def _trie_and_texts(normalizer: CharacterMap) -> tuple[Int64s, bytes]:
    table = b64decode(normalizer.table, validate=True)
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
