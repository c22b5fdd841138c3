"""Training against the peers, and in any number of rounds."""

import json
from pathlib import Path

from bench.cases.case import VOCAB_SIZE, against_fastest_peer, against_peer_too, ingest, train
from bench.cases.checks import describe_model, hash_merges, merges_in, require_equal
from bench.contest import Contender, compete
from bench.environments import ORACLE, OURS
from bench.jobs.common import SEPARATOR, batches, documents
from bench.lab import Lab
from bench.measure import Failure
from bench.results import Outcome, Row
from mmbpe.runtime.integrity import Json

TRAINERS = ("gigabpe", "gigatoken", "ffbpe", "rustbpe")
_EXACT_PEER = "gigatoken"
_SENTENCEPIECE_CHARACTERS = 20_000_000  # a slice, to keep the run short
_HOT_PAIRS = (2000, 10**9)


def peer_trainer(lab: Lab, peer: str, corpus: Path, vocab_size: int = VOCAB_SIZE) -> Contender:
    job = lab.job(peer, f"train.{peer.split()[0]}", corpus=corpus, vocab_size=vocab_size)
    return Contender(peer, {"train": job}, is_peer=True, check=_describe_peer)


def against_peers(lab: Lab, corpus: Path, *, limit: float, vocab_size: int = VOCAB_SIZE) -> Outcome:
    # The oracle takes minutes, so a run with few peers trusts one that full runs show to equal it.
    is_short = bool(lab.left_out) and _EXACT_PEER not in lab.left_out
    judge = _EXACT_PEER if is_short else ORACLE
    rows = [] if is_short else compete(lab, [_oracle(lab, corpus, vocab_size)], [corpus])

    def describe(row: Row, folder: Path) -> None:
        row.output = describe_model(folder / "tokenizer")

    steps = {"ingest": ingest(corpus), "train": train(vocab_size=vocab_size)}
    peers = [peer_trainer(lab, peer, corpus, vocab_size) for peer in TRAINERS]
    rows[:0] = compete(lab, [Contender(OURS, steps, check=describe), *peers], [corpus])
    expected = next(row for row in rows if row.name == judge).output
    if not expected:
        raise Failure(f"{judge} gave no merges to check ours against")

    def check(row: Row) -> None:
        require_equal(row.output, expected, judge)
        row.note = f"merges{'' if is_short else ' and vocabulary'} of {judge}"

    check(rows[0])
    for peer in rows[1:]:
        if peer.name == judge:
            peer.note = "the reference"
        elif "merges_sha256" not in peer.output:
            peer.note = "only timed: it does not give its merges"
        elif peer.output["merges_sha256"] == expected["merges_sha256"]:
            peer.note = f"merges of {judge}"
        else:
            peer.note = "only timed: its merges differ"
    targets = [against_fastest_peer(rows, limit), *against_peer_too(rows, "rustbpe")]

    # `--report` samples memory, so the runs above go without it.
    reports: list[Json] = []

    def check_rounds(row: Row, folder: Path) -> None:
        describe(row, folder)
        check(row)
        reports.append(json.loads((folder / "report.json").read_bytes()))
        row.output["rounds"] = rounds = len(reports[-1]["rounds"])
        row.note += f", in {rounds} round{'s' * (rounds != 1)}"

    lab.run(ingest(corpus))
    alone = train("--report", "report.json", store=lab.scratch / "store", vocab_size=vocab_size)
    hot_pairs = _HOT_PAIRS if vocab_size == VOCAB_SIZE and not is_short else ()
    variants = [
        Contender(
            " ".join(["mmbpe train alone", *options]),
            {"train": [*alone, *options]},
            once=True,
            check=check_rounds,
        )
        for options in ([], *(["--hot-pairs", str(most)] for most in hot_pairs))
    ]
    rows += compete(lab, variants, [])
    return Outcome(rows, targets, profile_of(reports[0]))


def against_sentencepiece(lab: Lab, prose: Path) -> Outcome:
    """It cannot split as GPT-2 does, so here mmbpe splits as it does and merges characters."""
    corpus = lab.scratch / "start.txt"
    texts = next(batches(documents(prose), _SENTENCEPIECE_CHARACTERS))
    corpus.write_bytes("".join(text + SEPARATOR for text in texts).encode())
    steps = {"ingest": ingest(corpus, pattern="sentencepiece"), "train": train("--unit", "unicode")}
    job = lab.job(
        "sentencepiece", "train.sentencepiece", corpus=corpus, vocab_size=VOCAB_SIZE, model="bpe"
    )
    peer = Contender("sentencepiece", {"train": job}, is_peer=True, once=True)
    rows = compete(lab, [Contender(OURS, steps), peer], [corpus])
    for row in rows:
        row.note = f"only timed, on {corpus.stat().st_size / 1e6:.0f} MB: ties fall differently"
    return Outcome(rows, [against_fastest_peer(rows, 0.25)])


def profile_of(report: Json) -> Json:
    return {"rounds": len(report["rounds"]), "phases": report["phases"]}


def _oracle(lab: Lab, corpus: Path, vocab_size: int) -> Contender:
    def describe(row: Row, folder: Path) -> None:
        row.output = describe_model(folder)

    oracle = peer_trainer(lab, ORACLE, corpus, vocab_size)
    oracle.once, oracle.check = True, describe
    return oracle


def _describe_peer(row: Row, folder: Path) -> None:
    if (folder / "merges.txt").exists():
        row.output = hash_merges(merges_in(folder))
