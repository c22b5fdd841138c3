"""Untimed work in the environment of tokenizers 0.23."""

import json
from array import array
from base64 import b64encode
from itertools import islice
from pathlib import Path

from bench.jobs.common import SEPARATOR, Answer, batches, byte_spellings, documents, hash_ids


def ids(corpus: str, tokenizer: str, limit: int | None, pattern: str | None) -> Answer:
    from tokenizers import Regex, Tokenizer, pre_tokenizers

    oracle = Tokenizer.from_file(tokenizer)
    oracle_size = oracle.get_vocab_size()
    if pattern:
        oracle.pre_tokenizer = pre_tokenizers.Sequence(
            [
                pre_tokenizers.Split(Regex(pattern), "isolated"),
                pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False),
            ]
        )
    return hash_ids(
        array("H" if oracle_size <= 1 << 16 else "I", encoding.ids)
        for batch in batches(islice(documents(corpus), limit))
        for encoding in oracle.encode_batch_fast(batch, add_special_tokens=False)
    )


def fetch_gpt2(folder: str) -> Answer:
    """Download GPT-2's files, and write its vocabulary as tiktoken's ranks."""
    from huggingface_hub import hf_hub_download

    for name in ("tokenizer.json", "vocab.json", "merges.txt"):
        hf_hub_download("openai-community/gpt2", name, local_dir=folder)
    byte_of = {spelling: byte for byte, spelling in byte_spellings().items()}
    vocabulary = json.loads(Path(folder, "vocab.json").read_bytes())
    del vocabulary[SEPARATOR]
    lines = (
        b"%s %d\n" % (b64encode(bytes(byte_of[character] for character in token)), rank)
        for token, rank in vocabulary.items()
    )
    Path(folder, "gpt2.tiktoken").write_bytes(b"".join(lines))
    return {}


def fetch_xlm_r(folder: str) -> Answer:
    from huggingface_hub import hf_hub_download

    for name in ("tokenizer.json", "sentencepiece.bpe.model"):
        hf_hub_download("FacebookAI/xlm-roberta-base", name, local_dir=folder)
    return {}
