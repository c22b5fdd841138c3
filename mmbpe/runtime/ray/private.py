"""Every use of Ray's private members. None has a public way with the same effect in Ray 2.61."""

import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from unittest.mock import patch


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
