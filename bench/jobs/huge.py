"""Caches that stand for terabytes, of one segment under many names. See docs/benchmarks.md."""

import json
import os
import shutil
from collections.abc import Callable, Iterator
from contextlib import closing
from dataclasses import replace
from itertools import islice
from pathlib import Path
from time import perf_counter
from typing import Any
from unittest.mock import patch

import numpy as np

from bench.jobs.common import Answer
from mmbpe import Loader, TokenCache
from mmbpe.cache import layout
from mmbpe.cache.read.token_cache import manifest_of
from mmbpe.cache.segment import Run, Segment, SegmentWriter
from mmbpe.loader import packing, rows
from mmbpe.runtime.integrity import OutputFile, json_checksum

# Of the segment. The windows of both counts then repeat, after so many.
_TOKENS, _DOCUMENTS, _BLOCK_WINDOWS, _PACKED_WINDOWS = 3 << 24, 3 << 14, 3, 3 << 9
_SIZES: dict[str, Any] = {"batch_size": 8, "block_size": 4096, "rank": 255, "world_size": 256}
_LINKS_TO_A_FILE = 60_000  # ext4 allows 65,000
_PROMPT_TOKENS = 10_000  # the mask leaves out so many, and learns as many, in turn


def build(real: str, folder: str, size: int) -> Answer:
    """Not timed: `plain` and `masked` of `size` bytes, `small` of a tenth, and their states."""
    root, cache = Path(folder), TokenCache.open(real)
    segment = _write_segment(cache, root / "segment")
    count = -(-size // (2 * _TOKENS))
    plain = segment._replace(has_mask=False)
    _link(cache, root / "plain", plain, count | 1)
    _link(cache, root / "small", plain, count // 10 | 1)
    _link(cache, root / "masked", segment, count | 1)
    _link(cache, root / "five", segment, 5)
    with (
        _repeating(packing._Packer, _PACKED_WINDOWS, lambda packer: packer._windows),
        _repeating(rows.KeptBlocks, _BLOCK_WINDOWS, lambda _: _BLOCK_WINDOWS * (count | 1)),
    ):
        Loader(root / "masked", **_SIZES)
        for kind in (None, "documents"):
            mixed = Loader([root / "plain", root / "small"], packing=kind, **_SIZES)
            state = mixed.state_dict(step=_late_step(mixed))
            (root / f"{kind}.json").write_text(json.dumps(state))
    return {"segments": count | 1, "documents": (count | 1) * _DOCUMENTS}


def first_batch(folder: str, name: str, packing: str | None, start: str) -> Answer:
    """The whole process is timed, with the check of its batch against the segment."""
    root = Path(folder)
    if start == "new mix":
        loader = Loader({root / name: 0.7, root / "small": 0.3}, packing=packing, **_SIZES)
        state = json.loads((root / f"{packing}.json").read_text())
        loader.load_state_dict(state, new_mix=True)
    else:
        loader = Loader(root / name, packing=packing, **_SIZES)
        state = loader.state_dict(step=_late_step(loader) * (start == "late"))
        loader.load_state_dict(state)
    inputs, targets = next(loader)
    data = np.memmap(root / "segment", mode="r")
    ids, bounds = data.view("<u2"), [0, *data[-8 * _DOCUMENTS :].view("<i8").tolist()]
    for row, documents in zip(inputs, loader.explain(state["step"]), strict=True):
        numbers = [number % _DOCUMENTS for _, number in documents]
        text = b"".join(ids[bounds[number] : bounds[number + 1]].tobytes() for number in numbers)
        if row.astype("<u2").tobytes()[: len(text)] not in text:
            raise AssertionError("A row is not made of the documents that `explain` names.")
    if not (targets >= 0).any(axis=1).all():
        raise AssertionError("A row has no target.")
    return {"step": state["step"]}


def count(path: str, packing: str | None) -> Answer:
    """The time for a million documents, or for the mask of a billion tokens."""
    cache = TokenCache.open(path)
    for stored in cache.path.glob(f"*{layout.COUNTS_SUFFIX}"):
        stored.unlink()
    started = perf_counter()
    Loader(cache, packing=packing, **_SIZES)
    amount = len(cache) / 1e6 if packing else len(cache.tokens) / 1e9
    return {"seconds": (perf_counter() - started) / amount}


def _late_step(loader: Loader) -> int:
    return loader.blocks_per_epoch * 9 // 10 // int(_SIZES["batch_size"] * _SIZES["world_size"])


def _write_segment(real: TokenCache, path: Path) -> Segment:
    ends = np.resize(real.lengths, _DOCUMENTS).cumsum()
    ids, mask = np.resize(real.tokens[:_TOKENS], _TOKENS), np.arange(2).repeat(_PROMPT_TOKENS) > 0
    with (
        path.open("wb") as file,
        closing(SegmentWriter(OutputFile(file), path.parent, real.dtype, False)) as writer,
    ):
        writer.append(ids, ends * _TOKENS // ends[-1], ends * 0, np.resize(mask, _TOKENS))
        return writer.finish()


def _link(real: TokenCache, folder: Path, segment: Segment, count: int) -> None:
    (segments := folder / layout.OWN_SEGMENTS).mkdir(parents=True)
    named = [segment._replace(checksum=json_checksum(number)) for number in range(count)]
    for number, each in enumerate(named):
        if number % _LINKS_TO_A_FILE:
            os.link(named[number - 1].path_in(segments), each.path_in(segments))
        else:
            shutil.copyfile(folder.parent / "segment", each.path_in(segments))
    shutil.copy(real.path / layout.TOKEN_LENGTHS, folder)
    runs = [Run(each, 0, _TOKENS, 0, _DOCUMENTS) for each in named]
    changes: dict[str, Any] = {"identity": json_checksum(folder.name), "sources": None}
    replace(manifest_of(real), runs=runs, portable=True, **changes).write(folder)


def _repeating(owner: Any, period: int, windows_of: Callable[[Any], int]) -> Any:
    """Count one period and repeat it. The last two windows are counted, and the first compared."""
    really = owner._counted

    def counted(self: Any, first: int) -> Iterator[Any]:
        known, last = list(islice(really(self, 0), period)), windows_of(self) - 1
        yield from (known[window % period] for window in range(first, last))
        if next(really(self, last - 1)) != known[(last - 1) % period]:
            raise AssertionError("The windows do not repeat.")
        yield from really(self, last)

    return patch.object(owner, "_counted", counted)
