"""What a case is, and the commands and targets that several share."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from bench.lab import Command, cli
from bench.measure import Failure
from bench.results import Outcome, Row, Target, fastest_peer, our_row

VOCAB_SIZE = 32_000


@dataclass(frozen=True)
class Case:
    """`run` and `prepare` are given a Lab, then the path of each input."""

    title: str
    run: Callable[..., Outcome]
    inputs: tuple[str, ...] = ()
    peers: tuple[str, ...] = ()
    prepare: Callable[..., object] | None = None  # slow work whose answer is remembered


def ingest(corpus: Path, *options: object) -> Command:
    return cli("ingest", corpus, "-o", "store", "--pattern", "gpt2", *options)


def train(*options: object, store: Path | str = "store") -> Command:
    return cli("train", store, "-o", "tokenizer", "--vocab-size", VOCAB_SIZE, *options)


def encode(corpus: Path, tokenizer: Path, *options: object) -> Command:
    """As the peers and the oracle, with no start token."""
    return cli("encode", corpus, "-t", tokenizer, "--cache-dir", "cache", "--no-add-bos", *options)


def against_fastest_peer(rows: list[Row], limit: float) -> Target:
    peer = fastest_peer(rows)
    if peer is None:
        raise Failure("no peer finished: " + "; ".join(row.error for row in rows if row.error))
    return time_ratio(our_row(rows), peer, limit)


def time_ratio(row: Row, other: Row, limit: float) -> Target:
    return Target(f"{row.name} ÷ {other.name}, time", row.seconds / other.seconds, limit)
