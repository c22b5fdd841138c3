"""Connects the driver to Ray for one job, quietly, and leaves the process as it was.

`--ray local` is a Ray instance of our own that contacts nothing but loopback. A supervisor process
starts it, and removes its processes and files when its standard input closes. That happens however
the driver ends, even by SIGKILL.
"""

import ipaddress
import logging
import os
import secrets
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from importlib.util import find_spec
from pathlib import Path
from typing import Any
from unittest.mock import patch
from urllib.parse import urlsplit

import psutil

from mmbpe.errors import Error, UsageError
from mmbpe.runtime.budget import usable_cores
from mmbpe.runtime.interrupts import wait_for_input
from mmbpe.runtime.sizes import MIB

_SECONDS_TO_ANSWER = 5
# Ray speaks gRPC, whose servers answer this greeting with a frame of this type.
_HTTP2_GREETING = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n"
_HTTP2_SETTINGS = b"\x04"
# Unless the user has set them. Ray's defaults try a wrong address for minutes.
_DRIVER_SETTINGS = {
    "RAY_py_gcs_connect_timeout_s": str(_SECONDS_TO_ANSWER),
    "RAY_gcs_server_port_wait_time_s": "1",  # to a driver, the number of attempts
}
LOOPBACK = "127.0.0.1"

_OBJECT_STORE_BYTES = 256 * MIB  # it holds only jobs and results; the data is in files
_LONGEST_TEMP_PATH = 20  # Ray's sockets lie deep inside, and a socket's path has about 100 bytes
_SECONDS_TO_DIE = 10
_BOOTSTRAP = "from mmbpe.runtime.ray.session import supervise; supervise()"

log = logging.getLogger(__name__)


@contextmanager
def connected(address: str) -> Iterator[None]:
    """Ray is initialised inside the block. One that the caller has initialised is left alone."""
    if find_spec("ray") is None:
        raise Error("--ray needs Ray. Install it with: pip install 'mmbpe[ray]'")
    if "ray" in sys.modules and sys.modules["ray"].is_initialized():
        log.info("Using the Ray that this program is already connected to.")
        yield
        return
    with ExitStack() as stack:
        if address == "local":
            # Other users of this machine can reach loopback too.
            secret = {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": secrets.token_hex(32)}
            stack.enter_context(_environment(secret))
            address = stack.enter_context(local_ray())
        # Only now, since a Ray that is starting needs longer.
        unset = {name: value for name, value in _DRIVER_SETTINGS.items() if name not in os.environ}
        stack.enter_context(_environment(unset))
        is_loopback = address != "auto" and _reach(address)
        stack.enter_context(_as_driver(address, is_loopback=is_loopback))
        yield


def _reach(address: str) -> bool:
    """Refuse an address where no gRPC server answers. Returns whether it is a loopback address."""
    host = port = None
    with suppress(ValueError):
        parts = urlsplit(address if "://" in address else f"//{address}")
        host, port = parts.hostname, parts.port
    if not host or not port:
        raise UsageError(f"--ray must be HOST:PORT, `auto` or `local`, not {address!r}.")
    try:
        with socket.create_connection((host, port), _SECONDS_TO_ANSWER) as connection:
            if os.environ.get("RAY_USE_TLS", "0").lower() not in ("1", "true"):
                connection.sendall(_HTTP2_GREETING)
                if connection.makefile("rb").read(4)[3:] != _HTTP2_SETTINGS:
                    raise ConnectionError("another kind of server has that port")
            return ipaddress.ip_address(connection.getpeername()[0]).is_loopback
    except (OSError, UnicodeError) as error:
        raise Error(
            f"No Ray cluster answers at {address}: {getattr(error, 'strerror', None) or error}. "
            "Check the address that `ray start --head` printed, or use --ray local."
        ) from error


@contextmanager
def _as_driver(address: str, *, is_loopback: bool) -> Iterator[None]:
    import ray

    with ExitStack() as stack:
        if is_loopback:
            stack.enter_context(driver_on_loopback())
        stack.enter_context(no_cluster_notices())
        logger = logging.getLogger("ray")
        stack.callback(logger.setLevel, logger.level)
        if threading.current_thread() is threading.main_thread():
            handler = signal.getsignal(signal.SIGTERM) or signal.SIG_DFL
            stack.callback(signal.signal, signal.SIGTERM, handler)
        reload_settings()
        stack.callback(ray.shutdown)
        try:
            ray.init(address, logging_level=logging.CRITICAL, log_to_driver=False)
        except Exception as error:
            reason = str(error.__cause__ or error).strip().partition("\n")[0]
            reason = reason.partition(" Last connection error")[0].rstrip(".")
            raise Error(
                f"Cannot join the Ray cluster at {address}: {reason}.\nmmbpe must run on one of "
                "its nodes, with the same Python, Ray and authentication token."
            ) from error
        yield


@contextmanager
def _environment(settings: dict[str, str]) -> Iterator[None]:
    """Afterwards also undoes the `PYTHONBREAKPOINT` that `ray.init` sets."""
    before = {name: os.environ.get(name) for name in (*settings, "PYTHONBREAKPOINT")}
    os.environ.update(settings)
    try:
        yield
    finally:
        for name, value in before.items():
            if value is None:
                os.environ.pop(name, None)
            else:
                os.environ[name] = value
        reload_settings()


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
    ) as supervisor:
        assert supervisor.stdin and supervisor.stdout
        try:
            wait_for_input(supervisor.stdout)
            answer = supervisor.stdout.readline().strip()
            if not answer.startswith(f"{LOOPBACK}:"):
                raise Error(
                    f"Ray did not start: {answer or 'its process died'}. Leave out --ray to work "
                    "on this machine without it."
                )
            yield answer
        finally:
            supervisor.stdin.close()
            supervisor.wait()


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


def supervise() -> None:
    """The supervisor's main. Its one line of output is the address, or what went wrong."""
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


# From here on, every use of Ray's private members. None has a public equivalent in Ray 2.61.


@contextmanager
def driver_on_loopback() -> Iterator[None]:
    """What `offline_environment` does for a new process, for this one.

    Ray reads those variables once, when it is imported. If that was earlier they would do nothing,
    and if it is now they would spoil the program's later use of a real cluster. Nor does giving
    the node's address help: Ray replaces a loopback address by the one that it looks up.
    """
    from ray._private import ray_constants

    with ExitStack() as stack:
        for name in ("ENABLE_RAY_CLUSTER", "RAY_ENABLE_UV_RUN_RUNTIME_ENV"):
            stack.enter_context(patch.object(ray_constants, name, False, create=True))
        yield


@contextmanager
def no_cluster_notices() -> Iterator[None]:
    """Even with `log_to_driver=False`, Ray prints a worker's death among our results."""
    from ray._private import worker

    with patch.object(worker, "print_to_stdstream", lambda *_, **__: None):
        yield


def reload_settings() -> None:
    """Ray keeps its first settings and token for good, and each `--ray local` has a new token."""
    core = sys.modules.get("ray._raylet")
    if core and hasattr(core, "AuthenticationTokenLoader"):
        core.Config.initialize("")
        core.AuthenticationTokenLoader.instance().reset_cache()


def accelerator_names() -> set[str]:
    """A list of our own would miss a kind that Ray adds, whose detection may ask a cloud."""
    from ray._private.accelerators import get_all_accelerator_resource_names

    return set(get_all_accelerator_resource_names())
