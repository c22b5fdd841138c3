"""Normalizing only around doubtful characters gives what normalizing all the text gives."""

import random
import unicodedata
from itertools import pairwise

import numpy as np
import pytest

from mmbpe.pretokenize.normalizers import class_mask, normalize_texts
from mmbpe.pretokenize.rules import Transform


@pytest.mark.parametrize("form", ["NFC", "NFD", "NFKC", "NFKD"])
def test_every_character_that_decomposes_and_its_parts(form):
    known = np.flatnonzero(class_mask("normalized")[:0x30000]).tolist()
    wholes = [c for c in map(chr, known) if unicodedata.decomposition(c) or c in "가각힣"]
    items = [*wholes, *(unicodedata.normalize("NFD", c) for c in wholes), *"\u0323\u0301" * 200]
    chance = random.Random(0)
    chance.shuffle(items)
    text = "".join(item + chance.choice(["", "e", "語" * 90, "a" * 300]) for item in items)
    cuts = sorted(chance.choices(range(len(text)), k=2000))
    texts = [text[start:end] for start, end in pairwise([0, 0, *cuts, len(text)])]
    expected = [unicodedata.normalize(form, each).encode() for each in texts]
    assert normalize_texts([Transform(form)], texts) == expected
