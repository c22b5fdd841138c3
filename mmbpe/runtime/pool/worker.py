"""A worker process: how it starts, its main loop, and the messages that it trades."""

import contextvars
import enum
import gc
import io
import os
import pickle
import queue
import signal
import subprocess
import sys
import threading
import traceback
import warnings
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from typing import IO, Any, NoReturn, Protocol
from weakref import WeakSet

from mmbpe.errors import DataWarning
from mmbpe.runtime import interpreter, progress

_ENVIRONMENT = {"OPENBLAS_NUM_THREADS": "1", "OMP_NUM_THREADS": "1"}


class Message(enum.Enum):
    JOB = enum.auto()
    TASK = enum.auto()
    PROGRESS = enum.auto()
    OUTCOME = enum.auto()  # a task's result, or the exception that it raised


def python_command(code: str) -> list[str]:
    """Runs `code` with the driver's import path. Ctrl-C is the driver's to handle."""
    start = "import signal, sys; signal.signal(signal.SIGINT, signal.SIG_IGN)"
    return [
        sys.executable,
        "-c",
        f"{start}; sys.path[:] = sys.argv[1:]; {code}",
        *map(str, sys.path),
    ]


def new_worker(workers: int, inherited: Sequence[object]) -> "Fork | subprocess.Popen[bytes]":
    """One of so many `workers`."""
    if can_fork():
        return Fork(partial(serve, workers, inherited))
    return subprocess.Popen(
        python_command(f"from mmbpe.runtime.pool.worker import serve; serve({workers})"),
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        env=os.environ | _ENVIRONMENT,
    )


def send(pipe: IO[bytes], kind: Message, body: object) -> None:
    """The body is pickled by itself, so that reading a message never waits for an import."""
    send_pickled(pipe, kind, pickle.dumps(body, pickle.HIGHEST_PROTOCOL))


def send_pickled(pipe: IO[bytes], kind: Message, body: bytes) -> None:
    pickle.dump((kind, body), pipe, pickle.HIGHEST_PROTOCOL)
    pipe.flush()


def pickled_job(job: object, inherited: Sequence[object]) -> bytes:
    """With numbers in place of what the worker has `inherited`."""
    numbers = {id(each): number for number, each in enumerate(inherited)}

    class Pickler(pickle.Pickler):
        def persistent_id(self, value: object) -> int | None:
            return numbers.get(id(value))

    file = io.BytesIO()
    (Pickler if numbers else pickle.Pickler)(file, pickle.HIGHEST_PROTOCOL).dump(job)
    return file.getvalue()


def _unpickled_job(body: bytes, inherited: Sequence[object]) -> Any:
    class Unpickler(pickle.Unpickler):
        def persistent_load(self, number: int) -> object:
            return inherited[number]

    return Unpickler(io.BytesIO(body)).load()


def serve(workers: int, inherited: Sequence[object] = ()) -> None:
    """Run tasks from standard input until the driver is gone."""
    interpreter.take_over()
    interpreter.keep_freed_buffers()
    replies = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # a stray print must not land among the replies
    # On Windows, loading a library looks at standard input, and waits for any read of it to end.
    pipe = os.fdopen(os.dup(0), "rb")
    with open(os.devnull, "rb") as nothing:
        os.dup2(nothing.fileno(), 0)
    warnings.simplefilter("ignore", DataWarning)  # the driver gives each warning once
    requests: queue.SimpleQueue[tuple[Message, bytes]] = queue.SimpleQueue()
    threading.Thread(target=_receive, args=[pipe, requests], daemon=True).start()
    job: Any = None
    try:
        while True:
            kind, body = requests.get()
            if kind is Message.JOB:
                job = None  # the old one goes before the new one comes
                job = _unpickled_job(body, inherited)
            else:
                with progress.gathering(partial(send, replies, Message.PROGRESS), workers):
                    outcome = job(pickle.loads(body))
                send(replies, Message.OUTCOME, outcome)
                del outcome  # it must not be held during the next task
    except BrokenPipeError:
        os._exit(0)


def _receive(pipe: IO[bytes], requests: "queue.SimpleQueue[tuple[Message, bytes]]") -> None:
    """Read in a thread of its own, so that the driver's death ends even a busy worker."""
    try:
        while True:
            requests.put(pickle.load(pipe))
    except (EOFError, pickle.UnpicklingError):
        os._exit(0)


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
    """Runs `main` in a copy of this process, which has done its imports already.

    It serves as a `subprocess.Popen` with pipes in and out.
    """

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
