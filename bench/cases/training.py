"""`mmbpe ingest` and `mmbpe train` against the peers' trainers."""

from pathlib import Path

from bench.cases.case import VOCAB_SIZE, against_fastest_peer, ingest, train
from bench.cases.checks import hash_merges, require_equal
from bench.contest import Check, Contender, compete
from bench.environments import OURS, peer_version
from bench.lab import Command, Lab
from bench.results import Outcome, Row
from mmbpe.runtime.files import scratch_folder
from mmbpe.runtime.integrity import Json

_JUDGE = "gigatoken"  # its merges are those of tokenizers, which takes many minutes


def against_peers(lab: Lab, corpus: Path, *, peers: tuple[str, ...], limit: float) -> Outcome:
    expected = prepare(lab, corpus)

    def compare(row: Row, folder: Path) -> None:
        row.output = hash_merges(folder)
        row.note = "the same merges" if row.output == expected else "only timed: its merges differ"

    steps = {"ingest": ingest(corpus), "train": train()}
    contenders = [Contender(OURS, steps, check=same_merges(lab, corpus))]
    contenders += [
        Contender(peer, {"train": _job(lab, peer, corpus)}, is_peer=True, check=compare)
        for peer in peers
    ]
    rows = compete(lab, contenders, [corpus])
    return Outcome(rows, [against_fastest_peer(rows, limit)])


def same_merges(lab: Lab, corpus: Path, judge: str = _JUDGE) -> Check:
    expected = prepare(lab, corpus, judge)

    def check(row: Row, folder: Path) -> None:
        row.output = hash_merges(folder / "tokenizer")
        require_equal(row.output, expected, judge)
        row.note = f"merges of {judge}"

    return check


def prepare(lab: Lab, corpus: Path, judge: str = _JUDGE) -> Json:
    """The hash of the merges that `judge` learns."""

    def learn() -> Json:
        with scratch_folder(lab.scratch / "judge") as folder:
            lab.run(_job(lab, judge, corpus), folder)
            return hash_merges(folder)

    key = ["merges", lab.data.identity(corpus), judge, peer_version(judge), VOCAB_SIZE]
    return lab.data.remembered(key, learn)


def _job(lab: Lab, peer: str, corpus: Path) -> Command:
    return lab.job(peer, f"train.{peer}", corpus=corpus, vocab_size=VOCAB_SIZE)
