"""Forked workers. Each script runs in an interpreter that is mmbpe's own, as the command's is."""

import subprocess
import sys
import textwrap

import pytest

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="only Linux forks its workers")

PRELUDE = """
import os, signal, sys
from pathlib import Path
from threading import Thread
import psutil
from mmbpe.runtime import interpreter
from mmbpe.runtime.budget import Needs
from mmbpe.runtime.budget import RunOptions
from mmbpe.runtime.pool.processes import start_workers

def two_workers():
    return start_workers(RunOptions(workers=2), Needs(driver=1, tables=1))
"""


def printed_by(script, folder):
    done = subprocess.run(
        [sys.executable, "-c", PRELUDE + textwrap.dedent(script)],
        capture_output=True,
        text=True,
        timeout=60,
        cwd=folder,
    )
    assert (done.returncode, done.stderr) == (0, "")
    return done.stdout.strip()


@pytest.mark.parametrize(
    ("before", "forks"),
    [
        ("interpreter.take_over()", 2),
        ("pass", 0),
        ("interpreter.take_over(); Thread(target=signal.pause, daemon=True).start()", 0),
        ("interpreter.take_over(); sys.setprofile(lambda *_: None)", 0),
    ],
)
def test_only_a_plain_process_of_our_own_is_forked(tmp_path, before, forks):
    script = f"""
        {before}
        with two_workers() as pool:
            assert sorted(result for _, result in pool.map(abs, [-1, -2, -3])) == [1, 2, 3]
            me = psutil.Process()
            print(sum(child.cmdline() == me.cmdline() for child in me.children()))
        assert not me.children()
    """
    assert printed_by(script, tmp_path) == str(forks)


@pytest.mark.parametrize("before", ["interpreter.take_over()", "pass"])
def test_a_fork_is_not_sent_what_it_inherits(tmp_path, before):
    script = f"""
        {before}
        table = {{"key": "at the start"}}
        needs = Needs(driver=1, tables=1, inherited=(table,))
        with start_workers(RunOptions(workers=2), needs) as pool:
            table["key"] = "sent"
            print(dict(pool.map(table.get, ["key"]))["key"])
    """
    assert printed_by(script, tmp_path) == ("sent" if before == "pass" else "at the start")


def test_a_fork_holds_no_lock_and_opens_the_database_anew(tmp_path):
    script = """
        import fcntl
        from mmbpe.jobs.database import Database
        from mmbpe.store.layout import STORE

        def look_up(key):
            with Database(Path("db"), STORE) as database:
                return database.get(key)

        interpreter.take_over()
        database, lock = Database(Path("db"), STORE, writable=True), open("lock", "w")
        fcntl.flock(lock, fcntl.LOCK_EX)
        with two_workers() as pool:
            database.write([[(b"key", b"written after the fork")]])
            print(*{value.decode() for _, value in pool.map(look_up, [b"key", b"key"])})
            lock.close()
            fcntl.flock(open("lock"), fcntl.LOCK_EX | fcntl.LOCK_NB)
    """
    assert printed_by(script, tmp_path) == "written after the fork"


def test_a_fork_that_dies_is_an_error(tmp_path):
    script = """
        import mmbpe
        interpreter.take_over()
        try:
            with two_workers() as pool:
                list(pool.map(os._exit, [3]))
        except mmbpe.Error as error:
            print(error)
        assert not psutil.Process().children()
    """
    assert "worker process died with status 3" in printed_by(script, tmp_path)


def test_the_command_forks_workers_that_have_pyarrow_already(tmp_path):
    script = """
        import pyarrow, pyarrow.parquet
        table = pyarrow.table({"text": [os.urandom(500).hex() for _ in range(20_000)]})
        pyarrow.parquet.write_table(table, "a.parquet", row_group_size=1000, compression="none")
    """
    printed_by(script, tmp_path)
    script = """
        from mmbpe.cli import main
        os.register_at_fork(before=lambda: print("pyarrow.parquet" in sys.modules, flush=True))
        sys.argv[1:] = ["ingest", "a.parquet", "-o", "store", "--workers", "2", "--quiet"]
        main()
    """
    assert printed_by(script, tmp_path).split()[:2] == ["True", "True"]
