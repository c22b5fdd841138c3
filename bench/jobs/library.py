"""Calls that are timed inside one process, without the imports and the loading of their inputs."""

import os
from array import array
from collections.abc import Callable
from functools import partial
from itertools import islice
from time import perf_counter
from typing import Any

from bench.jobs.common import Answer, documents, hash_ids
from bench.jobs.encode import tiktoken_encoding

_SENTENCE = "The quick brown fox jumps over the lazy dog."
_SHORT_CALLS = 50_000
_BATCHES, _BATCH_SIZE, _BLOCK_SIZE = 5000, 12, 1024


def encode_batch(tool: str, corpus: str, gpt2: str) -> Answer:
    _use_one_core()
    texts = list(documents(corpus))
    encoded: Any
    if tool == "tiktoken":
        encode = partial(tiktoken_encoding(gpt2).encode_to_numpy, disallowed_special=())
        started = perf_counter()
        encoded = list(map(encode, texts))
    else:
        tokenizer = _our_tokenizer(gpt2)
        started = perf_counter()
        encoded = tokenizer.encode_batch(texts)
    return {"seconds": perf_counter() - started} | hash_ids(ids.astype("u2") for ids in encoded)


def train_for_parity(corpora: list[str], vocab_size: int, memory: str) -> Answer:
    """Timed from outside, as its peer is. Leaves the stores and the tokenizer."""
    import mmbpe

    stores = [
        mmbpe.ingest(corpus, f"{number}.store", pattern="gpt2", memory=memory)
        for number, corpus in enumerate(corpora)
    ]
    mmbpe.train(stores, "tokenizer", vocab_size=vocab_size, parity=True, memory=memory)
    return {}


def encode_short(tool: str, corpus: str | None, gpt2: str) -> Answer:
    """The time of one call: on one sentence again and again, or on a corpus's short lines."""
    _use_one_core()
    texts = _short_texts(corpus)
    is_peer = tool == "tiktoken"
    encode = tiktoken_encoding(gpt2).encode_ordinary if is_peer else _our_tokenizer(gpt2).encode
    encode("Anything that is set up on first use is not timed.")
    started = perf_counter()
    for text in texts:
        encode(text)
    seconds = (perf_counter() - started) / len(texts)
    return {"seconds": seconds} | hash_ids(array("H", encode(text)) for text in texts)


def decode_short(tool: str, corpus: str | None, gpt2: str) -> Answer:
    """The time of one call, on the lists of ids that `encode_short` makes."""
    _use_one_core()
    texts = _short_texts(corpus)
    tokenizer = tiktoken_encoding(gpt2) if tool == "tiktoken" else _our_tokenizer(gpt2)
    encode = tokenizer.encode_ordinary if tool == "tiktoken" else tokenizer.encode
    rows, decode = list(map(encode, texts)), tokenizer.decode
    if list(map(decode, rows)) != texts:
        raise AssertionError(f"{tool} does not give the texts back.")
    started = perf_counter()
    for ids in rows:
        decode(ids)
    seconds = (perf_counter() - started) / len(rows)
    return {"seconds": seconds} | hash_ids(array("H", ids) for ids in rows)


def _short_texts(corpus: str | None) -> list[str]:
    if not corpus:
        return [_SENTENCE] * _SHORT_CALLS
    lines = (line for text in documents(corpus) for line in text.split("\n"))
    return list(islice((line for line in lines if 20 <= len(line) <= 80), _SHORT_CALLS))


def encode_corpus(corpus: str, gpt2: str, cache_dir: str, is_loaded: bool) -> Answer:
    from mmbpe import encode

    tokenizer = _our_tokenizer(gpt2) if is_loaded else gpt2
    started = perf_counter()
    cache = encode([corpus], tokenizer, cache_dir=cache_dir)
    return {"seconds": perf_counter() - started, "cache": cache.path.name}


def cache_ids(path: str, limit: int | None) -> Answer:
    """Not timed: the hash of the first `limit` documents of a cache."""
    from mmbpe import TokenCache

    cache = TokenCache.open(path)
    return hash_ids(ids[:-1] for ids in islice(cache, limit))


def loader(cache: str) -> Answer:
    from mmbpe import Loader, TokenCache

    batches = Loader([TokenCache.open(cache)], batch_size=_BATCH_SIZE, block_size=_BLOCK_SIZE)
    return _time_batches(batches.__next__)


def memmap_slices(file: str) -> Answer:
    """As nanoGPT, but without torch, and with the file mapped once and not for each batch."""
    import numpy as np

    ids, chance = np.memmap(file, np.uint16, "r"), np.random.default_rng(0)

    def next_batch() -> tuple[Any, ...]:
        starts = chance.integers(len(ids) - _BLOCK_SIZE, size=_BATCH_SIZE).tolist()
        inputs = np.stack([ids[i : i + _BLOCK_SIZE].astype(np.int64) for i in starts])
        targets = np.stack([ids[i + 1 : i + 1 + _BLOCK_SIZE].astype(np.int64) for i in starts])
        return inputs, targets

    return _time_batches(next_batch)


def _time_batches(next_batch: Callable[[], tuple[Any, ...]]) -> Answer:
    started = perf_counter()
    for _ in range(_BATCHES):
        inputs, _targets = next_batch()
    return {"seconds": (perf_counter() - started) / _BATCHES, "shape": inputs.shape}


def _our_tokenizer(gpt2: str) -> Any:
    from mmbpe import Tokenizer

    return Tokenizer.load(gpt2)


def _use_one_core() -> None:
    os.sched_setaffinity(0, {max(os.sched_getaffinity(0))})
