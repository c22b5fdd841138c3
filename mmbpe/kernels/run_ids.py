"""Finds a stretch of a cache's tokens in its runs. Every row of a batch comes this way."""

from typing import Any, final

from librt.vecs import vec
from mypy_extensions import i64

from mmbpe.kernels.buffers import Array


@final
class RunIds:
    def __init__(self, bounds: Array, shifts: Array, readers: Any, id_size: i64) -> None:
        """By run: its tokens' bounds, what to add to get positions in its segment, and an object
        whose `id_bytes` takes a position and a size in bytes."""
        self.bounds, self.shifts = vec[i64](bounds), vec[i64](shifts)
        self.readers, self.id_size = readers, id_size

    def read(self, start: i64, count: i64) -> bytes:
        if count == 0:
            return b""
        run, stop = self._run_at(start), start + count
        if stop <= self.bounds[run + 1]:
            return self._part(run, start, stop)
        parts: list[bytes] = []
        while start < stop:
            run = self._run_at(start)
            end = min(stop, self.bounds[run + 1])
            parts.append(self._part(run, start, end))
            start = end
        return b"".join(parts)

    def _run_at(self, token: i64) -> i64:
        bounds, low, high = self.bounds, i64(0), i64(len(self.bounds))
        while high - low > 1:
            middle = low + high >> 1
            if bounds[middle] > token:
                high = middle
            else:
                low = middle
        return low

    def _part(self, run: i64, start: i64, stop: i64) -> bytes:
        position, size = (start + self.shifts[run]) * self.id_size, (stop - start) * self.id_size
        data: bytes = self.readers[run].id_bytes(position, size)
        return data
