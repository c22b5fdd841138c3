"""A remote row group, with one request for each column that is needed.

Going from header to header beforehand would take a round trip for each page. So a page's header is
read as the stream reaches it, which is before pyarrow holds the page.
"""

from collections.abc import Callable, Iterator
from contextlib import ExitStack
from functools import partial
from typing import IO

from mmbpe.corpus.file_view import FileView
from mmbpe.corpus.formats.parquet_pages import PageHeader, pages_between
from mmbpe.corpus.source import Source


class _Chunk:
    def __init__(
        self, file: IO[bytes], start: int, end: int, on_page: Callable[[PageHeader], None]
    ) -> None:
        self._file, self.start, self.end, self._on_page = file, start, end, on_page
        self._pages, self._seen_to = pages_between(file, start, end), start

    def see_next_page(self) -> None:
        if page := next(self._pages, None):
            self._on_page(page)
        self._seen_to = page.end if page else self.end

    def blocks(self, start: int, stop: int) -> Iterator[bytes]:
        """Page by page, so that the stream never has to go far back."""
        while start < stop:
            while self._seen_to <= start:
                self.see_next_page()
            self._file.seek(start)
            yield self._file.read(min(self._seen_to, stop) - start)
            start = self._seen_to


class StreamedChunks(FileView):
    """A view of `source` that has only `extents`. `on_page` gets each one's number and pages."""

    def __init__(
        self,
        source: Source,
        extents: list[tuple[int, int]],
        on_page: Callable[[int, PageHeader], None],
    ) -> None:
        super().__init__(source.size)
        self._files = ExitStack()
        opened = ((self._files.enter_context(source.open(*each)), *each) for each in extents)
        self._chunks = [_Chunk(*each, partial(on_page, n)) for n, each in enumerate(opened)]

    def see_first_pages(self) -> None:
        for chunk in self._chunks:
            chunk.see_next_page()

    def read(self, size: int = -1) -> bytes:
        start, data = self._position, b""
        for chunk in self._chunks:
            if chunk.start <= start < chunk.end:
                stop = chunk.end if size < 0 else min(start + size, chunk.end)
                data = b"".join(chunk.blocks(start, stop))
        self._position += len(data)
        return data

    def close(self) -> None:
        self._files.close()
        super().close()
