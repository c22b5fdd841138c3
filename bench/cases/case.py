"""What a case is, and the commands and targets that several share."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from bench.lab import Command, cli
from bench.measure import Failure
from bench.results import Outcome, Row, Target, fastest_peer, our_row
from mmbpe.runtime.sizes import MIB

VOCAB_SIZE = 32_000


@dataclass(frozen=True)
class Case:
    """`run` and `prepare` are given a Lab, then the path of each input."""

    title: str
    run: Callable[..., Outcome]
    inputs: tuple[str, ...] = ()
    peers: tuple[str, ...] = ()
    prepare: Callable[..., object] | None = None  # slow work whose answer is remembered


def ingest(
    corpus: Path | str, *options: object, pattern: str = "gpt2", store: object = "store"
) -> Command:
    return cli("ingest", corpus, "-o", store, "--pattern", pattern, *options)


def train(
    *options: object,
    store: object = "store",
    output: object = "tokenizer",
    vocab_size: int = VOCAB_SIZE,
) -> Command:
    return cli("train", store, "-o", output, "--vocab-size", vocab_size, *options)


def encode(corpus: Path, tokenizer: Path, *options: object) -> Command:
    """As the peers and the oracle, with no start token."""
    return cli("encode", corpus, "-t", tokenizer, "--cache-dir", "cache", "--no-add-bos", *options)


def against_fastest_peer(rows: list[Row], limit: float) -> Target:
    peer = fastest_peer(rows)
    if peer is None:
        raise Failure("no peer finished: " + "; ".join(row.error for row in rows if row.error))
    return time_ratio(our_row(rows), peer, limit)


def against_peer_too(rows: list[Row], name: str) -> list[Target]:
    """To be faster than the named peer, unless it is the fastest and so has a target already."""
    named = (row for row in rows if row.name == name and not row.error)
    return [time_ratio(our_row(rows), peer, 1) for peer in named if peer is not fastest_peer(rows)]


def time_ratio(row: Row, other: Row, limit: float, *, at_least: bool = False) -> Target:
    return Target(f"{row.name} ÷ {other.name}, time", row.seconds / other.seconds, limit, at_least)


def within_budget(row: Row, mebibytes: int) -> Target:
    return Target(f"{row.name}, peak ÷ {mebibytes}M", row.peak_bytes / (mebibytes * MIB), 1)
