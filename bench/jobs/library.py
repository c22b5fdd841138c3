"""Calls that are timed inside one process, without the imports and the loading of their inputs."""

import os
from array import array
from collections.abc import Callable
from itertools import islice
from time import perf_counter
from typing import Any

from bench.jobs.common import SEPARATOR, Answer, documents, hash_ids

_SHORT_CALLS = 50_000
_BATCHES, _BATCH_SIZE, _BLOCK_SIZE = 5000, 12, 1024


def encode_short(tool: str, corpus: str, gpt2: str) -> Answer:
    """The time of one call, on a corpus's short lines."""
    _use_one_core()
    texts = _short_texts(corpus)
    is_peer = tool == "tiktoken"
    encode = _tiktoken(gpt2).encode_ordinary if is_peer else _our_tokenizer(gpt2).encode
    encode("Anything that is set up on first use is not timed.")
    started = perf_counter()
    for text in texts:
        encode(text)
    seconds = (perf_counter() - started) / len(texts)
    return {"seconds": seconds} | hash_ids(array("H", encode(text)) for text in texts)


def decode_short(tool: str, corpus: str, gpt2: str) -> Answer:
    """The time of one call, on the lists of ids that `encode_short` makes."""
    _use_one_core()
    texts = _short_texts(corpus)
    tokenizer = _tiktoken(gpt2) if tool == "tiktoken" else _our_tokenizer(gpt2)
    encode = tokenizer.encode_ordinary if tool == "tiktoken" else tokenizer.encode
    rows, decode = list(map(encode, texts)), tokenizer.decode
    if list(map(decode, rows)) != texts:
        raise AssertionError(f"{tool} does not give the texts back.")
    started = perf_counter()
    for ids in rows:
        decode(ids)
    seconds = (perf_counter() - started) / len(rows)
    return {"seconds": seconds} | hash_ids(array("H", ids) for ids in rows)


def _short_texts(corpus: str) -> list[str]:
    lines = (line for text in documents(corpus) for line in text.split("\n"))
    return list(islice((line for line in lines if 20 <= len(line) <= 80), _SHORT_CALLS))


def cache_ids(path: str, limit: int | None) -> Answer:
    """Not timed: the hash of the first `limit` documents of a cache."""
    from mmbpe import TokenCache

    cache = TokenCache.open(path)
    return hash_ids(ids[:-1] for ids in islice(cache, limit))


def compare_view(view: str, cache: str, folder: str, step: str) -> Answer:
    """Not timed: all the scores and lengths, and some ids, of the documents that `step` keeps."""
    import numpy as np

    from mmbpe import TokenCache

    some, whole, plan = TokenCache.open(view), TokenCache.open(cache), np.load(f"{folder}/plan.npz")
    numbers = np.flatnonzero(plan[step])
    is_as_planted = (
        np.array_equal(some.column("score").to_numpy(), plan["scores"][numbers])
        and np.array_equal(some.lengths, whole.lengths[numbers])
        and all(np.array_equal(some[at], whole[numbers[at]]) for at in range(0, len(some), 100))
    )
    return {"documents": len(some), "tokens": len(some.tokens), "is_as_planted": is_as_planted}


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
    seconds = (perf_counter() - started) / _BATCHES
    return {"seconds": seconds, "shape": inputs.shape} | hash_ids(inputs)


def _our_tokenizer(gpt2: str) -> Any:
    from mmbpe import Tokenizer

    return Tokenizer.load(gpt2)


def _tiktoken(gpt2: str) -> Any:
    from base64 import b64decode

    from tiktoken import Encoding
    from tiktoken_ext.openai_public import r50k_pat_str

    with open(f"{gpt2}/gpt2.tiktoken") as file:
        ranks = {b64decode(token): int(rank) for token, rank in map(str.split, file)}
    return Encoding(
        "gpt2", pat_str=r50k_pat_str, mergeable_ranks=ranks, special_tokens={SEPARATOR: len(ranks)}
    )


def _use_one_core() -> None:
    os.sched_setaffinity(0, {max(os.sched_getaffinity(0))})
