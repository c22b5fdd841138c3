"""`info --by`: documents and tokens for each value of a column, or each tenth of its numbers.

Every count is exact. Memory is bounded by going over the column several times.
"""

import json
from collections.abc import Callable, Iterator
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from mmbpe.cache.columns import column_chunks, column_names, reader_of
from mmbpe.cache.columns.values import array_of
from mmbpe.cache.export.chunks import document_bounds
from mmbpe.cache.read.token_cache import TokenCache, runs_of
from mmbpe.corpus.formats.arrow_values import bits_of
from mmbpe.corpus.records import widened
from mmbpe.runtime.arrays import Int64s
from mmbpe.runtime.integrity import Json
from mmbpe.runtime.sizes import MIB

_FEW_NUMBERS = 20  # so many distinct ones are listed, as for scores from 0 to 5
_QUANTILES = 10
_MOST_VALUES, _MOST_CHARACTERS = 50_000, 4 * MIB  # that are counted at once
_DIGIT_BITS = 16
_SIGN = np.uint64(1 << 63)

_Chunks: TypeAlias = Callable[[], Iterator[tuple[Any, Int64s]]]  # arrays, with the tokens of each
_Counts: TypeAlias = dict[Any, list[int]]  # documents and tokens


def summary_by(cache: TokenCache, name: str, top: int | None, most: int | None = None) -> Json:
    """`groups` has the `top` values by tokens, or ranges. The nulls and the `others` are apart.

    `most` limits the values where there is no `top`, but leaves numbers to their ranges.
    """
    is_length = name == "tokens" and name not in column_names(cache)
    readers = [] if is_length else [reader_of(cache, name)]
    kind = "int64" if is_length else readers[0].type

    def chunks() -> Iterator[tuple[Any, Int64s]]:
        for lengths in map(np.diff, document_bounds(cache)) if is_length else ():
            yield array_of(lengths.tolist(), kind), lengths
        for start, stop, [array] in (
            () if is_length else column_chunks(cache, readers, 0, len(cache))
        ):
            yield array, np.diff(runs_of(cache).document_bounds(start, stop))

    nulls = [0, 0]
    for array, lengths in chunks():
        own = lengths if kind == "null" else lengths[~bits_of(array, 0)]
        nulls = [nulls[0] + len(own), nulls[1] + int(own.sum())]
    if kind.startswith(("int", "uint", "float")) and top is None:
        groups = _by_number(chunks, kind, len(cache) - nulls[0])
    else:
        groups = _by_value(chunks, kind)[: most if top is None else top]
    documents = len(cache) - nulls[0] - sum(group["documents"] for group in groups)
    tokens = len(cache.tokens) - nulls[1] - sum(group["tokens"] for group in groups)
    return {
        "column": name,
        "type": kind,
        "groups": groups,
        "others": _group([documents, tokens]),
        "nulls": _group(nulls),
    }


def _group(counts: Any, **about: object) -> Json:
    return {**about, "documents": int(counts[0]), "tokens": int(counts[1])}


def _by_value(chunks: _Chunks, kind: str) -> list[Json]:
    """Of too many values, those with the most tokens are found first, as by Misra and Gries."""
    is_list = kind.startswith("list")

    def rows() -> Iterator[Iterator[tuple[Any, int]]]:
        for array, lengths in chunks():
            pairs = zip(array.to_pylist(), lengths.tolist(), strict=True)
            yield ((json.dumps(v) if is_list else v, n) for v, n in pairs if v is not None)

    counts: _Counts = {}
    characters, is_exact = 0, True
    for chunk in rows():
        for value, tokens in chunk:
            if (own := counts.get(value)) is None:
                own = counts[value] = [0, 0]
                characters += len(value) if type(value) is str else 0
            own[0] += 1
            own[1] += tokens
            if len(counts) > _MOST_VALUES or characters > _MOST_CHARACTERS:
                counts, is_exact = _heavier_half(counts), False
                characters = sum(len(each) for each in counts if type(each) is str)
    if not is_exact:
        counts = {value: [0, 0] for value in counts}
        for chunk in rows():
            for value, tokens in chunk:
                if own := counts.get(value):
                    own[0] += 1
                    own[1] += tokens
    ranked = sorted(counts.items(), key=lambda item: (-item[1][1], item[0]))
    return [
        _group(own, value=json.loads(it) if is_list else _shown(it, kind)) for it, own in ranked
    ]


