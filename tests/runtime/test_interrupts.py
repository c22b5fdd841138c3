"""Ctrl-C ends every wait, even when the signal does not break the blocking call."""

import io
import os
import subprocess
import sys
import threading
from pathlib import Path

import pytest

from mmbpe.runtime.interrupts import interruptible, open_interruptibly

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")

TOKENIZER = Path(__file__).parents[1] / "released/1/tokenizer"
# Once the main thread sleeps, another takes the signal. That leaves the flag set and the call
# unbroken, exactly as a signal does that comes just before the call.
MISSED_SIGNAL = """
import os, signal, sys, threading, time
import mmbpe

def interrupt():
    asleep = 0
    while asleep < 20:
        time.sleep(0.02)
        state = open(f"/proc/self/task/{os.getpid()}/stat").read().rpartition(")")[2].split()[0]
        asleep = asleep + 1 if state == "S" else 0
    signal.pthread_kill(threading.get_ident(), signal.SIGINT)

signal.signal(signal.SIGINT, signal.default_int_handler)
threading.Thread(target=interrupt, daemon=True).start()
try:
    exec(sys.argv[1])
except KeyboardInterrupt:
    sys.exit(130)
"""
WAITS = {
    "standard input": "mmbpe.ingest('-', 'store', workers=1)",
    "a named pipe with no writer": "os.mkfifo('a'); mmbpe.ingest('a', 'store', workers=1)",
    "a silent named pipe": (
        "os.mkfifo('a'); os.write(os.open('a', os.O_RDWR), b'some'); "
        "mmbpe.ingest('a', 'store', workers=1)"
    ),
    "show": (
        f"import runpy; sys.argv[1:] = ['show', '-t', {str(TOKENIZER)!r}]; "
        "runpy.run_module('mmbpe', run_name='__main__')"
    ),
    "workers": """
from mmbpe.runtime.budget import Needs
from mmbpe.runtime.pool.processes import start_workers
from mmbpe.runtime.budget import RunOptions
with start_workers(RunOptions(workers=2), Needs(driver=1, tables=1)) as pool:
    list(pool.map(time.sleep, [1000, 1000]))
""",
}


@pytest.mark.parametrize("wait", WAITS)
def test_a_missed_signal_still_ends_the_wait(tmp_path, wait):
    command = [sys.executable, "-c", MISSED_SIGNAL, WAITS[wait]]
    with subprocess.Popen(command, cwd=tmp_path, stdin=subprocess.PIPE) as process:
        try:
            assert process.wait(60) == 130
        finally:
            process.kill()


def test_a_named_pipe_is_read_whole_from_a_late_writer(tmp_path):
    os.mkfifo(path := tmp_path / "pipe")
    data = bytes(range(256)) * 2000
    with open_interruptibly(path) as file:
        threading.Timer(0.25, path.write_bytes, [data]).start()
        assert [file.read(100_000), file.read(), file.read(1)] == [
            data[:100_000],
            data[100_000:],
            b"",
        ]


def test_a_borrowed_stream_loses_nothing_and_stays_open():
    reading, writing = os.pipe()
    os.write(writing, b"header\nbody and rest")
    os.close(writing)
    with open(reading, "rb") as stream:
        stream.readline()
        assert interruptible(stream).read(4) == b"body"
        assert stream.read() == b" and rest"


def test_a_stand_in_is_left_alone():
    for stream in (io.BytesIO(b"a"), io.BufferedReader(io.BytesIO(b"a"))):
        assert interruptible(stream) is stream
