"""Starting a word's merges from whole characters never changes its ids."""

import random
from itertools import pairwise

import naive
import pytest

from mmbpe import Tokenizer
from mmbpe.pretokenize.rules import BYTE_NAMES

# They share lead bytes and continuation bytes, so that a merge across two is often in the way.
CHARACTERS = "ab дежЄ中丸串东乸😀"


def name_of(token):
    return "".join(BYTE_NAMES[byte] for byte in token)


def random_merges(rng, words, count):
    merges = []
    for _ in range(count):
        tokens = naive.encode_word(rng.choice(words), merges)
        if pairs := list(pairwise(tokens)):
            merges.append(rng.choice(pairs))
    return merges


@pytest.mark.parametrize("shuffled", [0, 10, 200], ids=["as learned", "a few moved", "any order"])
@pytest.mark.parametrize("seed", range(8))
def test_any_merges_give_the_ids_of_tokenizers(seed, shuffled, write_json, check_ids):
    rng = random.Random(seed)
    words = ["".join(rng.choices(CHARACTERS, k=rng.randint(1, 1 + seed))) for _ in range(600)]
    merges = random_merges(rng, words, 70)
    for _ in range(shuffled):
        merges.insert(rng.randrange(len(merges)), merges.pop(rng.randrange(len(merges))))
    names = dict.fromkeys([*BYTE_NAMES, *(name_of(left + right) for left, right in merges)])
    byte_level = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False}
    path = write_json(
        {
            "version": "1.0",
            "pre_tokenizer": byte_level | {"use_regex": seed % 2 == 0},
            "decoder": byte_level,
            "model": {
                "type": "BPE",
                "vocab": {name: id_ for id_, name in enumerate(names)},
                "merges": [[name_of(left), name_of(right)] for left, right in merges],
            },
        }
    )
    texts = ["".join(rng.choices(CHARACTERS, k=rng.randint(1, 12))) for _ in range(1500)]
    check_ids(Tokenizer.load(path), path, texts)
