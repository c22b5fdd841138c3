"""Connects the driver to Ray for one job, quietly, and leaves the process as it was."""

import ipaddress
import logging
import os
import secrets
import signal
import socket
import sys
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from importlib.util import find_spec
from urllib.parse import urlsplit

from mmbpe.errors import Error, UsageError
from mmbpe.runtime.ray import private
from mmbpe.runtime.ray.local import local_ray

_SECONDS_TO_ANSWER = 5
# Ray speaks gRPC, whose servers answer this greeting with a frame of this type.
_HTTP2_GREETING = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n"
_HTTP2_SETTINGS = b"\x04"
# Unless the user has set them. Ray's defaults try a wrong address for minutes.
_DRIVER_SETTINGS = {
    "RAY_py_gcs_connect_timeout_s": str(_SECONDS_TO_ANSWER),
    "RAY_gcs_server_port_wait_time_s": "1",  # to a driver, the number of attempts
}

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
            stack.enter_context(private.driver_on_loopback())
        stack.enter_context(private.no_cluster_notices())
        logger = logging.getLogger("ray")
        stack.callback(logger.setLevel, logger.level)
        if threading.current_thread() is threading.main_thread():
            handler = signal.getsignal(signal.SIGTERM) or signal.SIG_DFL
            stack.callback(signal.signal, signal.SIGTERM, handler)
        private.reload_settings()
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
        private.reload_settings()
