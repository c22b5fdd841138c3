"""Reads a stretch of a view's tokens by a page of its index. See cache/read/views.py."""

from collections.abc import Callable
from typing import Final, final

from librt.strings import read_u64_le
from mypy_extensions import i64

from mmbpe.kernels.word_keys import low_bytes

_LONGEST_READ: Final = 1 << 19  # tokens, unless one document is longer


@final
class ViewPages:
    """A page is the rows of some documents, after that of the document before, and 8 more bytes.

    A row has where the document ends in the view, where it begins in the caches, and its number.
    """

    def __init__(self, end_bytes: i64, start_bytes: i64, number_bytes: i64, gap: i64) -> None:
        """Documents that follow each other within `gap` tokens are fetched in one read."""
        self.row_bytes = end_bytes + start_bytes + number_bytes
        self.start_at = end_bytes
        self.end_mask = i64(low_bytes(end_bytes))
        self.start_mask = i64(low_bytes(start_bytes))
        self.gap = gap

    def end(self, page: bytes, row: i64) -> i64:
        return i64(read_u64_le(page, row * self.row_bytes)) & self.end_mask

    def row_at(self, page: bytes, token: i64) -> i64:
        """The first that ends after `token`. Past the last row if none does."""
        low: i64 = 1
        high = self._rows(page)
        while low < high:
            middle = low + high >> 1
            if self.end(page, middle) > token:
                high = middle
            else:
                low = middle + 1
        return low

    def read(
        self, page: bytes, start: i64, stop: i64, size: i64, read: Callable[[int, int], bytes]
    ) -> bytes:
        """The tokens from `start`, up to `stop` or the page's end.

        `read` takes a position in the caches and a count, and gives `size` bytes for each token.
        """
        rows, row = self._rows(page), self.row_at(page, start)
        stop = min(stop, self.end(page, rows - 1))
        parts: list[bytes] = []
        while start < stop:
            low = start + self._shift(page, row)
            last, high = row, min(self.end(page, row), stop) + self._shift(page, row)
            while self.end(page, last) < stop and high - low < _LONGEST_READ:
                shift = self._shift(page, last + 1)
                if not 0 <= self.end(page, last) + shift - high <= self.gap:
                    break
                last += 1
                high = min(self.end(page, last), stop) + shift
            data = read(low, high - low) if low < high else b""
            while row <= last:
                end, shift = min(self.end(page, row), stop), self._shift(page, row) - low
                parts.append(data[(start + shift) * size : (end + shift) * size])
                start, row = end, row + 1
        return b"".join(parts)

    def _rows(self, page: bytes) -> i64:
        return (i64(len(page)) - 8) // self.row_bytes

    def _shift(self, page: bytes, row: i64) -> i64:
        """From a position of this row's document in the view to that in the caches."""
        start = i64(read_u64_le(page, row * self.row_bytes + self.start_at)) & self.start_mask
        return start - self.end(page, row - 1)
