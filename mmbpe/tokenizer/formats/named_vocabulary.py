"""What the formats share: their errors, and a vocabulary and merges that are named by strings."""

import json
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from heapq import heapify, heappop, heappush
from itertools import chain, count
from operator import add, eq
from pathlib import Path
from typing import Any, AnyStr

import numpy as np

from mmbpe.errors import Error
from mmbpe.kernels.name_lists import json_members, name_pairs
from mmbpe.pretokenize.limits import require_within
from mmbpe.runtime.arrays import Int32s
from mmbpe.runtime.budget import PastLimit
from mmbpe.runtime.files import explained_os_errors
from mmbpe.tokenizer.model import Model, short_slices

_MOST_UNUSED_IDS = 1 << 20
_DEEPEST_NESTING = 32
_TOO_DEEP = f"Its JSON nests more than {_DEEPEST_NESTING} deep, which is the limit."

_LONGEST_TOKEN = 65_536


class Malformed(Exception):
    """The file breaks the rules of its own format. The message says how."""


class Unsupported(Exception):
    """The file asks for something that would change ids. The message names it."""


class OtherIds(Exception):
    """A format cannot give the tokenizer's ids. The message says why."""


@contextmanager
def reading(path: Path) -> Iterator[None]:
    """Turn whatever is wrong with a tokenizer file into an error that names it."""
    damaged = f"{path} is damaged or not a tokenizer file"
    remedy = "Check the path, or get the file again."
    try:
        with explained_os_errors(path):
            yield
    except Unsupported as what:
        raise Error(
            f"{path} uses {what}, which mmbpe does not support.\n"
            "Ignoring it would change the ids: take it out of the file, or use another tokenizer."
        ) from None
    except PastLimit as limit:
        raise PastLimit(f"{path} is past a limit on tokenizers. {limit}") from None
    except Malformed as how:
        raise Error(f"{damaged}: {how}. {remedy}") from None
    except json.JSONDecodeError as error:
        raise Error(
            f"{damaged}: its JSON breaks off or is invalid at line {error.lineno}. {remedy}"
        ) from None
    except UnicodeError:
        raise Error(f"{damaged}: it is not valid UTF-8. {remedy}") from None
    except KeyError as key:
        raise Error(f"{damaged}: it lacks the field {key}. {remedy}") from None
    except RecursionError:
        raise PastLimit(f"{path} is past a limit on tokenizers. {_TOO_DEEP}") from None
    except (TypeError, ValueError, AttributeError, IndexError, OverflowError) as error:
        raise Error(f"{damaged}: {str(error).rstrip('.')}. {remedy}") from error


def size_of_json(value: Any) -> int:
    """How many values it holds. Refuses nesting that is too deep to copy or to save."""
    size, level = 0, [value]
    for _ in range(_DEEPEST_NESTING):
        size += len(level)
        holders = (v.values() if type(v) is dict else v for v in level if type(v) in (dict, list))
        if not (level := list(chain.from_iterable(holders))):
            return size
    raise PastLimit(_TOO_DEEP)


def is_in_order(ids: dict[str, int]) -> bool:
    return all(map(eq, ids.values(), count()))


def names_by_id(ids: dict[str, int]) -> tuple[str | None, ...]:
    sum(map(len, map(str.encode, ids)))  # fails on a lone surrogate, which JSON can hold
    numbers = ids.values()
    if set(map(type, numbers)) != {int}:
        raise Malformed("its vocabulary does not map tokens to whole numbers")
    if is_in_order(ids):
        return tuple(ids)
    if min(numbers) < 0:
        raise Malformed(f"a token has the id {min(numbers)}")
    require_within(_MOST_UNUSED_IDS, max(numbers) - len(ids), "It leaves over {} ids unused")
    names: list[str | None] = [None] * (max(numbers) + 1)
    for name, id_ in ids.items():
        if names[id_] is not None:
            raise Malformed(f"{names[id_]!r} and {name!r} both have the id {id_}")
        names[id_] = name
    return tuple(names)


