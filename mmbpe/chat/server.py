"""The main loop of the process that renders. It imports little, so that it starts quickly."""

import marshal
import signal
import sys
import time
from typing import IO, Any

_CHARACTERS_AT_ONCE = 1 << 18  # a template may write far more than its records hold
_SECONDS_AT_ONCE = 0.1

OUT_OF_MEMORY = 12  # an exit status


def send(pipe: IO[bytes], body: Any) -> None:
    data = marshal.dumps(body)
    pipe.write(len(data).to_bytes(8))
    pipe.write(data)
    pipe.flush()


def receive(pipe: IO[bytes]) -> Any:
    """Raises `EOFError` if the other end is gone."""
    return marshal.loads(pipe.read(int.from_bytes(pipe.read(8))))


def serve() -> None:
    """The first request has the settings, and each later one records. It renders the first few."""
    from mmbpe.chat.renderer import Renderer
    from mmbpe.errors import Error

    requests, replies, renderer = sys.stdin.buffer, sys.stdout.buffer, None
    try:
        while True:
            body, seconds, memory = receive(requests)
            _limit(seconds, memory)
            try:
                if renderer is None:
                    reply: Any = [(renderer := Renderer(*body)).sample]
                else:
                    reply, size, end = [], 0, time.monotonic() + _SECONDS_AT_ONCE
                    for record in body:
                        reply.append(outcome := renderer(record.decode()))
                        size += len(outcome[0][0])
                        if size > _CHARACTERS_AT_ONCE or time.monotonic() > end:
                            break
            except Error as error:
                reply = str(error)
            send(replies, reply)
    except (EOFError, OSError):
        pass
    except MemoryError:
        sys.exit(OUT_OF_MEMORY)


def _limit(seconds: float, memory: int) -> None:
    """The parent watches both. These hold between two of its looks, and if it dies."""
    if sys.platform != "win32":
        signal.setitimer(signal.ITIMER_PROF, seconds + 1)
    if sys.platform == "linux":
        import resource

        hard = resource.getrlimit(resource.RLIMIT_DATA)[1]
        resource.setrlimit(resource.RLIMIT_DATA, (memory if hard < 0 else min(memory, hard), hard))
