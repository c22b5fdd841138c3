"""Training against the peers, and in any number of rounds."""

import json
from pathlib import Path

from bench.cases.case import VOCAB_SIZE, against_fastest_peer, against_peer_too, ingest, train
from bench.cases.checks import describe_model, hash_merges, merges_in, require_equal
from bench.contest import Contender, compete
from bench.environments import ORACLE, OURS
from bench.lab import Lab
from bench.results import Outcome, Row
from mmbpe.runtime.integrity import Json

TRAINERS = ("gigabpe", "gigatoken", "ffbpe", "rustbpe")
_HOT_PAIRS = (2000, 10**9)


def peer_trainer(lab: Lab, peer: str, corpus: Path) -> Contender:
    job = lab.job(peer, f"train.{peer.split()[0]}", corpus=corpus, vocab_size=VOCAB_SIZE)
    return Contender(peer, {"train": job}, is_peer=True, check=_describe_peer)


def against_peers(lab: Lab, corpus: Path, *, limit: float) -> Outcome:
    (oracle,) = compete(lab, [_oracle(lab, corpus)], [corpus])

    def check(row: Row, folder: Path) -> None:
        row.output = describe_model(folder / "tokenizer")
        require_equal(row.output, oracle.output, ORACLE)
        row.note = f"merges and vocabulary of {ORACLE}"

    ours = Contender(OURS, {"ingest": ingest(corpus), "train": train()}, check=check)
    rows = compete(lab, [ours, *(peer_trainer(lab, peer, corpus) for peer in TRAINERS)], [corpus])
    for peer in rows[1:]:
        if "merges_sha256" not in peer.output:
            peer.note = "only timed: it does not give its merges"
        elif peer.output["merges_sha256"] == oracle.output["merges_sha256"]:
            peer.note = f"merges of {ORACLE}"
        else:
            peer.note = "only timed: its merges differ"
    rows.append(oracle)
    targets = [against_fastest_peer(rows, limit), *against_peer_too(rows, "rustbpe")]

    # `--report` samples memory, so the runs above go without it.
    reports: list[Json] = []

    def check_rounds(row: Row, folder: Path) -> None:
        check(row, folder)
        reports.append(json.loads((folder / "report.json").read_bytes()))
        row.output["rounds"] = rounds = len(reports[-1]["rounds"])
        row.note += f", in {rounds} round{'s' * (rounds != 1)}"

    lab.run(ingest(corpus))
    variants = [
        Contender(
            " ".join(["mmbpe train alone", *options]),
            {"train": train("--report", "report.json", *options, store=lab.scratch / "store")},
            once=True,
            check=check_rounds,
        )
        for options in ([], *(["--hot-pairs", str(most)] for most in _HOT_PAIRS))
    ]
    rows += compete(lab, variants, [])
    return Outcome(rows, targets, profile_of(reports[0]))


def profile_of(report: Json) -> Json:
    return {"rounds": len(report["rounds"]), "phases": report["phases"]}


def _oracle(lab: Lab, corpus: Path) -> Contender:
    def describe(row: Row, folder: Path) -> None:
        row.output, row.note = describe_model(folder), "the oracle"

    oracle = peer_trainer(lab, ORACLE, corpus)
    oracle.once, oracle.check = True, describe
    return oracle


def _describe_peer(row: Row, folder: Path) -> None:
    if (folder / "merges.txt").exists():
        row.output = hash_merges(merges_in(folder))