def merge_parts(merges: Sequence[Any], first: int = 1) -> list[str]:
    """Left, right, left, right... from merges written as `"a b"` or as `["a", "b"]`."""
    if not merges:
        return []
    if isinstance(merges[0], str):
        parts = " ".join(merges).split(" ")
    else:
        parts = list(chain.from_iterable(merges))
    if len(parts) != 2 * len(merges):
        split = (merge.split(" ") if isinstance(merge, str) else merge for merge in merges)
        number = next(number for number, merge in enumerate(split, first) if len(merge) != 2)
        raise Malformed(f"merge {number:,} is not a pair of tokens")
    return parts


def merge_rows(parts: list[str], ids: dict[str, int], names: Sequence[str] = ()) -> Int32s:
    """The left, right and merged id of each merge. `names`, if given, are by id."""
    rows = np.empty((len(parts) // 2, 3), np.int32)
    merged = list(map(add, parts[::2], parts[1::2]))
    try:
        rows[:, :2] = np.fromiter(map(ids.__getitem__, parts), np.int32).reshape(-1, 2)
        first = ids[merged[0]] if merged else 0
        if merged == names[first : first + len(rows)]:  # as in most files, and quicker to see
            rows[:, 2] = np.arange(first, first + len(rows))
        else:
            rows[:, 2] = np.fromiter(map(ids.__getitem__, merged), np.int32)
    except KeyError as name:
        raise Malformed(f"a merge needs the token {name}, which the vocabulary lacks") from None
    return rows


def joined_merges(rows: Iterable[Int32s]) -> Int32s:
    """`Bpe.merges`. Of a pair that is listed twice the later counts."""
    merges = np.concatenate([np.zeros((0, 3), np.int32), *rows])
    pairs = merges[:, 0].astype(np.int64) << 32 | merges[:, 1]
    if np.diff(np.sort(pairs)).all():
        return merges
    _, from_end = np.unique(pairs[::-1], return_index=True)
    return merges[np.sort(len(merges) - 1 - from_end)]


def vocabulary_members(model: Model, before: bytes, colon: bytes) -> Iterator[bytes]:
    """As `json_members` lays them out."""
    names = tuple(model.names)
    for part in short_slices(model.name_lengths):
        yield json_members(names, part.start, part.stop, before, colon)


def merge_pairs(
    model: Model, layout: tuple[bytes, bytes, bytes], *, quoted: bool
) -> Iterator[bytes]:
    """As `name_pairs` lays them out."""
    merges, names = model.bpe().merges, tuple(model.names)
    for part in short_slices(model.name_lengths[merges[:, 2]]):
        yield name_pairs(names, merges[part].ravel(), layout, quoted)


def without_first_comma(texts: Iterator[bytes]) -> Iterator[bytes]:
    for number, text in enumerate(filter(None, texts)):
        yield text if number else text.removeprefix(b",")


def last_parts(token: AnyStr, ranks: Mapping[AnyStr, float]) -> tuple[AnyStr, AnyStr] | None:
    """The two parts from which the token comes about, if it does.

    tiktoken and SentencePiece list no merges: any two neighbours that spell a token are joined,
    those of the lowest rank first. Yet wherever a token comes about, no merge has crossed its
    ends, so it comes about from the same two parts as it does alone. One merge for each token
    therefore gives the same ids.
    """
    count = size = len(token)
    if size > _LONGEST_TOKEN:
        require_within(_LONGEST_TOKEN, size, "A ranked token has a length of {}")
    # By the start of each part, its end, and the start of the part before it.
    ends, starts = list(range(1, size + 2)), list(range(-1, size))
    get = ranks.get
    pairs = [
        (r, at, at + 2) for at in range(size - 1) if (r := get(token[at : at + 2])) is not None
    ]
    heapify(pairs)
    while count > 2 and pairs:
        _, start, end = heappop(pairs)
        if ends[middle := ends[start]] != end:  # one of the two has joined another since
            continue
        ends[start], ends[middle], starts[end] = end, -1, start
        count -= 1
        if start and (rank := get(token[starts[start] : end])) is not None:
            heappush(pairs, (rank, starts[start], end))
        if end < size and (rank := get(token[start : ends[end]])) is not None:
            heappush(pairs, (rank, start, ends[end]))
    return (token[: ends[0]], token[ends[0] :]) if count == 2 else None
