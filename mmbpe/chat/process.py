"""Renders in a process of its own, which is ended if the template takes too long or too much."""

import re
import signal
import subprocess
import threading
import weakref
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

from mmbpe.chat import server
from mmbpe.chat.settings import ChatSettings
from mmbpe.corpus.account import Unusable
from mmbpe.corpus.context import ReadContext
from mmbpe.corpus.memory import MemoryClaims
from mmbpe.errors import Error, warn
from mmbpe.runtime.pool.worker import python_command
from mmbpe.runtime.sizes import KIB, MIB, format_size
from mmbpe.tokenizer.encoder import AllowSpecial
from mmbpe.tokenizer.model import Model

# For an ordinary record. A long one gets more of each.
SECONDS = 5  # of CPU time
MEMORY = 64 * MIB
_CHARACTERS = 4 * MIB

_ORDINARY_RECORD = _BYTES_AT_ONCE = 192 * KIB
_MEMORY_PER_BYTE, _CHARACTERS_PER_BYTE = 48, 16
_ENCODING_PER_CHARACTER = 64  # as strings of up to four bytes a character, ids and their positions
_SECONDS_TO_START, _SECONDS_BETWEEN_LOOKS = 10, 0.05
_LOOKS_SPECIAL = re.compile(r"<[|｜][^<>\s]+>|<(?:start|end)_of_turn>")


class Rendered(NamedTuple):
    text: str  # with `ESCAPE` inside each special token that is to stay text
    learned: list[tuple[int, int]]  # in order
    left_out: tuple[str, ...]  # what the conversation has, and does without
    typed: str  # what the record says, if that may hold a special token
    shape: str


class RecordOutcome(NamedTuple):
    result: Rendered | Unusable
    replaced: int  # characters that became U+FFFD
    is_revised: bool  # whether 0.2.0 made something else of the record


class OverLimit(Exception):
    """Says what the template did, for the next record."""

    def at(self, context: ReadContext, place: str) -> Error:
        noun, number = place.split()
        bad = context.place(noun, int(number), f"the chat template {self}")
        return Error(f"{context.describe(bad)}, which is the limit. Mend it.")


class RenderProcess:
    """Making one refuses a template that gives no mask. A copy has a process of its own."""

    def __init__(self, settings: ChatSettings, model: Model, allow_special: AllowSpecial) -> None:
        allowed = model.special_ids if allow_special is True else allow_special or ()
        barred = [token for token in model.special_ids if token not in allowed]
        self._setup = ({**vars(settings), "date": settings.date}, [*model.special_ids], barred)
        self._process: subprocess.Popen[bytes] | None = None
        written = dict.fromkeys(_LOOKS_SPECIAL.findall(self._start()))
        if missing := [token for token in written if token not in model.ids]:
            warn(
                f"The chat template writes {', '.join(missing)}, for which the tokenizer has no "
                "token, so each is spelled out as text. Check that the two belong together."
            )

    def __getstate__(self) -> dict[str, Any]:
        return {"_setup": self._setup, "_process": None}

    def close(self) -> None:
        """It starts again if there is more to render."""
        if self._process:
            self._process = None
            self._end()

    def render(self, records: Sequence[bytes], name: str) -> Iterator[RecordOutcome]:
        """One for each record of the input `name`. Raises `OverLimit`."""
        done = suspects = 0  # the records before `suspects` go one at a time
        while done < len(records):
            stop, size = done + 1, len(records[done])
            while suspects <= done and stop < len(records):
                if (size := size + len(records[stop])) > _BYTES_AT_ONCE:
                    break
                stop += 1
            beyond = max(len(records[done]) - _ORDINARY_RECORD, 0)
            _claim(beyond, len(records[done]), name)
            if self._process is None:
                self._start()
            try:
                replies = self._ask(records[done:stop], SECONDS * (1 + beyond // MIB), beyond)
            except OverLimit:
                if done < suspects:  # and so not for what earlier records left in memory
                    raise
                suspects = stop
                continue
            for fields, replaced, is_revised in replies:
                if (written := len(fields[0])) > _ORDINARY_RECORD:
                    if written > (most := _CHARACTERS + _CHARACTERS_PER_BYTE * len(records[done])):
                        raise OverLimit(f"wrote more than {most:,} characters")
                    _claim(beyond, written, name)
                result = Unusable(*fields) if len(fields) == 2 else Rendered._make(fields)
                yield RecordOutcome(result, replaced, is_revised)
                done += 1

    def _start(self) -> str:
        """Gives a short conversation as the template writes it."""
        command = python_command("from mmbpe.chat.server import serve; serve()")
        self._process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        self._end = weakref.finalize(self, _end, self._process)
        try:
            return str(self._ask(self._setup, _SECONDS_TO_START, 0)[0])
        except OverLimit as excess:
            raise Error(
                f"The chat template {excess} on a trial of two messages. Mend it."
            ) from None

    def _ask(self, body: Any, seconds: float, beyond: int) -> list[Any]:
        """`beyond` is by how many bytes a record is longer than an ordinary one."""
        process, answered = self._process, threading.Event()
        assert process and process.stdin and process.stdout
        memory = MEMORY + _MEMORY_PER_BYTE * beyond
        too_long, too_much = (
            f"ran for more than {seconds} seconds",
            f"took more than {format_size(memory)} of memory",
        )
        excess: list[str] = []

        def watch() -> None:
            begun = None
            while not excess and not answered.wait(_SECONDS_BETWEEN_LOOKS):
                import psutil

                with suppress(psutil.Error):
                    seen = psutil.Process(process.pid)
                    used, is_large = sum(seen.cpu_times()[:2]), seen.memory_info().rss > memory
                    begun = used if begun is None else begun
                    if is_large or used - begun > seconds:
                        excess.append(too_much if is_large else too_long)
                        process.kill()

        (watcher := threading.Thread(target=watch, daemon=True)).start()
        try:
            server.send(process.stdin, (body, seconds, memory))
            reply: list[Any] | str = server.receive(process.stdout)
        except (EOFError, OSError):
            status = process.wait()
            self.close()
            known = {server.OUT_OF_MEMORY: too_much, -getattr(signal, "SIGPROF", 0): too_long}
            excess.append(known.get(status, f"ended its process with status {status}"))
            raise OverLimit(excess[0]) from None
        except BaseException:
            self.close()
            raise
        finally:
            answered.set()
            watcher.join()
        if excess or isinstance(reply, str):  # it may have been killed just as it answered
            self.close()
        if isinstance(reply, str):
            raise Error(reply)
        return reply


def _claim(beyond: int, characters: int, name: str) -> None:
    if characters > _ORDINARY_RECORD:
        size = _MEMORY_PER_BYTE * beyond + _ENCODING_PER_CHARACTER * characters
        reason = f"for a conversation of {format_size(characters)} in {name}"
        MemoryClaims().claim("chat", size, reason)


def _end(process: "subprocess.Popen[bytes]") -> None:
    process.kill()
    with suppress(OSError), process:  # which closes its pipes, and waits
        pass
