"""Fetches ahead of the readers, in bounded memory, and fetches next to nothing twice.

A download is a window that slides over a stretch of an object. It outlives its reader, since
readers look at the start of a file and then begin again, and return to a footer for each piece.
"""

import threading
import time
from collections import deque
from collections.abc import Callable, Generator, Hashable
from contextlib import closing
from typing import Any, NamedTuple

from mmbpe.corpus.sources.source import FileView
from mmbpe.runtime.sizes import KIB, MIB

_AHEAD, _BEHIND = 3 * MIB, 2 * MIB  # of where a download is being read
_WORTH_WAITING_FOR = 256 * KIB  # of unwanted bytes, rather than to make a new request
_LEAST_REQUEST, _TAIL = 4 * KIB, 64 * KIB
WINDOW_BYTES = _AHEAD + _BEHIND
# For the downloads that nobody has read yet, and as much again for those that were left.
_MOST_IDLE, _IDLE_BYTES = 32, 2 * _AHEAD + MIB
_STALE_SECONDS = 60  # after which the work that one was meant for may have stopped
DOWNLOAD_BYTES = WINDOW_BYTES + 2 * _IDLE_BYTES


class Fetchable(NamedTuple):
    key: Hashable
    size: int
    fetch: Callable[[int, int], Generator[bytes]]


class _Download:
    def __init__(self, target: Fetchable, start: int, end: int) -> None:
        self.key, self.start, self.end = target.key, start, end
        self.readers, self.begun = 0, time.monotonic()
        self.is_read = False
        self._chunks: deque[bytes] = deque()
        self._low = self._high = self._wanted = start  # the chunks lie between the first two
        self._is_over = False
        self._failure: BaseException | None = None
        self._change = threading.Condition()
        threading.Thread(target=self._run, args=[target.fetch(start, end)], daemon=True).start()

    @property
    def most_bytes(self) -> int:
        return min(self.end - self._low, WINDOW_BYTES if self.is_read else _AHEAD)

    def reaches(self, position: int) -> bool:
        is_near = self._low <= position <= max(self._high, self._wanted) + _WORTH_WAITING_FOR
        return is_near and position < self.end and not self._failure

    def read(self, position: int, size: int) -> bytes:
        """Less than `size` only at the end."""
        stop = min(position + size, self.end)
        with self._change:
            self.is_read, self._wanted = True, max(self._wanted, stop)
            while self._chunks and self._low + len(self._chunks[0]) <= position - _BEHIND:
                self._low += len(self._chunks.popleft())
            self._change.notify_all()
            self._change.wait_for(lambda: self._high >= stop or self._is_over)
            if self._high < stop and self._failure:
                raise self._failure
            parts, at = [], self._low
            for chunk in self._chunks:
                if at >= stop:
                    break
                if at + len(chunk) > position:
                    parts.append(memoryview(chunk)[max(position - at, 0) : stop - at])
                at += len(chunk)
        return b"".join(parts)

    def cancel(self) -> None:
        with self._change:
            self._is_over = True
            self._chunks.clear()
            self._change.notify_all()

    def _run(self, chunks: Generator[bytes]) -> None:
        try:
            with closing(chunks):
                for chunk in chunks:
                    with self._change:
                        if self._chunks and len(self._chunks[-1]) < _TAIL:  # keep them few
                            self._chunks[-1] += chunk
                        else:
                            self._chunks.append(chunk)
                        self._high += len(chunk)
                        self._change.notify_all()
                        self._change.wait_for(self._has_room)
                        if self._is_over:
                            return
        except BaseException as failure:
            self._failure = failure
        finally:
            with self._change:
                self._is_over = True
                self._change.notify_all()

    def _has_room(self) -> bool:
        return self._is_over or self._high >= self.end or self._high < self._wanted + _AHEAD


_downloads: list[_Download] = []  # this process's, the latest last
_lock = threading.RLock()


def prefetch(target: Fetchable, start: int, end: int) -> bool:
    """Begin to fetch a stretch that will soon be read. False if there is no room for it yet."""
    with _lock:
        if start >= end or _find(target, start, end):
            return True
        waiting = [each for each in _downloads if not each.is_read and not each.readers]
        while _is_too_much(waiting, min(end - start, _AHEAD)):
            if time.monotonic() - waiting[0].begun < _STALE_SECONDS:
                return False
            _drop(waiting.pop(0))
        _downloads.append(_Download(target, start, end))
        return True


class DownloadedFile(FileView):
    """With an `end`, all up to there is fetched. Without, each read fetches little more."""

    def __init__(self, target: Fetchable, start: int, end: int | None) -> None:
        super().__init__(target.size, start)
        self._target, self._end = target, end
        self._download: _Download | None = None

    def read(self, size: int = -1) -> bytes:
        stop = self._target.size if size < 0 else min(self._position + size, self._target.size)
        parts = []
        while self._position < stop:
            if not (self._download and self._download.reaches(self._position)):
                self._take_up(stop)
            assert self._download is not None
            if not (part := self._download.read(self._position, stop - self._position)):
                break
            parts.append(part)
            self._position += len(part)
        return b"".join(parts)

    def readinto(self, buffer: Any) -> int:
        data = self.read(len(buffer))
        buffer[: len(data)] = data
        return len(data)

    def close(self) -> None:
        self._leave()
        super().close()

    def _take_up(self, stop: int) -> None:
        self._leave()
        target, start = self._target, self._position
        with _lock:
            if download := _find(target, start, start + 1):
                _downloads.remove(download)
            else:
                end = max(stop, self._end or start + _LEAST_REQUEST)
                if self._end is None and target.size - start <= 8:  # the length of a footer
                    start = max(target.size - _TAIL, 0)
                download = _Download(target, start, min(end, target.size))
            _downloads.append(download)
            download.readers += 1
            self._download = download

    def _leave(self) -> None:
        download, self._download = self._download, None
        if download is None:
            return
        with _lock:
            download.readers -= 1
            is_spent = self._end and download.start and self._position >= download.end
            if is_spent and not download.readers:  # only the start of a file is streamed twice
                _drop(download)
            left = [each for each in _downloads if each.is_read and not each.readers]
            while _is_too_much(left):
                _drop(left.pop(0))


def _find(target: Fetchable, start: int, end: int) -> _Download | None:
    """One that is being read is left alone, since its window could slide on."""
    own = (each for each in _downloads if each.key == target.key and not each.readers)
    found = [each for each in own if each.reaches(start) and each.end >= end]
    return max(found, key=lambda each: each.end, default=None)


def _is_too_much(idle: list[_Download], more: int = 0) -> bool:
    return len(idle) >= _MOST_IDLE or sum(each.most_bytes for each in idle) + more > _IDLE_BYTES


def _drop(download: _Download) -> None:
    _downloads.remove(download)
    download.cancel()
