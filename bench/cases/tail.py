"""The three commands on 20 million distinct words: with many workers, and in a small budget."""

import shutil
from pathlib import Path

from bench.cases import encoding, training
from bench.cases.case import encode, ingest, train
from bench.cases.checks import store_figures
from bench.contest import Check, Contender, compete
from bench.lab import Lab
from bench.results import Outcome, Row, Target
from mmbpe.runtime.sizes import MIB

_WORKERS = 64
_MOST_DRIVER_SHARE = {"ingest": 0.02, "train": 0.04, "encode": 0.02}
_MEBIBYTES = 256


def many_workers(lab: Lab, corpus: Path) -> Outcome:
    """The driver's part is serial, and so limits many cores. Two can show it, in CPU time."""
    rows = _three_commands(lab, corpus, "--workers", _WORKERS)
    targets = [
        Target(f"`{row.name}`, driver's share of CPU time", row.driver_share, limit)
        for row, limit in zip(rows, _MOST_DRIVER_SHARE.values(), strict=True)
    ]
    return Outcome(rows, targets)


def in_budget(lab: Lab, corpus: Path) -> Outcome:
    rows = _three_commands(lab, corpus, "--memory", f"{_MEBIBYTES}M")
    budget = _MEBIBYTES * MIB
    targets = [Target(f"`{row.name}`, peak ÷ budget", row.peak_bytes / budget, 1) for row in rows]
    return Outcome(rows, targets)


def prepare(lab: Lab, corpus: Path) -> tuple[Check, Check]:
    """The checks of the merges and of the ids."""
    # Of the peers, gigabpe needs the least memory here. It takes a line for a document.
    lines = lab.data.file(f"{corpus.stem}.lines")
    return training.same_merges(lab, lines, "gigabpe"), encoding.same_ids(lab, corpus, Lab.gpt2)


def _three_commands(lab: Lab, corpus: Path, *options: object) -> list[Row]:
    store = lab.scratch / "store"

    def keep_store(row: Row, folder: Path) -> None:
        row.output = store_figures(lab, folder)
        shutil.move(folder / "store", store)

    commands = {
        "ingest": ingest(corpus, *options),
        "train": train(*options, store=store),
        "encode": encode(corpus, lab.gpt2(), *options),
    }
    checks = [keep_store, *prepare(lab, corpus)]
    contenders = [
        Contender(name, {name: command}, once=True, check=check)
        for (name, command), check in zip(commands.items(), checks, strict=True)
    ]
    return compete(lab, contenders, [corpus])
