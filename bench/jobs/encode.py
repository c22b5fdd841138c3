"""The peers' encoders. They count their tokens, and write nothing."""

import os
from collections.abc import Iterator
from typing import Any

from bench.jobs import inputs
from bench.jobs.common import SEPARATOR, Answer, hash_ids


def gigatoken(corpus: str, folder: str) -> Answer:
    return {"tokens": sum(len(batch.layout.content) for batch in _gigatoken(corpus, folder))}


def gigatoken_ids(corpus: str, folder: str) -> Answer:
    """Not timed."""
    from itertools import pairwise

    from gigatoken import Tokenizer

    kind = "u2" if Tokenizer(f"{folder}/tokenizer.json").vocab_size <= 1 << 16 else "u4"
    return hash_ids(
        batch.layout.content.data[start:end].astype(kind)
        for batch in _gigatoken(corpus, folder)
        for start, end in pairwise(batch.layout.offsets.data)
    )


def _gigatoken(corpus: str, folder: str) -> Iterator[Any]:
    from gigatoken import BytesSource, Tokenizer

    parts: Iterator[Any]
    if corpus.endswith(".txt"):
        parts = (BytesSource(block, SEPARATOR) for block in inputs.text_blocks(corpus))
    else:
        parts = (inputs.parquet_bytes if corpus.endswith(".parquet") else inputs.strings)(corpus)
    return map(Tokenizer(f"{folder}/tokenizer.json").encode_batch, parts)


def gigatoken_file(corpus: str, folder: str) -> Answer:
    """It reads the file itself, and holds all the ids."""
    from gigatoken import JsonlFileSource, ParquetFileSource, TextFileSource, Tokenizer

    if corpus.endswith(".txt"):
        source = TextFileSource([corpus], separator=SEPARATOR)
    else:
        source = (ParquetFileSource if corpus.endswith(".parquet") else JsonlFileSource)([corpus])
    encoded = Tokenizer(f"{folder}/tokenizer.json").encode_files(source)
    return {"tokens": len(encoded.layout.content)}


def snaptokens(corpus: str, folder: str) -> Answer:
    from snaptokens import Tokenizer

    encode = Tokenizer.from_file(f"{folder}/tokenizer.json").encode_batch_flat
    return {"tokens": sum(len(encode(batch)[0]) // 4 for batch in inputs.strings(corpus))}


def tokenizers(corpus: str, folder: str) -> Answer:
    from tokenizers import Tokenizer

    encode = Tokenizer.from_file(f"{folder}/tokenizer.json").compile().encode_batch
    encoded = (encode(batch, add_special_tokens=False) for batch in inputs.strings(corpus))
    return {"tokens": sum(sum(map(len, batch)) for batch in encoded)}


def tiktoken(corpus: str, folder: str) -> Answer:
    from concurrent.futures import ThreadPoolExecutor

    encoding = tiktoken_encoding(folder)

    # Its own batch method is such a pool too, but makes a Python int for each token.
    def count(text: str) -> int:
        return len(encoding.encode_to_numpy(text, disallowed_special=()))

    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        return {"tokens": sum(sum(pool.map(count, batch)) for batch in inputs.strings(corpus))}


def sentencepiece(corpus: str, model: str) -> Answer:
    return {"tokens": sum(map(len, _sentencepiece_arrays(corpus, model)))}


def sentencepiece_ids(corpus: str, model: str) -> Answer:
    """Not timed."""
    return hash_ids(ids.astype("u2") for ids in _sentencepiece_arrays(corpus, model))


def _sentencepiece_arrays(corpus: str, model: str) -> Iterator[Any]:
    from sentencepiece import SentencePieceProcessor

    processor, threads = SentencePieceProcessor(model), len(os.sched_getaffinity(0))
    for batch in inputs.strings(corpus):
        yield from processor.encode(batch, return_type="numpy", num_threads=threads)


def tiktoken_encoding(gpt2: str) -> Any:
    from base64 import b64decode

    from tiktoken import Encoding
    from tiktoken_ext.openai_public import r50k_pat_str

    with open(f"{gpt2}/gpt2.tiktoken") as file:
        ranks = {b64decode(token): int(rank) for token, rank in map(str.split, file)}
    return Encoding(
        "gpt2", pat_str=r50k_pat_str, mergeable_ranks=ranks, special_tokens={SEPARATOR: len(ranks)}
    )
