"""Corpora, an oracle and a look into the cache folder, for the tests of this area."""

import json

import numpy as np
import tokenizers
from support import odd_texts, real_texts

EOT = "<|endoftext|>"


def byte_level(model):
    oracle = tokenizers.Tokenizer(model)
    oracle.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    oracle.decoder = tokenizers.decoders.ByteLevel()
    return oracle


def padded_tokenizer(path, vocab_size, without=""):
    """Bytes, no merges, and the end token as the very last id."""
    names = [name for name in sorted(BYTES) if name not in without]
    names += [f"filler{number}" for number in range(vocab_size - len(names) - 1)]
    oracle = byte_level(tokenizers.models.BPE({name: i for i, name in enumerate(names)}, []))
    oracle.add_special_tokens([EOT])
    oracle.save(str(path))
    return oracle


BYTES = tokenizers.pre_tokenizers.ByteLevel.alphabet()


def documents(seed, count=60):
    """Odd short texts, some empty, and a few stretches of real text."""
    real = [text[seed * 50 :][:3000] for text in real_texts(count // 10)]
    return [*odd_texts(seed, count // 2), "", *real, *odd_texts(seed + 1000, count // 2)]


def write_jsonl(path, texts):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))
    return path


def expected_ids(oracle, texts, *, end=True):
    oracle.encode_special_tokens = True
    ending = [oracle.token_to_id(EOT)] * end
    return [oracle.encode(text).ids + ending for text in texts]


def learned(ids):
    return np.asarray(ids) % 3 != 0


def ids_of(cache):
    return [document.tolist() for document in cache]


def flat(lists):
    return np.array([id_ for ids in lists for id_ in ids], np.int64)


def segments_in(folder):
    return sorted(folder.rglob("*.segment"))


def files_in(folder):
    return {str(path.relative_to(folder)) for path in folder.rglob("*") if path.is_file()}
