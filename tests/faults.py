"""Ways to make a job go wrong: kills, a full disk and damaged files."""

import contextlib
import itertools
import os
import resource
import signal
import subprocess
import sys

import psutil

FILE_OPERATIONS = ("open", "os.rename", "os.remove", "os.mkdir", "os.rmdir")


_STALLED = """
import os, pkgutil, select, sys
os.environ["OPENBLAS_NUM_THREADS"] = "1"  # as `main` would, before numpy is imported
from mmbpe.cli import main
owner, _, name = sys.argv.pop(1).rpartition(".")
owner = pkgutil.resolve_name(owner)
method = getattr(owner, name)

def call_and_stall(*arguments):
    setattr(owner, name, method)
    method(*arguments)
    print("stalled", flush=True)
    while not select.select([sys.stdin], [], [], 0.05)[0]:
        pass

setattr(owner, name, call_and_stall)
main()
"""


def stalled_command(method, *arguments):
    """`mmbpe`, standing still after its first call of `method` until `communicate` is called."""
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    process = psutil.Popen([sys.executable, "-c", _STALLED, method, *arguments], text=True, **pipes)
    assert process.stdout.readline() == "stalled\n"
    return process


def forked(function, *arguments):
    """Start `function` in a child, whose exit status is what it returns."""
    if child := os.fork():
        return child
    status = 99
    try:
        status = function(*arguments) or 0
    except KeyboardInterrupt:
        status = 130
    finally:
        os._exit(status)


def status_of(child):
    return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])


def killed_at_every_point(job, parent, kill, stride=1, before=None):
    """Yield folders in which `job(folder)` was killed before its first file operation there,
    before its second, and so on until it finishes. `before(folder)` is never killed."""

    def run_until(point, folder):
        operations = itertools.count()

        def watch(event, arguments):
            is_counted = event in FILE_OPERATIONS and str(folder) in str(arguments[0])
            if is_counted and next(operations) == point:
                os.kill(os.getpid(), kill)

        if before:
            before(folder)
        sys.addaudithook(watch)
        job(folder)

    for point in itertools.count(0, stride):
        folder = parent / f"killed-{point}"
        status = status_of(forked(run_until, point, folder))
        if status == 0:
            assert point > 25, "too few file operations were seen"
            return
        assert status in (-signal.SIGKILL, 130)
        yield folder


@contextlib.contextmanager
def files_limited_to(size):
    """A write past `size` bytes of any file fails, as on a full disk."""
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)


def flip_a_byte(path, *, keep_time=False):
    status, data = path.stat(), bytearray(path.read_bytes())
    data[len(data) // 8] ^= 1
    path.write_bytes(data)
    if keep_time:
        os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))


def truncate(path):
    os.truncate(path, path.stat().st_size // 2)
