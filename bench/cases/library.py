"""Calls of the library: short strings against tiktoken, and batches against nanoGPT's way."""

from pathlib import Path

from bench.cases.case import against_fastest_peer, encode, time_ratio
from bench.cases.checks import require_equal
from bench.contest import Contender, compete
from bench.environments import OURS
from bench.lab import Lab, cli
from bench.results import Outcome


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
    contenders = [
        Contender("Loader", {"load": lab.job(OURS, "library.loader", cache=cache)}),
        Contender("nanoGPT's slicing", {"load": lab.job(OURS, "library.memmap_slices", file=file)}),
    ]
    ours, slicing = rows = compete(lab, contenders, [])
    require_equal(ours.output, slicing.output, slicing.name)
    return Outcome(rows, [time_ratio(ours, slicing, 1)])
