"""This checkout against the released version, on the same input and with the same output."""

import shutil
from collections.abc import Mapping, Sequence
from pathlib import Path
from statistics import median

from bench.cases.case import VOCAB_SIZE, time_ratio
from bench.cases.checks import describe_model, require_equal, store_figures
from bench.contest import PRINTED, Check, Contender, compete
from bench.environments import OURS, RELEASE
from bench.jobs.common import SEPARATOR, batches, documents
from bench.lab import Lab
from bench.results import Outcome, Row, Target
from mmbpe.runtime.integrity import Json

_TOOLS = (RELEASE, OURS)  # the release comes first, since its output is the one expected
_REPEATED_CHARACTERS = 200_000
_SMALL_FILES, _SMALL_FILE_BYTES, _FILES_IN_A_FOLDER = 100_000, 150, 1000
_SMALL_FILES_FOR_A_MEGABYTE = 100
_SMALL_FILE_LIMITS = {"ingest": 0.2, "ingest again": 0.1, "encode": 0.2}


def three_commands(lab: Lab, corpus: Path) -> Outcome:
    """As in the README."""
    steps: dict[str, Sequence[object]] = {
        "ingest": ["ingest", corpus, "-o", "store", "--memory", "512M"],
        "train": ["train", "store", "-o", "tokenizer", "--vocab-size", VOCAB_SIZE],
        "encode": ["encode", corpus, "-t", "tokenizer"],
    }
    released, ours = _run_both(lab, steps, [corpus], "counts, merges and ids")
    return Outcome([ours, released], [time_ratio(ours, released, 1)])


def bytes_read(lab: Lab, prose: Path) -> Outcome:
    """Few words are distinct, so that reading the counts back adds little to reading the input."""
    sample = next(batches(documents(prose), _REPEATED_CHARACTERS))
    block = "".join(text + SEPARATOR for text in sample).encode()
    corpus = lab.scratch / "repeated.txt"
    with corpus.open("wb") as file:
        file.writelines([block] * (prose.stat().st_size // len(block) or 1))
    check, contenders = _same_output(lab, ["ingest"], "counts"), []
    for tool in _TOOLS:
        command = lab.cli(tool, "ingest", corpus, "-o", "store")
        job = lab.job(OURS, "system.bytes_read", command=command)
        contenders.append(Contender(tool, {"ingest": job}, once=True, check=check))
    released, ours = compete(lab, contenders, [corpus])
    for row in (released, ours):
        row.output["share_read"] = row.output["bytes_read"] / corpus.stat().st_size
        row.note += f"; read {row.output['share_read']:.2f} times the input"
    target = Target("mmbpe, bytes read ÷ input", ours.output["share_read"], 1.3)
    return Outcome([ours, released], [target])


def small_files(lab: Lab, prose: Path) -> Outcome:
    folder = write_small_files(lab, prose)
    ingest = ["ingest", folder, "-o", "store"]
    steps: dict[str, Sequence[object]] = {
        "ingest": ingest,
        "ingest again": ingest,
        "encode": ["encode", folder, "-t", lab.gpt2()],
    }
    released, ours = _run_both(lab, steps, sorted(folder.glob("*/*")), "counts and ids")

    def seconds(row: Row, step: str) -> float:
        return median(run[step] for run in row.steps)

    targets = [
        Target(f"{step}, mmbpe ÷ {RELEASE}", seconds(ours, step) / seconds(released, step), limit)
        for step, limit in _SMALL_FILE_LIMITS.items()
    ]
    return Outcome([ours, released], targets)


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


def _run_both(
    lab: Lab, steps: Mapping[str, Sequence[object]], inputs: list[Path], compared: str
) -> list[Row]:
    check = _same_output(lab, list(steps), compared)
    contenders = [
        Contender(tool, {name: lab.cli(tool, *step) for name, step in steps.items()}, check=check)
        for tool in _TOOLS
    ]
    return compete(lab, contenders, inputs)


def _same_output(lab: Lab, steps: Sequence[str], compared: str) -> Check:
    """Each version reads what it wrote, so the formats may differ."""
    expected: Json = {}

    def check(row: Row, folder: Path) -> None:
        found = store_figures(lab, folder, row.name)
        if "train" in steps:
            found |= describe_model(folder / "tokenizer")
        if "encode" in steps:
            cache = (folder / PRINTED).read_text()
            job = lab.job(row.name, "library.cache_ids", path=cache, limit=None)
            found["ids"] = lab.ask(job, folder)
        row.output |= found
        if row.name == RELEASE:
            expected.update(found)
            row.note = "the reference"
        else:
            require_equal(found, expected, RELEASE)
            row.note = f"{compared} of {RELEASE}"

    return check
