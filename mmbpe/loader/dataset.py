"""A cache as fixed blocks of inputs and next-token targets."""

from typing import Any, SupportsIndex

import numpy as np

from mmbpe.cache.read.token_cache import TokenCache, as_cache, runs_of
from mmbpe.cache.read.tokens import position_in
from mmbpe.errors import require_at_least
from mmbpe.keywords import keywords_checked
from mmbpe.loader.rows import blocks_in
from mmbpe.loader.targets import NO_LOSS, SkippedRows, blocks_without_target, learn_only_last
from mmbpe.runtime.files import StrPath


class BlockDataset:
    """A map-style dataset for PyTorch's `DataLoader`. Tokens that fill no last block are left out.

    >>> cache = mmbpe.encode(texts=["1 2 3 4 5"], tokenizer=gpt2)
    >>> cache.tokens[:].tolist()
    [16, 362, 513, 604, 642, 50256]
    >>> dataset = mmbpe.BlockDataset(cache, block_size=2)
    >>> len(dataset), dataset[1]
    (2, (array([513, 604]), array([604, 642])))

    A target that the cache's loss mask leaves out is -100, and a block with no other target is
    left out unless `require_targets=False`. `as_dict=True` gives `input_ids` and `labels` as
    transformers expects them: not shifted, since its models do that.
    """

    @keywords_checked
    def __init__(
        self,
        cache: TokenCache | StrPath,
        block_size: int,
        *,
        as_dict: bool = False,
        require_targets: bool = True,
    ) -> None:
        require_at_least(1, "block_size", block_size)
        self._cache, self._block_size = as_cache(cache), int(block_size)
        self._as_dict, self._skipped = as_dict, SkippedRows()
        runs = runs_of(self._cache)
        self._blocks = blocks_in(runs.tokens, self._block_size)
        if require_targets:
            self._skipped = blocks_without_target(runs, 0, self._blocks, self._block_size)

    def __len__(self) -> int:
        return self._blocks - len(self._skipped)

    def __getitem__(self, index: SupportsIndex) -> Any:
        block = self._skipped.one_among_all(position_in(len(self), index, "block"))
        start = block * self._block_size
        runs = runs_of(self._cache)
        learned = ids = np.frombuffer(runs.raw_ids(start, self._block_size + 1), runs.dtype)
        if runs.has_mask:
            learned = np.where(runs.mask(start, start + len(ids)), ids, np.int64(NO_LOSS))
        if self._as_dict:
            part = slice(1, None) if runs.has_mask and learn_only_last(learned[1:]) else slice(-1)
            ids, learned = ids[part].astype(np.int64), learned[part].astype(np.int64)
            return {"input_ids": ids, "labels": learned}
        return ids[:-1].astype(np.int64), learned[1:].astype(np.int64)