def _heavier_half(counts: _Counts) -> _Counts:
    ranked = sorted(counts.items(), key=lambda item: -item[1][1])
    median = ranked[len(ranked) // 2][1][1]
    return {value: [0, own[1] - median] for value, own in ranked[: len(ranked) // 2]}


def _shown(value: Any, kind: str) -> Any:
    return widened(value) if kind == "float32" else value


def _by_number(chunks: _Chunks, kind: str, total: int) -> list[Json]:
    def numbers() -> Iterator[tuple[NDArray[Any], Int64s]]:
        for array, lengths in chunks():
            stored = np.frombuffer(array.buffers()[1], kind)[array.offset :][: len(array)]
            if (is_valid := bits_of(array, 0)).any():
                yield stored[is_valid] + 0, lengths[is_valid]  # which makes one of 0.0 and -0.0

    distinct = np.zeros(0, kind)
    for values, _ in numbers():
        if len(distinct := np.union1d(distinct, values)) > _FEW_NUMBERS:
            break
    are_few = len(distinct) <= _FEW_NUMBERS
    if are_few:
        starts = _keys_of(distinct)
    else:
        ranks = [total * step // _QUANTILES for step in range(_QUANTILES)]
        starts = np.unique(_keys_at(lambda: (_keys_of(each) for each, _ in numbers()), ranks))
    counts = np.zeros((len(starts), 2), np.int64)
    ends: list[list[Any]] = [[] for _ in starts]
    for values, lengths in numbers():
        places = starts.searchsorted(_keys_of(values), "right") - 1
        for place in np.unique(places).tolist():
            own = values[is_own := places == place]
            counts[place] += len(own), lengths[is_own].sum()
            both = [*ends[place], own.min().item(), own.max().item()]
            ends[place] = [min(both), max(both)]
    shown = ([_shown(end, kind) for end in both] for both in ends)
    return [
        _group(own, value=least) if are_few else _group(own, min=least, max=most)
        for own, (least, most) in zip(counts, shown, strict=True)
    ]


def _keys_of(numbers: NDArray[Any]) -> NDArray[np.uint64]:
    """Whole numbers in the same order."""
    if numbers.dtype.kind == "f":
        bits = numbers.astype(np.float64).view(np.uint64)
        return np.where(numbers < 0, ~bits, bits | _SIGN)
    return numbers if numbers.dtype.kind == "u" else numbers.view(np.uint64) ^ _SIGN


def _keys_at(keys: Callable[[], Iterator[NDArray[np.uint64]]], ranks: list[int]) -> Any:
    """Those that sorting would put at `ranks`. Each pass finds the next digit of all of them."""
    digits, found = 1 << _DIGIT_BITS, [(0, rank) for rank in ranks]
    for shift in range(64 - _DIGIT_BITS, -1, -_DIGIT_BITS):
        counts = {start: np.zeros(digits, np.int64) for start, _ in found}
        for chunk in keys():
            starts, next_digits = np.divmod(chunk >> np.uint64(shift), np.uint64(digits))
            for start, own in counts.items():
                own += np.bincount(next_digits[starts == start].astype(np.int64), minlength=digits)
        for at, (start, rank) in enumerate(found):
            digit = int(counts[start].cumsum().searchsorted(rank, "right"))
            found[at] = start * digits + digit, rank - int(counts[start][:digit].sum())
    return np.array([key for key, _ in found], np.uint64)
