"""The peers' encoders, with GPT-2. They count their tokens, and write nothing."""

import os
from typing import Any

from bench.jobs.common import SEPARATOR, Answer, batches, documents


def gigatoken(corpus: str, gpt2: str) -> Answer:
    import awkward
    from gigatoken import TextFileSource, Tokenizer

    source = TextFileSource([corpus], separator=SEPARATOR)
    encoded = Tokenizer(f"{gpt2}/tokenizer.json").encode_files(source)
    return {"tokens": int(awkward.sum(awkward.num(encoded)))}


def tokenizers(corpus: str, gpt2: str) -> Answer:
    from tokenizers import Tokenizer

    compiled = Tokenizer.from_file(f"{gpt2}/tokenizer.json").compile()
    encoded = (
        compiled.encode_batch(batch, add_special_tokens=False)
        for batch in batches(documents(corpus))
    )
    return {"tokens": sum(sum(map(len, batch)) for batch in encoded)}


def tiktoken(corpus: str, gpt2: str) -> Answer:
    from concurrent.futures import ThreadPoolExecutor

    encoding = tiktoken_encoding(gpt2)

    # Its own batch method is such a pool too, but makes a Python int for each token.
    def count(text: str) -> int:
        return len(encoding.encode_to_numpy(text, disallowed_special=()))

    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        return {"tokens": sum(sum(pool.map(count, batch)) for batch in batches(documents(corpus)))}


def tiktoken_encoding(gpt2: str) -> Any:
    from base64 import b64decode

    from tiktoken import Encoding
    from tiktoken_ext.openai_public import r50k_pat_str

    with open(f"{gpt2}/gpt2.tiktoken") as file:
        ranks = {b64decode(token): int(rank) for token, rank in map(str.split, file)}
    return Encoding(
        "gpt2", pat_str=r50k_pat_str, mergeable_ranks=ranks, special_tokens={SEPARATOR: len(ranks)}
    )
