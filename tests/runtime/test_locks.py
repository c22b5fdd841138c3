"""Locks, also on file systems that have no `flock` or refuse it."""

import errno
import fcntl
import logging
import os
import signal
import socket
import threading

import pytest
from faults import forked, status_of

import mmbpe
from mmbpe.runtime import files
from mmbpe.runtime.files import atomic_write, locked, locked_scratch, remove_abandoned_scratch

pytestmark = pytest.mark.filterwarnings("ignore:flock not supported")


def fail_flock(monkeypatch, code):
    def flock(*_):
        raise OSError(code, os.strerror(code))

    monkeypatch.setattr(fcntl, "flock", flock)


def killed_in(scratch, lock):
    def job():
        with locked_scratch(scratch, lock, "a twin"):
            (scratch / "spill").touch()
            os.kill(os.getpid(), signal.SIGKILL)

    assert status_of(forked(job)) == -signal.SIGKILL


@pytest.mark.parametrize("has_flock", [True, False])
def test_scratch_is_cleared_after_a_kill_and_never_while_in_use(has_flock, monkeypatch, tmp_path):
    if not has_flock:
        fail_flock(monkeypatch, errno.ENOSYS)
    scratch, lock = tmp_path / "scratch", tmp_path / "lock"
    killed_in(scratch, lock)
    with locked_scratch(scratch, lock, "a twin", keep_file=False):
        assert not os.listdir(scratch)
        assert not remove_abandoned_scratch(scratch, lock) and scratch.exists()
    assert not os.listdir(tmp_path)
    killed_in(scratch, lock)
    assert remove_abandoned_scratch(scratch, lock) and not os.listdir(tmp_path)


def test_a_marker_from_another_host_is_named_with_a_remedy_that_works(monkeypatch, tmp_path):
    fail_flock(monkeypatch, errno.ENOSYS)
    monkeypatch.setattr(files, "_SECONDS_BEFORE_WARNING", 0.1)
    lock = tmp_path / "lock"
    killed_in(tmp_path / "scratch", lock)
    pid, host, *rest = lock.read_text().split("\n")
    assert socket.gethostname() in host
    lock.write_text("\n".join([pid, "elsewhere", *rest]))
    warnings = []

    class User(logging.Handler):
        def emit(self, record):
            warnings.append(record.getMessage())
            lock.unlink()

    # Warnings are all that --quiet shows, and all that Python shows of a library.
    monkeypatch.setattr(files.log, "handlers", [User(logging.WARNING)])
    rescue = threading.Timer(20, lock.unlink)
    rescue.start()
    with locked(lock, "another ingest into \x1b[2J"):
        rescue.cancel()
    (warning,) = warnings
    for part in (r"another ingest into \x1b[2J", str(lock), "elsewhere", "delete that file"):
        assert part in warning


def test_where_locks_are_refused_a_job_says_so_and_an_output_is_written(monkeypatch, tmp_path):
    fail_flock(monkeypatch, errno.ENOLCK)
    with atomic_write(tmp_path / "out") as file:
        file.write(b"new")
    assert os.listdir(tmp_path) == ["out"]
    with pytest.raises(mmbpe.Error, match="refuses locks"), locked(tmp_path / "lock", "a twin"):
        pass
