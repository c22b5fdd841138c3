"""Jobs that take other trainers many gigabytes, within a small budget."""

import json
import shutil
from pathlib import Path

from bench.cases.case import VOCAB_SIZE, against_fastest_peer, encode, ingest, train, within_budget
from bench.cases.checks import (
    SAMPLE_DOCUMENTS,
    describe_model,
    hash_merges,
    merges_in,
    require_equal,
    same_cache,
    store_figures,
)
from bench.cases.training import peer_trainer, profile_of
from bench.contest import Contender, compete
from bench.environments import OURS
from bench.lab import Lab, cli
from bench.results import Outcome, Row, Target

_MEBIBYTES = 512
_BUDGET = ("--memory", f"{_MEBIBYTES}M")
_TAIL_MEBIBYTES = 256
_TAIL_BUDGET = ("--memory", f"{_TAIL_MEBIBYTES}M")
_SAME_PEAK = 1.1
_SUBWORD_TOKENS = 24_000
_SUPERWORD_LIMITS = ("--max-token-words", 4, "--forbid", ": ")


def tail(lab: Lab, corpus: Path, lines: Path) -> Outcome:
    kept, report = lab.scratch / "tokenizer", lab.scratch / "report.json"

    def keep(row: Row, folder: Path) -> None:
        row.output = describe_model(folder / "tokenizer") | store_figures(lab, folder)
        shutil.copytree(folder / "tokenizer", kept)

    def hash_shared_merges(row: Row, folder: Path) -> None:
        # gigabpe leaves out the bytes that it never saw, so it has room for more merges.
        row.output = hash_merges(merges_in(folder)[: len(merges_in(kept))])

    steps = {
        "ingest": ingest(corpus, *_TAIL_BUDGET),
        "train": train(*_TAIL_BUDGET, "--report", report),
    }
    peer = peer_trainer(lab, "gigabpe", lines)
    peer.check = hash_shared_merges
    contenders = [Contender(OURS, steps, once=True, check=keep), peer]
    ours, gigabpe = rows = compete(lab, contenders, [corpus, lines])
    targets = [within_budget(ours, _TAIL_MEBIBYTES)]
    ours.note = f"{ours.output['distinct_words']:,} distinct words"
    if not gigabpe.error:
        shared = hash_merges(merges_in(kept)[: gigabpe.output["merges"]])
        require_equal(shared, gigabpe.output, "gigabpe")
        ours.note += f"; the first {shared['merges']:,} merges of gigabpe"
        targets.insert(0, against_fastest_peer(rows, 0.2))

    check = same_cache(
        lab, lab.expected_ids(corpus, kept, limit=SAMPLE_DOCUMENTS), SAMPLE_DOCUMENTS
    )
    steps = {"encode": encode(corpus, kept, *_TAIL_BUDGET)}
    rows += compete(lab, [Contender("mmbpe encode", steps, once=True, check=check)], [corpus])
    targets.append(within_budget(rows[-1], _TAIL_MEBIBYTES))
    return Outcome(rows, targets, profile_of(json.loads(report.read_bytes())))


def growth(lab: Lab, small: Path, large: Path) -> Outcome:
    def describe(row: Row, folder: Path) -> None:
        row.output = describe_model(folder / "tokenizer") | store_figures(lab, folder)
        row.note = f"{row.output['distinct_words']:,} distinct words"

    rows = []
    for corpus in (small, large):
        steps = {"ingest": ingest(corpus, *_BUDGET), "train": train(*_BUDGET)}
        rows += compete(lab, [Contender(corpus.stem, steps, once=True, check=describe)], [corpus])
    first, last = rows
    pair = f"{last.name} ÷ {first.name}"
    more_input = large.stat().st_size / small.stat().st_size
    targets = [
        Target(f"{pair}, time per byte", last.seconds / first.seconds / more_input, 1),
        Target(f"{pair}, peak", last.peak_bytes / first.peak_bytes, _SAME_PEAK),
    ]
    return Outcome(rows, targets + [within_budget(row, _MEBIBYTES) for row in rows])


def superbpe(lab: Lab, corpus: Path) -> Outcome:
    def score(row: Row, folder: Path) -> None:
        tokenizer = folder / "tokenizer"
        (scores,) = lab.ask(cli("eval", corpus, "-t", tokenizer, "--json"))["results"]
        row.output = describe_model(tokenizer) | {"bytes_per_token": scores["bytes_per_token"]}
        row.note = f"{scores['bytes_per_token']:.3f} bytes per token"

    words = ingest(corpus, *_BUDGET, pattern="superbpe-1")
    plain = {"ingest": words, "train": train(*_BUDGET)}
    two_stages = {
        "ingest": words,
        "train": cli("train", "store", "-o", "base", "--vocab-size", _SUBWORD_TOKENS, *_BUDGET),
        "ingest again": ingest(corpus, *_BUDGET, pattern="superbpe-2", store="spans"),
        "extend": train(*_BUDGET, "--extend", "base", *_SUPERWORD_LIMITS, store="spans"),
    }
    contenders = [
        Contender("SuperBPE", two_stages, once=True, check=score),
        Contender(f"plain BPE, {VOCAB_SIZE:,} tokens", plain, once=True, check=score),
    ]
    rows = compete(lab, contenders, [corpus])
    return Outcome(rows, [within_budget(rows[0], _MEBIBYTES)])
