"""`select --split`: train or val, by a hash of a document's ids.

Users' held-out sets rest on this hash, so it never changes. docs/selecting.md defines it.
"""

import operator
from numbers import Real

import numpy as np
from xxhash import xxh3_64_intdigest

from mmbpe.cache.read.token_cache import TokenCache, runs_of
from mmbpe.cache.select.hashes import hashes_of
from mmbpe.cache.select.passes import Bools, DocumentStretch, Facts
from mmbpe.cache.select.step import StretchStep
from mmbpe.errors import UsageError, require_at_least

_DEFAULT_VAL_FRACTION = 0.01


class HashSplit(StretchStep):
    label = "Splitting"

    def __init__(self, split: str, val_fraction: float | None, seed: int | None) -> None:
        if split not in ("train", "val"):
            raise UsageError(f"--split is train or val, not {split!r}.")
        fraction: object = _DEFAULT_VAL_FRACTION if val_fraction is None else val_fraction
        if not isinstance(fraction, Real) or not 0 < float(fraction) < 1:
            raise UsageError(f"--val-fraction must lie between 0 and 1, not {fraction!r}.")
        require_at_least(0, "--seed", seed)
        fraction, seed = float(fraction), operator.index(seed or 0)
        self.title = f"--split {split} --val-fraction {fraction}" + f" --seed {seed}" * bool(seed)
        self.identity = ["split", split, fraction, seed]
        self._keeps_val, self._threshold = split == "val", np.uint64(int(fraction * 2**64))
        # Mixed first, since xxh3 treats short inputs much alike under seeds that are close.
        self._seed = xxh3_64_intdigest(str(seed).encode())

    def seconds(self, documents: int, tokens: int) -> float:
        return documents * 3e-7 + tokens * 1.5e-9

    def keeps(self, stretch: DocumentStretch, facts: Facts) -> Bools:
        kept, documents = stretch.kept.copy(), np.flatnonzero(stretch.kept)
        is_val = hashes_of(stretch, documents, _as_uint32, self._seed) < self._threshold
        kept[documents] = is_val == self._keeps_val
        return kept


def _as_uint32(cache: TokenCache, start: int, count: int) -> bytes:
    """A document stays on its side when added tokens make the stored ids wider."""
    return np.frombuffer(runs_of(cache).raw_ids(start, count), cache.dtype).astype("<u4").tobytes()
