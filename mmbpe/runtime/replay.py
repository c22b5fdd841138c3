"""Goes through a long sequence again without making it again, or holding it in memory."""

import pickle
import tempfile
from collections.abc import Iterable, Iterator
from itertools import islice
from typing import IO, Generic, TypeVar

from mmbpe.runtime.files import explained_os_errors

Item = TypeVar("Item")

_ITEMS_IN_A_PAGE = 2048


class Replay(Generic[Item]):
    """Draws each of `items` once, when it is first needed. Full pages go to a nameless file."""

    def __init__(self, items: Iterable[Item]) -> None:
        self._fresh = iter(items)
        self._failure: BaseException | None = None
        self._latest: list[Item] = []
        self._file: IO[bytes] | None = None
        self._page_bounds = [0]

    def __iter__(self) -> Iterator[Item]:
        position = 0
        while True:
            page, within = divmod(position, _ITEMS_IN_A_PAGE)
            if page < len(self._page_bounds) - 1:
                items = self._page(page)[within:]
            elif not (items := self._latest[within:] or self._draw()):
                return
            position += len(items)
            yield from items

    def drawn(self) -> "Replay[Item]":
        """With all of `items` drawn now."""
        while True:
            self._latest += islice(self._fresh, _ITEMS_IN_A_PAGE - len(self._latest))
            if len(self._latest) < _ITEMS_IN_A_PAGE:
                return self
            self._put_away()

    def __del__(self) -> None:
        if self._file:
            self._file.close()

    def _draw(self) -> list[Item]:
        if self._failure:  # a generator that has failed would seem to have ended
            raise self._failure
        try:
            for item in self._fresh:
                self._latest.append(item)
                if len(self._latest) == _ITEMS_IN_A_PAGE:
                    self._put_away()
                return [item]
        except BaseException as failure:
            self._failure = failure
            raise
        return []

    def _put_away(self) -> None:
        with explained_os_errors(tempfile.gettempdir()):
            self._file = self._file or tempfile.TemporaryFile()  # noqa: SIM115
            self._file.seek(self._page_bounds[-1])
            pickle.dump(self._latest, self._file, pickle.HIGHEST_PROTOCOL)
            self._file.flush()
            self._page_bounds.append(self._file.tell())
        self._latest = []

    def _page(self, number: int) -> list[Item]:
        assert self._file is not None
        self._file.seek(self._page_bounds[number])
        page: list[Item] = pickle.load(self._file)
        return page
