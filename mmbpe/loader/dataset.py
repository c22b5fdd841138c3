"""A cache as fixed blocks of inputs and next-token targets."""

from typing import SupportsIndex

import numpy as np

from mmbpe.cache.read.token_cache import TokenCache, as_cache, runs_of
from mmbpe.cache.read.tokens import position_in
from mmbpe.errors import require_at_least
from mmbpe.runtime.arrays import Int64s
from mmbpe.runtime.files import StrPath


def blocks_in(tokens: int, block_size: int) -> int:
    """A block's last target is the next block's first input, so one token is never an input."""
    return max(tokens - 1, 0) // block_size


class BlockDataset:
    """A map-style dataset for PyTorch's `DataLoader`. Tokens that fill no last block are left out.

    >>> cache.tokens[:]
    array([10, 11, 12, 13, 14, 15], dtype=uint16)
    >>> dataset = BlockDataset(cache, block_size=2)
    >>> len(dataset), dataset[1]
    (2, (array([12, 13]), array([13, 14])))
    """

    def __init__(self, cache: TokenCache | StrPath, block_size: int) -> None:
        require_at_least(1, "block_size", block_size)
        self._cache, self._block_size = as_cache(cache), int(block_size)

    def __len__(self) -> int:
        return blocks_in(runs_of(self._cache).tokens, self._block_size)

    def __getitem__(self, index: SupportsIndex) -> tuple[Int64s, Int64s]:
        start = position_in(len(self), index, "block") * self._block_size
        runs = runs_of(self._cache)
        ids = np.frombuffer(runs.raw_ids(start, self._block_size + 1), runs.dtype)
        return ids[:-1].astype(np.int64), ids[1:].astype(np.int64)
