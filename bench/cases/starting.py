"""The start of a training run on a synthetic cache of 10 TB, and the count that it rests on."""

from pathlib import Path

from bench.cases.case import encode
from bench.contest import Contender, compete
from bench.environments import OURS
from bench.lab import Lab
from bench.results import Outcome, Target
from mmbpe.runtime.sizes import MIB

_BYTES, _QUICK_BYTES = 10 * 10**12, 10**10
_SECONDS, _PEAK_BYTES = 5, 256 * MIB
_STARTS = {
    "blocks, step 0": ("plain", None, "first"),
    "blocks, late": ("plain", None, "late"),
    "blocks, new mix": ("plain", None, "new mix"),
    "masked blocks, late": ("masked", None, "late"),
    "packed, step 0": ("plain", "documents", "first"),
    "packed, late": ("plain", "documents", "late"),
    "packed, new mix": ("plain", "documents", "new mix"),
}


def first_batches(lab: Lab, corpus: Path) -> Outcome:
    real, folder = lab.scratch / lab.run(encode(corpus, lab.gpt2())).output.strip(), lab.scratch
    size = _QUICK_BYTES if lab.data.megabytes else _BYTES
    lab.run(lab.job(OURS, "huge.build", real=real, folder=folder, size=size))
    jobs = {
        title: lab.job(OURS, "huge.first_batch", folder=folder, name=name, packing=kind, start=at)
        for title, (name, kind, at) in _STARTS.items()
    }
    for title, path, kind in (
        ("counting a million documents", real, "documents"),
        ("counting the mask of a billion tokens", folder / "five", None),
    ):
        jobs[title] = lab.job(OURS, "huge.count", path=path, packing=kind)
    rows = compete(lab, [Contender(title, {"run": job}) for title, job in jobs.items()], [])
    starts = rows[: len(_STARTS)]
    slowest, largest = max(row.seconds for row in starts), max(row.peak_bytes for row in starts)
    targets = [
        Target("the slowest start ÷ 5 s", slowest / _SECONDS, 1),
        Target("the highest peak ÷ 256 MiB", largest / _PEAK_BYTES, 1),
    ]
    return Outcome(rows, targets)
