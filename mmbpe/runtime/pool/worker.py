"""The main loop of a worker process, and the messages that it trades with the driver."""

import enum
import os
import pickle
import queue
import threading
import warnings
from functools import partial
from typing import IO, Any

from mmbpe.errors import DataWarning
from mmbpe.runtime import interpreter, progress


class Message(enum.Enum):
    JOB = enum.auto()
    TASK = enum.auto()
    PROGRESS = enum.auto()
    OUTCOME = enum.auto()  # a task's result, or the exception that it raised


def send(pipe: IO[bytes], kind: Message, body: object) -> None:
    """The body is pickled by itself, so that reading a message never waits for an import."""
    send_pickled(pipe, kind, pickle.dumps(body, pickle.HIGHEST_PROTOCOL))


def send_pickled(pipe: IO[bytes], kind: Message, body: bytes) -> None:
    pickle.dump((kind, body), pipe, pickle.HIGHEST_PROTOCOL)
    pipe.flush()


def serve() -> None:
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
                job = pickle.loads(body)
            else:
                send(replies, Message.OUTCOME, _outcome(job, body, replies))
    except BrokenPipeError:
        os._exit(0)


def _outcome(job: Any, task: bytes, replies: IO[bytes]) -> object:
    with progress.gathering(partial(send, replies, Message.PROGRESS)):
        return job(pickle.loads(task))


def _receive(pipe: IO[bytes], requests: "queue.SimpleQueue[tuple[Message, bytes]]") -> None:
    """Read in a thread of its own, so that the driver's death ends even a busy worker."""
    try:
        while True:
            requests.put(pickle.load(pipe))
    except (EOFError, pickle.UnpicklingError):
        os._exit(0)
