"""Unigram: beside SentencePiece's trainer, and within a small budget."""

import json
from collections import deque
from pathlib import Path

from bench.cases.case import VOCAB_SIZE, against_fastest_peer, ingest, train, within_budget
from bench.cases.checks import SAMPLE_DOCUMENTS, same_cache, store_figures
from bench.cases.training import profile_of
from bench.contest import PRINTED, Contender, compete
from bench.environments import OURS
from bench.jobs.common import SEPARATOR, batches, documents
from bench.lab import Command, Lab, cli
from bench.results import Outcome, Row, Target

PEER = "sentencepiece"
_TRAINING_CHARACTERS = 20_000_000  # what the peer gets through in a few minutes
_HELD_OUT_DOCUMENTS = 500
_MOST_TOKENS = 0.98
_MOST_TIME = 0.25


def against_sentencepiece(lab: Lab, prose: Path) -> Outcome:
    corpus, held_out = lab.scratch / "training.txt", lab.scratch / "held-out.txt"
    count = sum(1 for _ in documents(prose))
    apart = min(_HELD_OUT_DOCUMENTS, count // 10)
    first = next(batches(documents(prose), _TRAINING_CHARACTERS))[: count - apart]
    for path, texts in (corpus, first), (held_out, deque(documents(prose), apart)):
        path.write_bytes("".join(text + SEPARATOR for text in texts).encode())

    def note(row: Row, tokens: int) -> None:
        row.output = {"held_out_tokens": tokens}
        row.note = f"{tokens:,} held-out tokens, from {corpus.stat().st_size / 1e6:.0f} MB"

    def score_ours(row: Row, folder: Path) -> None:
        (scores,) = lab.ask(cli("eval", held_out, "-t", folder / "tokenizer", "--json"))["results"]
        note(row, scores["tokens"])

    def score_peer(row: Row, folder: Path) -> None:
        job = lab.job(PEER, "train.sentencepiece_tokens", corpus=held_out)
        note(row, lab.ask(job, folder)["tokens"])

    job = lab.job(PEER, "train.sentencepiece", corpus=corpus, vocab_size=VOCAB_SIZE)
    contenders = [
        Contender(OURS, _steps(corpus), check=score_ours),
        Contender(PEER, {"train": job}, is_peer=True, once=True, check=score_peer),
    ]
    ours, peer = rows = compete(lab, contenders, [corpus])
    time = against_fastest_peer(rows, _MOST_TIME)
    ratio = ours.output["held_out_tokens"] / peer.output["held_out_tokens"]
    return Outcome(rows, [Target(f"{OURS} ÷ {PEER}, held-out tokens", ratio, _MOST_TOKENS), time])


def in_budget(lab: Lab, corpus: Path, *, mebibytes: int) -> Outcome:
    report = lab.scratch / "report.json"

    def check(row: Row, folder: Path) -> None:
        tokenizer = folder / "tokenizer"
        sample = "--cache-dir", "cache", "--max-docs", SAMPLE_DOCUMENTS
        cache = lab.run(cli("encode", corpus, "-t", tokenizer, *sample), folder).output.strip()
        (folder / PRINTED).write_text(cache)
        expected = lab.expected_ids(corpus, tokenizer, limit=SAMPLE_DOCUMENTS)
        same_cache(lab, expected, SAMPLE_DOCUMENTS)(row, folder)
        row.note = f"{store_figures(lab, folder)['distinct_words']:,} distinct words; {row.note}"

    steps = _steps(corpus, "--memory", f"{mebibytes}M")
    steps["train"] += ["--report", str(report)]
    (ours,) = compete(lab, [Contender(OURS, steps, once=True, check=check)], [corpus])
    return Outcome(
        [ours], [within_budget(ours, mebibytes)], profile_of(json.loads(report.read_bytes()))
    )


def _steps(corpus: Path, *options: str) -> dict[str, Command]:
    return {
        "ingest": ingest(corpus, *options, pattern="sentencepiece"),
        "train": train("--algorithm", "unigram", *options),
    }
