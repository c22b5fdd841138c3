"""Every case, in the order of a full run: the speed targets first."""

from functools import partial

from bench.cases import (
    budget,
    chat,
    encoders,
    encoding,
    parity,
    release,
    remote,
    scaling,
    sentencepiece_files,
    training,
    unigram,
    variants,
)
from bench.cases.case import VOCAB_SIZE, Case
from bench.environments import ORACLE, RELEASE
from bench.lab import Lab

_PROSE, _CODE = ("prose.txt",), ("code.txt",)
_TIKTOKEN = ("tiktoken", ORACLE)


def _train(corpus: str, limit: float, vocab_size: int = VOCAB_SIZE) -> Case:
    run = partial(training.against_peers, limit=limit, vocab_size=vocab_size)
    size = "" if vocab_size == VOCAB_SIZE else f", {vocab_size:,} tokens"
    return Case(f"Train on {corpus}{size}", run, (f"{corpus}.txt",), (*training.TRAINERS, ORACLE))


def _encode(title: str, file: str, limit: float, *, is_large: bool = False) -> Case:
    run = partial(encoders.against_peers, limit=limit, is_large=is_large)
    prepare = partial(encoders.prepare, is_large=is_large)
    return Case(f"Encode {title}", run, (file,), encoders.peers_of(is_large=is_large), prepare)


def _scaling(command: str) -> Case:
    run = partial(scaling.many_workers, command=command)
    return Case(f"Many workers for `{command}` on tail", run, ("tail20.txt",), (ORACLE,))


def _workers(corpus: str) -> Case:
    title = f"Two workers on {corpus}"
    return Case(title, variants.workers, (f"{corpus}.txt",), (ORACLE,), Lab.expected_ids)


def _unigram(corpus: str, file: str, mebibytes: int) -> Case:
    run = partial(unigram.in_budget, mebibytes=mebibytes)
    return Case(f"Unigram on {corpus} in {mebibytes}M", run, (file,), (ORACLE,))


def _against_release(corpus: str) -> Case:
    title = f"Ingest, train and encode {corpus}, against {RELEASE}"
    return Case(title, release.three_commands, (f"{corpus}.txt",), (RELEASE,))


CASES = {
    "train-prose": _train("prose", 0.33),
    "train-large": _train("prose", 0.4, 200_000),
    "train-code": _train("code", 0.4),
    "train-characters": Case(
        "BPE of characters on the start of prose",
        training.against_sentencepiece,
        _PROSE,
        ("sentencepiece",),
    ),
    "encode-prose": _encode("prose", "prose.txt", 0.75),
    "encode-code": _encode("code", "code.txt", 0.75),
    "encode-parquet": _encode(
        "prose from Parquet, 150,000 tokens", "prose.zstd.parquet", 0.75, is_large=True
    ),
    "encode-gzip": _encode("prose from one `.jsonl.gz`", "prose.jsonl.gz", 0.85),
    "encode-cjk": _encode("Chinese and Japanese", "cjk.txt", 1),
    **{f"scaling-{command}": _scaling(command) for command in ("ingest", "train", "encode")},
    "encode-xlm-r": Case(
        "Encode prose with XLM-R", sentencepiece_files.xlm_r, _PROSE, ("sentencepiece", ORACLE)
    ),
    "encode-mistral": Case(
        "Encode prose with Mistral's .model",
        sentencepiece_files.mistral,
        _PROSE,
        ("sentencepiece",),
    ),
    "batch": Case(
        "`encode_batch` on one core", encoding.batch, _PROSE, _TIKTOKEN, Lab.expected_ids
    ),
    "short-string": Case("`encode` of one short string", encoding.short_strings, (), _TIKTOKEN),
    "short-lines": Case("`encode` of a line of prose", encoding.short_strings, _PROSE, _TIKTOKEN),
    "short-decode": Case("`decode` of a line of prose", encoding.short_lists, _PROSE, _TIKTOKEN),
    "patterns": Case("Other patterns on prose", variants.patterns, _PROSE, (ORACLE,)),
    "workers-prose": _workers("prose"),
    "help": Case("Start-up", variants.start_up),
    "formats": Case(
        "Ingest prose from other formats",
        variants.formats,
        (*_PROSE, "prose.jsonl", "prose.parquet", "prose.group.parquet"),
    ),
    "chat": Case(
        "Encode 100,000 conversations",
        chat.against_datasets,
        _PROSE,
        (chat.PEER, ORACLE),
        chat.write_chats,
    ),
    "bucket": Case("Ingest prose from a bucket", remote.bucket, ("prose.jsonl",)),
    "cache-hit": Case("A cache hit on code", encoding.cache_hit, _CODE),
    "loader": Case("A batch of 12 by 1,024 tokens", encoding.loader, _PROSE),
    "tail": Case(
        "Train on tail in 256M", budget.tail, ("tail20.txt", "tail20.lines"), ("gigabpe", ORACLE)
    ),
    "superbpe": Case("SuperBPE on prose in 512M", budget.superbpe, _PROSE),
    "parity": Case(
        "Parity-aware BPE on prose in 512M", parity.against_peer, _PROSE, (ORACLE,), parity.prepare
    ),
    "unigram": Case(
        "Unigram on the start of prose", unigram.against_sentencepiece, _PROSE, (unigram.PEER,)
    ),
    "unigram-prose": _unigram("prose", "prose.txt", 256),
    "unigram-tail": _unigram("tail", "tail20.txt", 512),
    "tail-growth": Case("Ten times the tail in 512M", budget.growth, ("tail5.txt", "tail50.txt")),
    "workers-code": _workers("code"),
    "release-prose": _against_release("prose"),
    "release-code": _against_release("code"),
    "release-reads": Case("Bytes that `ingest` reads", release.bytes_read, _PROSE, (RELEASE,)),
    "release-files": Case(
        "100,000 files of 150 bytes",
        release.small_files,
        _PROSE,
        (RELEASE, ORACLE),
        release.write_small_files,
    ),
}
