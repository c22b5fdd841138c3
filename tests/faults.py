"""Ways to make a job go wrong: kills, a full disk and damaged files."""

import contextlib
import itertools
import os
import resource
import signal
import sys

FILE_OPERATIONS = ("open", "os.rename", "os.remove", "os.mkdir", "os.rmdir")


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
