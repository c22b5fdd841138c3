"""What the system counts of a command."""

import subprocess
from pathlib import Path

from bench.jobs.common import Answer


def bytes_read(command: list[str]) -> Answer:
    """Linux adds the count of a child, with those of its own children, to whoever waits for it."""
    before = _read_so_far()
    subprocess.run(command, check=True)
    return {"bytes_read": _read_so_far() - before}


def _read_so_far() -> int:
    counts = dict(line.split(": ") for line in Path("/proc/self/io").read_text().splitlines())
    return int(counts["rchar"])
