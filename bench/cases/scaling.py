"""What would limit many cores, measured in CPU time, which two cores can show."""

from pathlib import Path

from bench.cases.case import encode, ingest, train
from bench.cases.checks import describe_model, require_equal, store_figures
from bench.contest import PRINTED, Contender, compete
from bench.environments import OURS
from bench.lab import Lab
from bench.results import Outcome, Row, Target

_WORKERS = (1, 16, 64)
_MOST_DRIVER_SHARE = {"ingest": 0.02, "train": 0.05, "encode": 0.02}
_MOST_CPU_GROWTH = 1.3


def many_workers(lab: Lab, corpus: Path, *, command: str) -> Outcome:
    if command == "train":
        lab.run(ingest(corpus))
        arguments = train(store=lab.scratch / "store")
    else:
        arguments = ingest(corpus) if command == "ingest" else encode(corpus, lab.gpt2())
    seen: list[Row] = []

    def check(row: Row, folder: Path) -> None:
        if command == "encode":
            cache = (folder / PRINTED).read_text()
            row.output = lab.ask(lab.job(OURS, "library.cache_ids", path=cache, limit=None), folder)
        elif command == "train":
            row.output = describe_model(folder / "tokenizer")
        else:
            row.output = store_figures(lab, folder)
        seen.append(row)
        require_equal(row.output, seen[0].output, seen[0].name)
        row.note = f"as with one worker; the driver took {row.driver_share:.1%} of the CPU time"

    contenders = [
        Contender(
            f"{command} --workers {workers}",
            {command: [*arguments, "--workers", str(workers)]},
            once=True,
            check=check,
        )
        for workers in _WORKERS
    ]
    one, several, many = rows = compete(lab, contenders, [corpus])
    one.note = "the reference"
    growth = several.cpu_seconds / one.cpu_seconds
    return Outcome(
        rows,
        [
            Target(f"{many.name}, driver's share", many.driver_share, _MOST_DRIVER_SHARE[command]),
            Target(f"{several.name} ÷ {one.name}, CPU time", growth, _MOST_CPU_GROWTH),
        ],
    )
