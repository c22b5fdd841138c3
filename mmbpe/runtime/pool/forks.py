"""Starts a worker as a copy of the command's process, which has done its imports already."""

import contextvars
import gc
import os
import signal
import sys
import threading
import traceback
from collections.abc import Callable
from contextlib import suppress
from typing import NoReturn, Protocol
from weakref import WeakSet

from mmbpe.runtime import interpreter


class _Closable(Protocol):
    def close(self) -> None: ...


# What a fork must close by itself, since letting go of its descriptors is not enough.
not_inherited: WeakSet[_Closable] = WeakSet()


def can_fork() -> bool:
    """Not a user's process, nor one that is profiled or has a thread, which may hold a lock."""
    if sys.platform == "linux" and interpreter.is_own() and sys.getprofile() is None:
        with suppress(OSError):
            return len(os.listdir("/proc/self/task")) == 1
    return False


class Fork:
    """Runs `main` in a child. It serves as a `subprocess.Popen` with pipes in and out."""

    def __init__(self, main: Callable[[], None]) -> None:
        child_input, requests = os.pipe()
        replies, child_output = os.pipe()
        gc.freeze()  # a collection in either process would copy every page that holds an object
        held_back = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT])
        try:
            self.pid = os.fork()
            if not self.pid:  # Ctrl-C stays blocked here: it is the driver's to handle
                _run_child(main, child_input, child_output)
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, held_back)
        os.close(child_input)
        os.close(child_output)
        self.stdin, self.stdout = os.fdopen(requests, "wb"), os.fdopen(replies, "rb")
        self._status: int | None = None
        self._reaping = threading.Lock()  # once it is reaped, its number may be another's

    def kill(self) -> None:
        with self._reaping, suppress(ProcessLookupError):
            if self._status is None:
                os.kill(self.pid, signal.SIGKILL)

    def wait(self) -> int:
        with self._reaping:
            if self._status is None:
                self._status = 0  # all that is known if the system reaps children by itself
                with suppress(ChildProcessError):
                    self._status = os.waitstatus_to_exitcode(os.waitpid(self.pid, 0)[1])
            return self._status


def _run_child(main: Callable[[], None], standard_input: int, standard_output: int) -> NoReturn:
    """It never returns into the driver's frames, and keeps none of its locks or pipes open."""
    try:
        for resource in list(not_inherited):
            resource.close()
        os.dup2(standard_input, 0)
        os.dup2(standard_output, 1)
        os.closerange(3, max(map(int, os.listdir("/proc/self/fd"))) + 1)
        contextvars.Context().run(main)
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(1)
