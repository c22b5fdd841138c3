import os
import re
import shutil
import subprocess
import sys
import time
from contextlib import suppress

import psutil
import pytest
from stores import counts_in, expected_counts
from support import MMBPE

from mmbpe.runtime.ray.session import short_temp_folder


@pytest.fixture
def environment():
    """A home and temp folder that must stay empty, and that marks the processes started in it."""
    folder = short_temp_folder()
    yield os.environ | {"HOME": str(folder), "TMPDIR": str(folder), "STARTED_IN": str(folder)}
    shutil.rmtree(folder)


def processes_in(environment):
    found = []
    for process in psutil.process_iter():
        with suppress(psutil.Error):
            if process.environ().get("STARTED_IN") == environment["STARTED_IN"]:
                found.append(process.name())
    return found


def test_it_is_quiet_keeps_to_loopback_and_leaves_nothing(tmp_path, environment):
    (tmp_path / "a.txt").write_text("the cat and the dog")
    command = [
        *MMBPE,
        "ingest",
        "a.txt",
        "-o",
        "store",
        "--pattern",
        "gpt2",
        "--ray",
        "local",
        "-q",
    ]
    tracer = ["strace", "-f", "--seccomp-bpf", "-qq", "-e", "trace=connect", "-o", "trace"]
    can_trace = shutil.which("strace") and not subprocess.call([*tracer, "true"], cwd=tmp_path)
    done = subprocess.run(
        tracer + command if can_trace else command,
        cwd=tmp_path,
        env=environment,
        capture_output=True,
        timeout=300,
    )
    assert (done.returncode, done.stdout, done.stderr) == (0, b"", b"")
    assert counts_in(tmp_path / "store") == expected_counts(["the cat and the dog"])
    assert not processes_in(environment) and not os.listdir(environment["HOME"])
    if can_trace:
        addresses = re.findall(r'AF_INET.*?"(.*?)"', (tmp_path / "trace").read_text())
        assert addresses and set(addresses) <= {"127.0.0.1", "::ffff:127.0.0.1", "::1"}


def test_nothing_outlives_a_killed_driver(tmp_path, environment):
    command = [*MMBPE, "ingest", "-", "-o", tmp_path / "store", "--ray", "local", "-q"]
    deadline = time.monotonic() + 120
    with psutil.Popen(command, stdin=subprocess.PIPE, env=environment) as driver:
        while "raylet" not in processes_in(environment):
            assert time.monotonic() < deadline and driver.poll() is None
            driver.stdin.write(b"Workers start once a stream proves long.\n" * 50_000)
            driver.stdin.flush()
        driver.kill()
    while processes_in(environment):
        assert time.monotonic() < deadline
        time.sleep(0.2)
    assert not os.listdir(environment["HOME"])


def test_the_keeper_kills_a_process_whose_parent_has_died(environment):
    program = (
        "import os; from mmbpe.runtime.ray.session import _kill_descendants\n"
        "os.system('sleep 60 &'); _kill_descendants()"
    )
    keeper = [sys.executable, "-c", program]
    subprocess.run(keeper, env=environment, start_new_session=True, check=True)
    assert not processes_in(environment)
