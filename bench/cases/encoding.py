"""`mmbpe encode` against each peer's fastest ways to do the same job."""

from collections.abc import Callable
from pathlib import Path

from bench.cases.case import against_fastest_peer, encode, time_ratio
from bench.cases.checks import cache_ids, require_equal
from bench.contest import Check, Contender, compete
from bench.environments import ORACLE, OURS, peer_version
from bench.lab import Lab
from bench.measure import Failure
from bench.results import Outcome, Row
from mmbpe.runtime.integrity import Json

TokenizerOf = Callable[[Lab], Path]

PIPELINES = ("datasets", "datatrove")  # what people run today
_JOBS = {
    "gigatoken": "encode.gigatoken",
    "gigatoken, whole file": "encode.gigatoken_file",
    "snaptokens": "encode.snaptokens",
    "tokenizers 1.0": "encode.tokenizers",
    "datasets": "pipelines.datasets_map",
    "datatrove": "pipelines.datatrove",
}
_SAMPLE_DOCUMENTS = 500


def against_peers(
    lab: Lab, corpus: Path, *, tokenizer_of: TokenizerOf, peers: tuple[str, ...], limit: float
) -> Outcome:
    tokenizer = tokenizer_of(lab)
    _, whole = prepare(lab, corpus, tokenizer_of=tokenizer_of)

    def count(row: Row, folder: Path) -> None:
        if row.output["tokens"] != whole["tokens"]:
            raise Failure(f"it gave {row.output['tokens']:,} tokens, not {whole['tokens']:,}")
        row.note = "as many tokens"

    check = same_ids(lab, corpus, tokenizer_of)
    contenders = [Contender(OURS, {"encode": encode(corpus, tokenizer)}, check=check)]
    for peer in peers:
        job = lab.job(peer, _JOBS[peer], corpus=corpus, folder=tokenizer)
        once = peer in PIPELINES
        contenders.append(Contender(peer, {"encode": job}, is_peer=True, once=once, check=count))
    ours, *others = rows = compete(lab, contenders, [corpus])
    if peers == PIPELINES:
        return Outcome(rows, [time_ratio(ours, row, limit) for row in others if not row.error])
    return Outcome(rows, [against_fastest_peer(rows, limit)])


def same_ids(lab: Lab, corpus: Path, tokenizer_of: TokenizerOf) -> Check:
    sample, whole = prepare(lab, corpus, tokenizer_of=tokenizer_of)

    def check(row: Row, folder: Path) -> None:
        require_equal(cache_ids(lab, folder, _SAMPLE_DOCUMENTS), sample, ORACLE)
        row.output = cache_ids(lab, folder)
        require_equal(row.output, whole, "gigatoken")
        row.note = f"ids of {ORACLE} on the first {_SAMPLE_DOCUMENTS} documents, gigatoken's on all"

    return check


def prepare(lab: Lab, corpus: Path, *, tokenizer_of: TokenizerOf) -> tuple[Json, Json]:
    """The hashes of the ids of the first documents, and of all."""
    tokenizer, text = tokenizer_of(lab), lab.data.text_of(corpus)
    job = lab.job("gigatoken", "encode.gigatoken_ids", corpus=text, folder=tokenizer)
    key = [*map(lab.data.identity, (text, tokenizer / "tokenizer.json")), peer_version("gigatoken")]
    whole = lab.data.remembered(key, lambda: lab.ask(job))
    return lab.expected_ids(text, tokenizer, _SAMPLE_DOCUMENTS), whole
