"""The merges learned so far, which are all the state that a restart needs."""

import base64
import time
from array import array
from pathlib import Path

import numpy as np

from mmbpe.kernels.pairs import ID_BITS, ID_MASK
from mmbpe.runtime.arrays import Int32s, Int64s
from mmbpe.runtime.integrity import StoredFormat

CHECKPOINT = StoredFormat("mmbpe checkpoint", 1, "Delete it, and training starts again.")

_HOT_PAIRS_PER_MERGE = 4  # about what the rounds come to, for a checkpoint that does not say
_LEAST_SECONDS_BETWEEN_SAVES = 0.25
_WORK_PER_SAVE = 30  # so that saving in the middle of a round takes 3% of the time at most


class Learned:
    """For each merge, its pair's key and its count."""

    def __init__(self) -> None:
        self.keys, self.counts = array("q"), array("q")
        self.hot_guess = 0  # how many hot pairs the next round should try
        self._next_save = time.monotonic() + _LEAST_SECONDS_BETWEEN_SAVES

    def __len__(self) -> int:
        return len(self.keys)

    def add(self, keys: list[int], counts: list[int]) -> None:
        self.keys.extend(keys)
        self.counts.extend(counts)

    def pairs(self, start: int = 0, end: int | None = None) -> Int32s:
        """Rows of left and right id."""
        keys = np.array(self.keys[start:end], np.int64)
        return np.column_stack([keys >> ID_BITS, keys & ID_MASK]).astype(np.int32)

    def save(self, path: Path) -> None:
        started = time.monotonic()
        merges = base64.b64encode(np.column_stack([self.pairs(), self.counts]).astype("<i8").data)
        fields = {"merges": merges.decode(), "hot_pairs": self.hot_guess}
        del merges
        CHECKPOINT.write(path, fields)
        now = time.monotonic()
        self._next_save = now + max(_WORK_PER_SAVE * (now - started), _LEAST_SECONDS_BETWEEN_SAVES)

    def save_if_due(self, path: Path) -> None:
        if time.monotonic() >= self._next_save:
            self.save(path)

    @classmethod
    def load(cls, path: Path) -> "Learned":
        """What `path` holds, or nothing yet if there is no such file."""
        learned = cls()
        if path.exists():
            fields = CHECKPOINT.read(path)
            rows: Int64s = np.frombuffer(base64.b64decode(fields["merges"]), "<i8")
            left, right, counts = rows.astype(np.int64).reshape(-1, 3).T
            learned.keys.frombytes((left << ID_BITS | right).tobytes())
            learned.counts.frombytes(counts.tobytes())
            learned.hot_guess = fields.get("hot_pairs", _HOT_PAIRS_PER_MERGE * len(learned))
        return learned
