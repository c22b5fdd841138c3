"""Calls of the library: short strings against tiktoken, and batches against nanoGPT's way."""

from pathlib import Path

from bench.cases.case import against_fastest_peer, encode, time_ratio
from bench.cases.checks import require_equal
from bench.contest import Contender, compete
from bench.environments import OURS, RELEASE
from bench.lab import Lab, cli
from bench.results import Outcome

_WITH_CHECKS = 1.11  # the time at nine tenths of the speed


def short(lab: Lab, corpus: Path, *, method: str) -> Outcome:
    contenders = []
    for tool in (OURS, "tiktoken"):
        job = lab.job(tool, f"library.{method}_short", tool=tool, corpus=corpus, gpt2=lab.gpt2())
        contenders.append(Contender(tool, {method: job}, is_peer=tool != OURS))
    ours, peer = rows = compete(lab, contenders, [])
    target = against_fastest_peer(rows, 1)
    require_equal(ours.output, peer.output, peer.name)
    ours.note = "ids of tiktoken"
    return Outcome(rows, [target])


def loader(lab: Lab, corpus: Path) -> Outcome:
    cache = lab.scratch / lab.run(encode(corpus, lab.gpt2())).output.strip()
    file = lab.scratch / "train.bin"
    lab.run(cli("export", cache, "--format", "nanogpt", "-o", file))
    released = lab.cli(RELEASE, "encode", corpus, "-t", lab.gpt2(), "--cache-dir", "released")
    unchecked = lab.scratch / lab.run(released).output.strip()
    jobs = {
        "Loader": lab.job(OURS, "library.loader", cache=cache),
        "with no checks": lab.job(OURS, "library.loader", cache=unchecked),
        RELEASE: lab.job(RELEASE, "library.loader", cache=unchecked),
        "nanoGPT's slicing": lab.job(OURS, "library.memmap_slices", file=file),
    }
    rows = compete(lab, [Contender(name, {"load": job}) for name, job in jobs.items()], [])
    ours, plain, old, slicing = rows
    for row in (plain, old):
        require_equal(ours.output, row.output, row.name)
    require_equal({"shape": ours.output["shape"]}, {"shape": slicing.output["shape"]}, slicing.name)
    limits = ((slicing, 1), (plain, _WITH_CHECKS), (old, _WITH_CHECKS))
    return Outcome(rows, [time_ratio(ours, row, limit) for row, limit in limits])
