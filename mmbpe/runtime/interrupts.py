"""Waits that Ctrl-C always ends.

A signal only sets a flag, which Python's main thread looks at between instructions. A blocking
call returns early only if the signal reaches that thread during the call. One that comes just
before, or that another thread takes, is not noticed until the call ends, which may be never. So
whatever may wait without end waits in short turns. `signal.set_wakeup_fd` would need no turns, but
a process has only one, and it belongs to the caller's event loop.
"""

import io
import os
import queue
import selectors
import stat
import sys
from contextlib import suppress
from typing import IO, Any, TypeVar, cast

_SECONDS_A_TURN = 0.1
_PIPE_BYTES = 1 << 16

Item = TypeVar("Item")


def next_from(inbox: "queue.SimpleQueue[Item]") -> Item:
    while True:
        with suppress(queue.Empty):
            return inbox.get(timeout=_SECONDS_A_TURN)


def wait_for_input(stream: IO[Any]) -> None:
    """Until a pipe or terminal has bytes or has ended. Windows can ask that only of sockets."""
    if sys.platform == "win32":
        return
    # `select` fails on high descriptors, and macOS's `poll` on terminals.
    kind = selectors.PollSelector if sys.platform == "linux" else selectors.SelectSelector
    with kind() as selector:
        selector.register(stream, selectors.EVENT_READ)
        while not selector.select(_SECONDS_A_TURN):
            pass


def interruptible(stream: IO[bytes]) -> IO[bytes]:
    """`stream`, with reads that Ctrl-C ends. A regular file or a stand-in is returned as it is."""
    is_real = isinstance(getattr(stream, "raw", None), io.FileIO)
    if not is_real or (stream.seekable() and not stream.isatty()):
        return stream
    return cast(IO[bytes], _Interruptible(cast(io.BufferedReader, stream)))


def open_interruptibly(path: str | os.PathLike[str]) -> IO[bytes]:
    """As `open(path, "rb")`, which on a named pipe would itself wait for a writer."""
    return interruptible(open(path, "rb", opener=_open_at_once))


def _open_at_once(path: str, flags: int) -> int:
    # Only Linux is known to tell a pipe whose writer is yet to come from one that has ended.
    if sys.platform == "linux" and stat.S_ISFIFO(os.stat(path).st_mode):
        descriptor = os.open(path, flags | os.O_NONBLOCK)
        os.set_blocking(descriptor, True)
        return descriptor
    return os.open(path, flags)


class _Interruptible(io.BufferedIOBase):
    """It holds no bytes of its own. Closing it closes the stream; dropping it does not."""

    def __init__(self, stream: io.BufferedReader) -> None:
        self._stream = stream

    def readable(self) -> bool:
        return True

    def read1(self, size: int = -1, /) -> bytes:
        wait_for_input(self._stream)
        return self._stream.read1(size if size >= 0 else _PIPE_BYTES)

    def read(self, size: int | None = -1, /) -> bytes:
        left = sys.maxsize if size is None or size < 0 else size
        parts = []
        while left and (part := self.read1(min(left, _PIPE_BYTES))):
            parts.append(part)
            left -= len(part)
        return b"".join(parts)

    def close(self) -> None:
        self._stream.close()
        super().close()

    def __del__(self) -> None:
        pass
