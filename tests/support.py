"""What many tests share: the command line, a memory gauge and text to work on."""

import contextlib
import functools
import random
import subprocess
import sys
import sysconfig
import time
from pathlib import Path

import psutil

MMBPE = [sys.executable, "-m", "mmbpe"]

# Whitespace of every kind, contractions, digits, marks, cased and uncased scripts, controls.
ODD_PIECES = [
    *"abcxyzABC019 \t\n\r.,!'\"/<>|_-=\0\x1c\x7f\x85\xa0\u2028\u3000\ufeff\ufffd",
    *"éÉßſİǅʰ\u0301\u1c89\u088f½٣Ⅷя中文あア한😀\U0010ffff",
    *["  ", "   ", "\r\n", "\n\n", "'s", "'LL", "'Re", "12345", " the", "ing", "e\u0301"],
]


def odd_text(rng, most_pieces=30):
    return "".join(rng.choices(ODD_PIECES, k=rng.randint(0, most_pieces)))


def odd_texts(seed, count, most_pieces=30):
    rng = random.Random(seed)
    return [odd_text(rng, most_pieces) for _ in range(count)]


@functools.cache
def real_texts(count=40):
    """The first modules of Python's standard library, about 30 KB each."""
    paths = sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))[:count]
    return tuple(path.read_text(encoding="utf-8") for path in paths)


def run_cli(*arguments, status=0, **settings):
    """Run `mmbpe` as a process, and check its exit status and that it shows no traceback."""
    done = subprocess.run(
        [*MMBPE, *map(str, arguments)], capture_output=True, text=True, timeout=300, **settings
    )
    assert "Traceback" not in done.stderr, done.stderr
    assert done.returncode == status, done.stderr
    return done


def peak_memory(*arguments, status=0):
    """Run `mmbpe`, and return the peak summed PSS of its process tree in bytes."""
    process = psutil.Popen([*MMBPE, *map(str, arguments)], stdout=subprocess.DEVNULL)
    peak = 0
    while process.poll() is None:
        with contextlib.suppress(psutil.Error):
            tree = [process, *process.children(recursive=True)]
            peak = max(peak, sum(member.memory_full_info().pss for member in tree))
        time.sleep(0.005)
    assert process.returncode == status
    return peak


def wait_until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)
