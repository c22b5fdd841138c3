"""The library's encoding against tiktoken's, and using what was encoded."""

from pathlib import Path

from bench.cases.case import against_fastest_peer, encode, time_ratio
from bench.cases.checks import require_equal, same_ids
from bench.contest import Contender, compete
from bench.environments import OURS
from bench.lab import Lab, cli
from bench.results import Outcome


def batch(lab: Lab, corpus: Path) -> Outcome:
    ours, peer = _with_tiktoken(lab, "library.encode_batch", corpus)
    ours.check = peer.check = same_ids(lab.expected_ids(corpus))
    rows = compete(lab, [ours, peer], [corpus])
    return Outcome(rows, [against_fastest_peer(rows, 0.25)])


def short_strings(lab: Lab, corpus: Path | None = None) -> Outcome:
    return _short_calls(lab, "encode", corpus)


def short_lists(lab: Lab, corpus: Path) -> Outcome:
    return _short_calls(lab, "decode", corpus)


def _short_calls(lab: Lab, method: str, corpus: Path | None) -> Outcome:
    rows = compete(lab, _with_tiktoken(lab, f"library.{method}_short", corpus, method), [])
    require_equal(rows[0].output, rows[1].output, "tiktoken")
    rows[0].note = "ids of tiktoken"
    return Outcome(rows, [against_fastest_peer(rows, 1)])


def cache_hit(lab: Lab, corpus: Path) -> Outcome:
    def call(name: str, *, is_loaded: bool = True, once: bool = False) -> Contender:
        arguments = {"corpus": corpus, "gpt2": lab.gpt2(), "cache_dir": lab.scratch / "cache"}
        job = lab.job(OURS, "library.encode_corpus", is_loaded=is_loaded, **arguments)
        return Contender(name, {"encode": job}, once=once)

    calls = [
        call("first call", once=True),
        call("hit"),
        call("hit that also loads the tokenizer", is_loaded=False),
    ]
    first, *hits = rows = compete(lab, calls, [corpus])
    for hit in hits:
        require_equal(hit.output, first.output, "the first call")
        hit.note = "the same cache, from a new process"
    return Outcome(rows, [time_ratio(hits[0], first, 0.02)])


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


def _with_tiktoken(
    lab: Lab, job: str, corpus: Path | None, step: str = "encode"
) -> list[Contender]:
    return [
        Contender(
            tool,
            {step: lab.job(tool, job, tool=tool, corpus=corpus, gpt2=lab.gpt2())},
            is_peer=tool != OURS,
        )
        for tool in (OURS, "tiktoken")
    ]
