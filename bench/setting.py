"""Where and on what a result was measured."""

import os
import platform
import re
from datetime import UTC, datetime
from functools import cache
from importlib.metadata import version
from pathlib import Path

import psutil

import mmbpe
from bench.environments import OURS, PACKAGE_SOURCES, RELEASE, git, peer_version
from mmbpe.runtime.integrity import Json

_OUR_DEPENDENCIES = ("librt", "lmdb", "numpy", "pyarrow", "zstandard")


def hardware() -> Json:
    model = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    return {
        "processor": model[1] if model else platform.machine(),
        "cores": len(os.sched_getaffinity(0)),
        "memory_bytes": psutil.virtual_memory().total,
        "system": f"{platform.system()} {platform.machine()}",
    }


@cache
def _commit() -> str:
    """Asked once, since the installed copy does not follow the checkout during a run."""
    is_changed = git("status", "--porcelain", "--", *PACKAGE_SOURCES)
    return git("rev-parse", "--short=12", "HEAD") + ("-modified" if is_changed else "")


def setting(peers: tuple[str, ...], inputs: Json) -> Json:
    return {
        "commit": _commit(),
        "date": datetime.now(UTC).date().isoformat(),
        "hardware": hardware(),
        "versions": {
            OURS: mmbpe.__version__,
            "Python": platform.python_version(),
            **{name: version(name) for name in _OUR_DEPENDENCIES},
            **{peer.partition(",")[0]: peer_version(peer) for peer in peers if peer != RELEASE},
        },
        "inputs": inputs,
    }
