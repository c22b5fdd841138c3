"""The merges learned so far, which are all the state that a restart needs."""

import base64
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from mmbpe.kernels.pairs import ID_BITS, ID_MASK
from mmbpe.runtime.arrays import Int64s
from mmbpe.runtime.integrity import Format

CHECKPOINT = Format("mmbpe checkpoint", 1, "Delete it, and training starts again.")


@dataclass
class Learned:
    """For each merge, its pair's key and its count."""

    keys: list[int] = field(default_factory=list)
    counts: list[int] = field(default_factory=list)

    def __len__(self) -> int:
        return len(self.keys)

    def add(self, key: int, count: int) -> None:
        self.keys.append(key)
        self.counts.append(count)

    def pairs(self, start: int = 0, end: int | None = None) -> list[tuple[int, int]]:
        return [(key >> ID_BITS, key & ID_MASK) for key in self.keys[start:end]]

    def save(self, path: Path) -> None:
        rows = np.column_stack([np.reshape(self.pairs(), (-1, 2)), self.counts]).astype("<i8")
        CHECKPOINT.write(path, {"merges": base64.b64encode(rows.tobytes()).decode()})

    @classmethod
    def load(cls, path: Path) -> "Learned":
        """What `path` holds, or nothing yet if there is no such file."""
        if not path.exists():
            return cls()
        rows: Int64s = np.frombuffer(base64.b64decode(CHECKPOINT.read(path)["merges"]), "<i8")
        left, right, counts = rows.reshape(-1, 3).T
        return cls((left << ID_BITS | right).tolist(), counts.tolist())
