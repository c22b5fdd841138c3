"""Finds a view's tokens and documents in its bases. cache/read/views.py has the format."""

from typing import Final, final

from librt.strings import read_u64_le
from librt.vecs import vec
from mypy_extensions import i64

from mmbpe.kernels.buffers import Array
from mmbpe.kernels.checked_reads import BULK_BYTES, Pages, Read
from mmbpe.kernels.word_keys import low_bytes

PAGE_ROWS: Final = 64

_LONGEST_READ: Final = 1 << 19  # tokens, unless one document is longer


@final
class ViewIndex:
    """A page has the rows of its documents from row 1 on. Row 0 is that of the document before."""

    def __init__(
        self, read: Read, documents: i64, widths: list[int], marks: Array, stride: i64, gap: i64
    ) -> None:
        """Documents that follow each other within `gap` tokens are fetched in one read."""
        self.documents, self.marks, self.stride, self.gap = documents, vec[i64](marks), stride, gap
        self.row_bytes: i64 = sum(widths)
        self.start_at: i64 = widths[0]
        self.end_mask, self.start_mask = i64(low_bytes(widths[0])), i64(low_bytes(widths[1]))
        row = self.row_bytes  # a field is read as 8 bytes, and the marks follow the last
        self.pages = Pages(read, 0, (documents + 1) * row + 8, PAGE_ROWS * row, row + 8)

    def document_span(self, document: i64) -> tuple[int, int]:
        page, row = self.pages.page(document // PAGE_ROWS, True), document % PAGE_ROWS
        return self._end(page, row), self._end(page, row + 1)

    def document_at(self, token: i64) -> i64:
        number = self._page_at(token)
        page = self.pages.page(number, True)
        return number * PAGE_ROWS + self._row_at(page, self._rows_in(number), token) - 1

    def read(self, start: i64, count: i64, size: i64, read: Read) -> bytes:
        """`read` takes a position in the bases and a count, and gives `size` bytes a token."""
        parts: list[bytes] = []
        stop = start + count
        while start < stop:
            number = self._page_at(start)
            page, rows = self.pages.page(number, count < BULK_BYTES), self._rows_in(number)
            row, page_stop = self._row_at(page, rows, start), min(stop, self._end(page, rows))
            while start < page_stop:
                last = self._last_nearby(page, row, page_stop)
                low = start + self._shift(page, row)
                high = min(self._end(page, last), stop) + self._shift(page, last)
                data = read(low, high - low)
                while row <= last:
                    end, shift = min(self._end(page, row), stop), self._shift(page, row) - low
                    parts.append(data[(start + shift) * size : (end + shift) * size])
                    start, row = end, row + 1
        return b"".join(parts)

    def _last_nearby(self, page: bytes, row: i64, stop: i64) -> i64:
        """The last of the rows that are to be read with `row`."""
        low = high = self._end(page, row) + self._shift(page, row)
        while self._end(page, row) < stop and high - low < _LONGEST_READ:
            shift = self._shift(page, row + 1)
            if not 0 <= self._end(page, row) + shift - high <= self.gap:
                break
            row += 1
            high = self._end(page, row) + shift
        return row

    def _page_at(self, token: i64) -> i64:
        marks, low, high = self.marks, i64(0), i64(len(self.marks)) - 1
        while low < high:
            middle = low + high >> 1
            if marks[middle] > token:
                high = middle
            else:
                low = middle + 1
        low *= self.stride
        high = min(low + self.stride - 1, (self.documents - 1) // PAGE_ROWS)
        while low < high:
            middle = low + high >> 1
            if self._end(self.pages.page(middle, True), PAGE_ROWS) > token:
                high = middle
            else:
                low = middle + 1
        return low

    def _row_at(self, page: bytes, rows: i64, token: i64) -> i64:
        """The first that ends after `token`. No load waits for another, as in a bisection."""
        row: i64 = 1
        for each in range(i64(1), rows):
            row += i64(self._end(page, each) <= token)
        return row

    def _rows_in(self, page: i64) -> i64:
        return min(i64(PAGE_ROWS), self.documents - page * PAGE_ROWS)

    def _end(self, page: bytes, row: i64) -> i64:
        return i64(read_u64_le(page, row * self.row_bytes)) & self.end_mask

    def _shift(self, page: bytes, row: i64) -> i64:
        """From a position of this row's document in the view to that in the bases."""
        start = i64(read_u64_le(page, row * self.row_bytes + self.start_at)) & self.start_mask
        return start - self._end(page, row - 1)
