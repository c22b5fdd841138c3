"""Prepares and runs the chosen cases, saving after each."""

import compileall
import logging
import re
import time
from fnmatch import fnmatch
from pathlib import Path

import mmbpe
from bench import results
from bench.cases.case import Case
from bench.cases.catalog import CASES
from bench.data import Data
from bench.environments import OURS, ROOT, install_peer
from bench.lab import Lab
from bench.measure import Failure
from bench.options import Options
from bench.report.pages import render
from bench.report.tables import target_cells
from bench.results import Outcome
from bench.setting import setting
from mmbpe.runtime.files import locked, scratch_folder

log = logging.getLogger(__name__)


def main(options: Options) -> int:
    """Returns 1 if a case failed. A missed target is a result, and no failure."""
    logging.basicConfig(format="%(asctime)s %(message)s", datefmt="%H:%M:%S")
    for name in ("bench", "mmbpe"):
        logging.getLogger(name).setLevel(logging.INFO)
    cases = choose(options.cases)
    if options.list_cases:
        print("\n".join(f"{name:16}{case.title}" for name, case in cases.items()))
        return 0
    data = Data(options.data, options.scale)
    results_file = (data.folder if options.scale else ROOT / "bench") / "results.json"
    try:
        failed = [] if options.render else _run_all(cases, data, results_file, options)
    finally:  # so that an interrupted run shows the cases that it finished
        if results_file.exists() and not options.prepare:
            render(results.load(results_file), data.folder if options.scale else ROOT)
            log.info("The tables and the chart now show %s", results_file)
    log.info("Done. Failed cases: %s", " ".join(failed) or "none")
    return 1 if failed else 0


def choose(patterns: list[str]) -> dict[str, Case]:
    """In the order asked for."""
    chosen: dict[str, Case] = {}
    for pattern in patterns or ["*"]:
        matching = {name: case for name, case in CASES.items() if fnmatch(name, pattern)}
        if not matching:
            raise SystemExit(f"No case is named {pattern}. The cases are: {' '.join(CASES)}")
        chosen |= matching
    return chosen


def without_paths(message: str) -> str:
    """`message` with only the last part of each absolute path."""
    return re.sub(r"(?<![\w.])(?:/[^\s/'\"]+)+/", "", message)


def _run_all(cases: dict[str, Case], data: Data, results_file: Path, options: Options) -> list[str]:
    failed = []
    compileall.compile_dir(mmbpe.__path__[0], quiet=2)  # as installing does, and did for the peers
    with locked(data.folder / "lock", "another benchmark run"):
        for name, case in cases.items():
            log.info("%s: %s", name, case.title)
            started = time.monotonic()
            with scratch_folder(data.folder / "scratch") as scratch:
                lab = Lab(data, scratch)
                outcome = _run(case, lab, options.prepare)
            if outcome.error:
                failed.append(name)
            if not options.prepare:
                outcomes = _of_this_version(results.load(results_file)) | {name: outcome}
                results.save(results_file, {n: outcomes[n] for n in CASES if n in outcomes})
            for target in outcome.targets:
                log.info("  %s: %s (%s), %s", *target_cells(target))
            log.info("  took %.0f s", time.monotonic() - started)
    return failed


def _of_this_version(outcomes: dict[str, Outcome]) -> dict[str, Outcome]:
    """So that no table mixes the figures of two releases."""
    return {
        name: outcome
        for name, outcome in outcomes.items()
        if not outcome.setting or outcome.setting["versions"][OURS] == mmbpe.__version__
    }


def _run(case: Case, lab: Lab, only_prepare: bool) -> Outcome:
    try:
        for peer in case.peers:
            install_peer(lab.data.root, peer)
        files = [lab.data.file(name) for name in case.inputs]
        before = setting(case.peers, {file.name: lab.data.identity(file) for file in files})
        if case.prepare:
            case.prepare(lab, *files)
        outcome = Outcome() if only_prepare else case.run(lab, *files)
        outcome.setting = before
    except Exception as error:
        log.error("  failed: %s", error, exc_info=not isinstance(error, Failure))
        outcome = Outcome(error=without_paths(str(error) or repr(error)))
    for row in outcome.rows:
        row.error = without_paths(row.error)
    outcome.title = case.title
    return outcome
