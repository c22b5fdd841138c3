"""Every case, in the order of a full run: the most important first."""

from functools import partial

from bench.cases import (
    bucket,
    chat,
    encoding,
    library,
    release,
    selecting,
    starting,
    tail,
    training,
)
from bench.cases.case import Case
from bench.environments import ORACLE, RELEASE
from bench.lab import Lab

_PROSE = ("prose.txt",)
# gigatoken is faster with the whole file on some jobs, and with batches on others.
_ENCODERS = ("gigatoken, whole file", "gigatoken", "tokenizers 1.0", "snaptokens")


def _encode(
    title: str,
    file: str,
    tokenizer: encoding.TokenizerOf,
    limit: float,
    peers: tuple[str, ...] = _ENCODERS,
) -> Case:
    run = partial(encoding.against_peers, tokenizer_of=tokenizer, peers=peers, limit=limit)
    prepare = partial(encoding.prepare, tokenizer_of=tokenizer)
    return Case(f"Encode {title}", run, (file,), (*peers, ORACLE), prepare)


def _train(title: str, file: str, limit: float, *peers: str) -> Case:
    run = partial(training.against_peers, peers=peers, limit=limit)
    return Case(f"Ingest and train {title}", run, (file,), peers, training.prepare)


def _against_release(title: str, file: str) -> Case:
    return Case(f"Ingest and encode {title}", release.reading, (file,), (RELEASE,))


def _select(title: str, count: int) -> Case:
    run, write = partial(selecting.study, count=count), partial(selecting.write_study, count=count)
    return Case(f"Select in 256M from {title}", run, ("english.txt",), ("datatrove",), write)


CASES = {
    "encode-parquet": _encode(
        "English from zstd Parquet, Llama 3", "english.zstd.parquet", Lab.llama3, 1.1
    ),
    "encode-zstd": _encode(
        "English from four `.jsonl.zst`, Llama 3", "english.shards", Lab.llama3, 1.1
    ),
    "encode-english": _encode("English text, GPT-2", "english.txt", Lab.gpt2, 1.1),
    "encode-prose": _encode("prose, GPT-2", "prose.txt", Lab.gpt2, 0.75),
    "encode-code": _encode("code, GPT-2", "code.txt", Lab.gpt2, 0.8),
    "encode-gzip": _encode("prose from one `.jsonl.gz`, GPT-2", "prose.jsonl.gz", Lab.gpt2, 0.75),
    "one-line": Case("Encode one line, Llama 3", release.one_line, (), (RELEASE, ORACLE)),
    "train-english": _train("English", "english.txt", 0.55, "gigatoken", "gigabpe", "ffbpe"),
    "train-prose": _train("prose", "prose.txt", 0.42, "gigabpe"),
    "train-code": _train("code", "code.txt", 0.45, "gigatoken"),
    "pipelines": _encode(
        "60 MB of English from Parquet, Llama 3",
        "english-60MB.zstd.parquet",
        Lab.llama3,
        1,
        encoding.PIPELINES,
    ),
    "many-workers": Case(
        "64 workers on tail", tail.many_workers, ("tail.txt",), (ORACLE,), tail.prepare
    ),
    "release-prose": _against_release("100 MB of prose", "prose-100MB.txt"),
    "release-code": _against_release("300 MB of code", "code-300MB.txt"),
    "release-files": Case(
        "Ingest and encode 100,000 files of 150 bytes",
        release.small_files,
        _PROSE,
        (RELEASE,),
        release.write_small_files,
    ),
    "chat": Case(
        "Encode 60,000 short conversations",
        chat.against_datasets,
        _PROSE,
        (chat.PEER, ORACLE),
        chat.write_chats,
    ),
    "budget": Case("Tail in 256M", tail.in_budget, ("tail.txt",), (ORACLE,), tail.prepare),
    "select": _select("2 million documents, 2 GB", 2_000_000),
    "select-tenth": _select("a tenth of that", 200_000),
    "short-encode": Case(
        "`encode` of a line of prose",
        partial(library.short, method="encode"),
        _PROSE,
        ("tiktoken",),
    ),
    "short-decode": Case(
        "`decode` of a line of prose",
        partial(library.short, method="decode"),
        _PROSE,
        ("tiktoken",),
    ),
    "loader": Case(
        "A batch of 12 by 1,024 tokens", library.loader, ("prose-100MB.txt",), (RELEASE,)
    ),
    "bucket": Case(
        "One rank's epoch from a bucket", bucket.training, ("english.txt",), (bucket.PEER,)
    ),
    "ten-terabytes": Case(
        "The first batch of a synthetic 10 TB", starting.first_batches, ("english.txt",)
    ),
}
