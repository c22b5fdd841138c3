"""Untimed work in the environment of tokenizers 0.23."""

import json
from array import array
from base64 import b64decode, b64encode
from itertools import islice
from pathlib import Path

from bench.jobs.common import SEPARATOR, Answer, batches, byte_spellings, documents, hash_ids

_LLAMA3_PATTERN = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}"
    r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)


def ids(corpus: str, tokenizer: str, limit: int | None) -> Answer:
    from tokenizers import Tokenizer

    oracle = Tokenizer.from_file(tokenizer)
    oracle_size = oracle.get_vocab_size()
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


def convert_llama3(ranks_file: str, folder: str) -> Answer:
    """Write Meta's ranks as its tokenizer.json has them: each way to join two tokens is a merge."""
    from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers, processors

    spellings = byte_spellings()
    ranks = {
        b64decode(token).decode("latin-1").translate(spellings): int(rank)
        for token, rank in map(str.split, Path(ranks_file).read_text().splitlines())
    }
    splits = ((token[:at], token[at:]) for token in ranks for at in range(1, len(token)))
    merges = sorted(
        (pair for pair in splits if pair[0] in ranks and pair[1] in ranks),
        key=lambda pair: (ranks["".join(pair)], ranks[pair[0]], ranks[pair[1]]),
    )
    tokenizer = Tokenizer(models.BPE(ranks, merges, ignore_merges=True))
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence(
        [
            pre_tokenizers.Split(Regex(_LLAMA3_PATTERN), "isolated"),
            pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False),
        ]
    )
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.post_processor = processors.ByteLevel(trim_offsets=False)
    roles = {"bos_token": "<|begin_of_text|>", "eos_token": "<|end_of_text|>"}
    reserved = (f"<|reserved_special_token_{number}|>" for number in range(254))
    tokenizer.add_special_tokens([*roles.values(), *reserved])
    Path(folder, "tokenizer_config.json").write_text(json.dumps(roles))
    tokenizer.save(f"{folder}/tokenizer.json")
    return {}
