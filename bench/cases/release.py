"""This checkout against the released version, on the same input and with the same output."""

import shutil
from pathlib import Path
from statistics import median

from bench.cases.case import time_ratio
from bench.cases.checks import cache_ids, require_equal, store_figures
from bench.contest import Contender, compete
from bench.environments import ORACLE, OURS, RELEASE
from bench.jobs.common import SEPARATOR
from bench.lab import Command, Lab
from bench.results import Outcome, Row, Target
from mmbpe.runtime.integrity import Json

_LINE = "The quick brown fox jumps over the lazy dog."
_SMALL_FILES, _SMALL_FILE_BYTES, _FILES_IN_A_FOLDER = 100_000, 150, 1000
_SMALL_FILES_FOR_A_MEGABYTE = 100


def one_line(lab: Lab) -> Outcome:
    """This is all start-up. The first use of a tokenizer has a row of its own."""
    corpus = lab.scratch / "line.txt"
    corpus.write_text(_LINE + SEPARATOR)
    expected = lab.expected_ids(corpus, lab.llama3())

    def contender(name: str, tool: str) -> Contender:
        def check(row: Row, folder: Path) -> None:
            row.output = cache_ids(lab, folder, tool=tool)
            require_equal(row.output, expected, ORACLE)
            row.note = f"ids of {ORACLE}"

        steps = {"encode": _encode(lab, tool, corpus, lab.llama3())}
        return Contender(name, steps, once=name != tool, check=check)

    first_use = contender(f"{OURS}, first use", OURS)
    rows = compete(lab, [first_use, contender(OURS, OURS), contender(RELEASE, RELEASE)], [])
    return Outcome(rows, [time_ratio(rows[1], rows[2], 0.5)])


def reading(lab: Lab, corpus: Path) -> Outcome:
    """Each version reads back what it wrote, so the formats may differ."""
    expected: Json = {}

    def check(row: Row, folder: Path) -> None:
        ids = cache_ids(lab, folder, tool=row.name)
        row.output = store_figures(lab, folder, row.name) | {"ids": ids}
        if row.name == RELEASE:
            expected.update(row.output)
        require_equal(row.output, expected, RELEASE)
        row.note = f"counts and ids of {RELEASE}"

    def contender(tool: str) -> Contender:
        ingest = lab.cli(tool, "ingest", corpus, "-o", "store")
        steps = {"ingest": ingest, "encode": _encode(lab, tool, corpus, lab.gpt2())}
        return Contender(tool, steps, check=check)

    def seconds(row: Row, step: str) -> float:
        return median(run[step] for run in row.steps)

    released, ours = compete(lab, [contender(RELEASE), contender(OURS)], [corpus])
    ratios = {step: seconds(ours, step) / seconds(released, step) for step in ours.steps[0]}
    targets = [Target(f"`{step}`, {OURS} ÷ {RELEASE}, time", ratios[step], 1) for step in ratios]
    return Outcome([ours, released], targets)


def small_files(lab: Lab, prose: Path) -> Outcome:
    return reading(lab, write_small_files(lab, prose))


def write_small_files(lab: Lab, prose: Path) -> Path:
    """Consecutive slices of prose. They are kept, so that they are not new when they are read."""
    folder, unfinished = lab.data.folder / "small-files", lab.scratch / "small-files"
    if folder.exists():
        return folder
    scale = lab.data.megabytes
    count = round(scale * _SMALL_FILES_FOR_A_MEGABYTE) if scale else _SMALL_FILES
    with prose.open("rb") as source:
        for number in range(min(count, _SMALL_FILES) or 1):
            text = source.read(_SMALL_FILE_BYTES).decode(errors="ignore")
            path = unfinished / f"{number // _FILES_IN_A_FOLDER:03}" / f"{number:06}.txt"
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(text.encode().ljust(_SMALL_FILE_BYTES))
    return Path(shutil.move(unfinished, folder))


def _encode(lab: Lab, tool: str, corpus: Path, tokenizer: Path) -> Command:
    no_start_token = ["--no-add-bos"] * (tool == OURS)  # which is the release's default
    return lab.cli(tool, "encode", corpus, "-t", tokenizer, "--cache-dir", "cache", *no_start_token)
