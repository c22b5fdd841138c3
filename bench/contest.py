"""Runs contenders in turn, checks what they give, and decides how often each runs."""

import json
import logging
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from bench.jobs.common import files_of
from bench.lab import Command, Lab
from bench.measure import Failure, Measurement
from bench.results import Row, fastest_peer
from mmbpe.runtime.files import scratch_folder
from mmbpe.runtime.integrity import Json
from mmbpe.runtime.sizes import MIB

log = logging.getLogger(__name__)

Check = Callable[[Row, Path], None]
RUNS = 3
PRINTED = "printed.txt"
_SLOW_PEER_FACTOR = 1.15
_LONG_RUN_SECONDS = 60


@dataclass
class Contender:
    """Commands that run one after the other in an empty folder.

    A job that answers with "seconds" has timed itself, and the rest of its answer is its output.
    The last line printed is also kept in the folder as `PRINTED`.
    """

    name: str
    steps: dict[str, Command]
    is_peer: bool = False
    once: bool = False
    # Called after the first run, off the clock. It fills in the row, or raises a Failure.
    check: Check | None = None


def compete(lab: Lab, contenders: list[Contender], inputs: list[Path]) -> list[Row]:
    """A row for each contender. A peer may fail; if we do, so does the case."""
    rows = [Row(contender.name, contender.is_peer) for contender in contenders]
    entries = list(zip(contenders, rows, strict=True))
    for contender, row in entries:
        _run(lab, contender, row, inputs)
    repeated = [
        (each, row) for each, row in entries if not each.once and deserves_repeats(row, rows)
    ]
    for _ in range(RUNS - 1):
        for contender, row in repeated:
            _run(lab, contender, row, inputs)
    return rows


def deserves_repeats(row: Row, rows: list[Row]) -> bool:
    """Judged on the first runs."""
    if row.error or row.seconds > _LONG_RUN_SECONDS:
        return False
    fastest = fastest_peer(rows)
    return not (row.is_peer and fastest and row.seconds > _SLOW_PEER_FACTOR * fastest.seconds)


def _run(lab: Lab, contender: Contender, row: Row, inputs: list[Path]) -> None:
    for corpus in inputs:  # each time, since some systems drop the pages that lie unused
        for path in files_of(corpus):
            _read_into_page_cache(path)
    try:
        with scratch_folder(lab.scratch / "run") as folder:
            runs, answer = _run_steps(lab, contender, folder)
            row.steps.append({step: round(run.seconds, 4) for step, run in runs.items()})
            row.times.append(answer.pop("seconds", sum(row.steps[-1].values())))
            row.peaks.append(peak := max(run.peak_bytes for run in runs.values()))
            row.cpu_times.append(cpu := round(sum(run.cpu_seconds for run in runs.values()), 2))
            log.info(
                "  %s: %.4g s, %.4g s of CPU, %d MiB", row.name, row.times[-1], cpu, peak // MIB
            )
            if len(row.times) == 1:
                row.output = answer
                row.driver_share = cpu and sum(run.own_cpu_seconds for run in runs.values()) / cpu
                if contender.check:
                    contender.check(row, folder)
    except Failure as failure:
        if not row.is_peer:
            raise Failure(f"{row.name}: {failure}") from None
        row.error = str(failure)
        log.info("  %s failed: %s", row.name, failure)


def _run_steps(lab: Lab, contender: Contender, folder: Path) -> tuple[dict[str, Measurement], Json]:
    runs = {step: lab.run(command, folder) for step, command in contender.steps.items()}
    last_line = [*runs.values()][-1].output.rstrip().rpartition("\n")[2]
    (folder / PRINTED).write_text(last_line)
    return runs, json.loads(last_line) if last_line.startswith("{") else {}


def _read_into_page_cache(path: Path) -> None:
    with path.open("rb", buffering=0) as file:
        while file.read(MIB):
            pass
