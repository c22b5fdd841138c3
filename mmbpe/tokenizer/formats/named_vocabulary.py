"""Builds a `Model` from the vocabulary and merges that a file names by strings."""

import json
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from operator import add
from pathlib import Path
from typing import Any

import numpy as np

from mmbpe.errors import Error
from mmbpe.runtime.arrays import Int32s
from mmbpe.runtime.files import explained_os_errors

_MOST_UNUSED_IDS = 1 << 20


class Malformed(Exception):
    """The file breaks the rules of its own format. The message says how."""


class Unsupported(Exception):
    """The file asks for something that would change ids. The message names it."""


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
    except (TypeError, ValueError, AttributeError, IndexError, RecursionError) as error:
        raise Error(f"{damaged}: {str(error).rstrip('.')}. {remedy}") from error


def names_by_id(ids: dict[str, int]) -> tuple[str | None, ...]:
    "".join(ids).encode()  # JSON can hold lone surrogates
    if not ids or set(map(type, ids.values())) != {int}:
        raise Malformed("its vocabulary does not map tokens to whole numbers")
    numbers = list(ids.values())
    if numbers == list(range(len(ids))):
        return tuple(ids)
    if min(numbers) < 0 or max(numbers) > len(ids) + _MOST_UNUSED_IDS:
        raise Malformed(f"its {len(ids):,} tokens have ids from {min(numbers)} to {max(numbers)}")
    names: list[str | None] = [None] * (max(numbers) + 1)
    for name, id_ in ids.items():
        if names[id_] is not None:
            raise Malformed(f"{names[id_]!r} and {name!r} both have the id {id_}")
        names[id_] = name
    return tuple(names)


def merge_parts(merges: Sequence[Any]) -> list[str]:
    """Left, right, left, right... from merges written as `"a b"` or as `["a", "b"]`."""
    if not merges:
        return []
    if isinstance(merges[0], str):
        parts = " ".join(merges).split(" ")
    else:
        parts = [part for merge in merges for part in merge]
    if len(parts) != 2 * len(merges):
        split = (merge.split(" ") if isinstance(merge, str) else merge for merge in merges)
        number = next(number for number, merge in enumerate(split, 1) if len(merge) != 2)
        raise Malformed(f"merge {number:,} is not a pair of tokens")
    return parts


def merge_ids(parts: list[str], ids: dict[str, int], names: tuple[str | None, ...]) -> Int32s:
    """The rows of `Model.merges`. Of a pair that is listed twice the later counts."""
    count = len(parts) // 2
    merges = np.empty((count, 3), np.int32)
    try:
        merges[:, :2] = np.fromiter(map(ids.__getitem__, parts), np.int32).reshape(count, 2)
        merged = tuple(map(add, parts[::2], parts[1::2]))
        first = ids[merged[0]] if merged else 0
        if merged == names[first : first + count]:  # as in most files, and quicker to see
            merges[:, 2] = np.arange(first, first + count)
        else:
            merges[:, 2] = np.fromiter(map(ids.__getitem__, merged), np.int32, count)
    except KeyError as name:
        raise Malformed(f"a merge needs the token {name}, which the vocabulary lacks") from None
    pairs = merges[:, 0].astype(np.int64) << 32 | merges[:, 1]
    if np.diff(np.sort(pairs)).all():
        return merges
    _, from_end = np.unique(pairs[::-1], return_index=True)
    return merges[np.sort(count - 1 - from_end)]
