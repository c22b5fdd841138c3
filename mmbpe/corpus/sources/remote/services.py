"""Which client serves an address. A `Service` travels to the workers, and each makes its own."""

import os
import re
import sys
import threading
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import lru_cache
from importlib import import_module
from typing import Any, NamedTuple
from weakref import WeakValueDictionary

from mmbpe.corpus.sources.remote.addresses import protocol_of, shown, user_of, without_secrets
from mmbpe.corpus.sources.remote.client import Client
from mmbpe.errors import Error, UsageError
from mmbpe.runtime.sizes import MIB


class _Kind(NamedTuple):
    module: str
    client: str
    memory: int  # that importing and connecting take, as measured
    extra: str = ""


_WEB = _Kind("web", "WebClient", 16 * MIB)
_S3 = _Kind("s3", "S3Client", 56 * MIB, "s3")
_GCS = _Kind("gcs", "GcsClient", 72 * MIB, "gcs")
_HUB = _Kind("hub", "HubClient", 36 * MIB, "hub")
_OTHER = _Kind("file_systems", "FsspecClient", 56 * MIB)
_KINDS = {"http": _WEB, "https": _WEB, "s3": _S3, "s3a": _S3, "gs": _GCS, "gcs": _GCS, "hf": _HUB}
_connecting: dict[int, threading.Lock] = {}  # by process: a thread may hold it during a fork


def _forget_event_loop() -> None:
    """Its thread does not survive a fork, which older releases of fsspec do not notice."""
    if asynchronous := sys.modules.get("fsspec.asyn"):
        asynchronous.reset_lock()


if sys.platform != "win32":
    os.register_at_fork(after_in_child=_forget_event_loop)


@dataclass(frozen=True)
class Service:
    key: str  # new for each job, so that no job gets another's credentials or commits
    kind: _Kind = field(compare=False)
    address: str = field(compare=False, repr=False)  # the first that it was needed for
    options: Mapping[str, Any] = field(compare=False, repr=False)

    @property
    def client(self) -> Client:
        with _connecting.setdefault(process := os.getpid(), threading.Lock()):
            return _client_of(self, process)  # a fork shares no connection with its parent


class Services:
    """Those of one job."""

    def __init__(self, options: Mapping[str, Any] | None) -> None:
        self._options = options or {}
        self._known: dict[str, Service] = {}
        self._users: dict[str, str] = {}

    def of(self, address: str) -> Service:
        if (user := user_of(address)) and self._users.setdefault(shown(address), user) != user:
            raise UsageError(
                f"{shown(address)} is named with two logins, which may see different files, and "
                "a login is no part of a file's name. Name it once, or read each in its own job."
            )
        protocol = protocol_of(address) or ""
        is_chain = bool(re.search(r"::\w+://", address))
        kind = _OTHER if is_chain else _KINDS.get(protocol, _OTHER)
        # fsspec takes a host and a user from the address.
        root = "/".join(address.split("/")[:3]) if kind is _OTHER else protocol
        if (key := address if is_chain else root) not in self._known:
            options = self._options if is_chain else self._options_for(protocol)
            self._known[key] = Service(os.urandom(8).hex(), kind, address, options)
        return self._known[key]

    def _options_for(self, protocol: str) -> Mapping[str, Any]:
        """Those under a protocol's name, as in `s3.anon=true`, are for it alone."""
        protocols = {protocol, *_KINDS}
        shared = {key: value for key, value in self._options.items() if key not in protocols}
        return {**shared, **self._options.get(protocol, {})}


_shared = WeakValueDictionary[object, Service]()


def shared_service(address: str, options: Mapping[str, Any] | None) -> Service:
    """One for all that is open with the same login, such as a run's hundreds of caches."""
    service = Services(options).of(address)
    if address.startswith("hf://buckets/"):  # its client keeps listings, which would go stale
        return service
    place = address if "::" in address else address.split("/")[:3]
    key = service.kind, repr((place, service.options)), hash(frozenset(os.environ.items()))
    return _shared.setdefault(key, service)


@lru_cache(maxsize=16)
def _client_of(service: Service, _process: int) -> Client:
    kind, name = service.kind, shown(service.address)
    try:
        module = import_module(f"mmbpe.corpus.sources.remote.{kind.module}")
        client: Client = getattr(module, kind.client)(service.address, service.options)
    except Exception as error:
        said = without_secrets(str(error), service.options).rstrip(".")
        if isinstance(error, ImportError) and kind.extra:
            said = f"it needs an extra. Install it: pip install 'mmbpe[{kind.extra}]'"
        elif not isinstance(error, ImportError):
            said += ". Check the address and --storage-option"
        raise Error(f"{name}: {said}.") from None
    return client
