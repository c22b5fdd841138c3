"""`--ray local`: a Ray instance of our own that contacts nothing but loopback.

A keeper process starts it, and removes its processes and files when its standard input closes.
That happens however the driver ends, even by SIGKILL.
"""

import os
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import psutil

from mmbpe.errors import Error
from mmbpe.runtime.interrupts import wait_for_input
from mmbpe.runtime.machine import usable_cores
from mmbpe.runtime.ray.private import accelerator_names
from mmbpe.runtime.sizes import MIB

LOOPBACK = "127.0.0.1"

_OBJECT_STORE_BYTES = 256 * MIB  # it holds only jobs and results; the data is in files
_LONGEST_TEMP_PATH = 20  # Ray's sockets lie deep inside, and a socket's path has about 100 bytes
_SECONDS_TO_DIE = 10
_BOOTSTRAP = "from mmbpe.runtime.ray.local import keep; keep()"


@contextmanager
def local_ray() -> Iterator[str]:
    """The address of a Ray instance that lasts as long as the block."""
    path = os.pathsep.join(os.path.abspath(entry) for entry in sys.path)
    with subprocess.Popen(
        [sys.executable, "-P", "-c", _BOOTSTRAP],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.DEVNULL,
        encoding="utf-8",
        env=os.environ | {"PYTHONPATH": path},
        start_new_session=True,  # Ctrl-C is the driver's to handle
    ) as keeper:
        assert keeper.stdin and keeper.stdout
        try:
            wait_for_input(keeper.stdout)
            answer = keeper.stdout.readline().strip()
            if not answer.startswith(f"{LOOPBACK}:"):
                raise Error(
                    f"Ray did not start: {answer or 'its process died'}. Leave out --ray to work "
                    "on this machine without it."
                )
            yield answer
        finally:
            keeper.stdin.close()
            keeper.wait()


def offline_environment(folder: Path) -> dict[str, str]:
    """For the processes of a Ray node that keeps to loopback, and keeps its files in `folder`."""
    # Even with the dashboard and the statistics off, Ray asks three clouds' metadata services
    # where it runs, unless it finds this file in the home folder.
    (folder / "ray_bootstrap_config.yaml").write_text("{}")
    return {
        "HOME": str(folder),
        "USERPROFILE": str(folder),
        "RAY_TMPDIR": str(folder),
        # On every system, this makes Ray's address loopback. It would else find its address by
        # way of a public DNS server, even if it were given one.
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_USAGE_STATS_REPORT_URL": "",  # where Ray would report that reporting is off
        "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",  # workers would install packages
        "RAY_enable_metrics_collection": "0",
        "RAY_enable_open_telemetry": "0",
        "RAY_enable_ray_event": "0",
        "RAY_task_events_report_interval_ms": "0",
        "OPENBLAS_NUM_THREADS": "1",
    }


def offline_node() -> dict[str, Any]:
    """Arguments for a Ray node. Told that it has no accelerators, it asks no one about them."""
    return {
        "include_dashboard": False,
        "num_gpus": 0,
        "resources": dict.fromkeys(accelerator_names() - {"GPU"}, 0),
        "object_store_memory": _OBJECT_STORE_BYTES,
    }


def short_temp_folder() -> Path:
    is_short = len(tempfile.gettempdir()) <= _LONGEST_TEMP_PATH or os.name == "nt"
    return Path(tempfile.mkdtemp(prefix="mmbpe", dir=None if is_short else "/tmp"))


def keep() -> None:
    """The keeper's main. Its one line of output is the address, or what went wrong."""
    answers = os.dup(1)
    os.dup2(2, 1)
    folder = short_temp_folder()
    try:
        try:
            answer = _start(folder)
        except Exception as error:
            answer = " ".join(str(error).split()).rstrip(".")
        os.write(answers, f"{answer}\n".encode())
        sys.stdin.read()
    finally:
        _kill_descendants()
        shutil.rmtree(folder, ignore_errors=True)
        os._exit(0)  # Ray's own farewell would wait for the processes that are gone


def _start(folder: Path) -> str:
    os.environ.update(offline_environment(folder))
    os.environ.pop("RAY_REDIS_ADDRESS", None)
    import ray

    started = ray.init("local", num_cpus=usable_cores(), **offline_node())
    return str(started["gcs_address"])


def _kill_descendants() -> None:
    """Until none is left, since one may start another as it is killed.

    To stop them all first would be simpler, but a kill that overtakes a stop makes strace fail.
    """
    found: set[psutil.Process] = set()
    deadline = time.monotonic() + _SECONDS_TO_DIE
    while time.monotonic() < deadline:
        found.update(psutil.Process().children(recursive=True), _in_our_session())
        if not (found := set(filter(_is_alive, found))):
            return
        for process in found:
            with suppress(psutil.Error):
                process.kill()
        time.sleep(0.01)


def _in_our_session() -> Iterator[psutil.Process]:
    """Those too whose parent has died. On Windows, Ray ties each child's life to its parent's."""
    for pid in psutil.pids() if os.name == "posix" else ():
        with suppress(OSError, psutil.Error):
            if os.getsid(pid) == os.getpid() != pid:
                yield psutil.Process(pid)


def _is_alive(process: psutil.Process) -> bool:
    with suppress(psutil.Error):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False
