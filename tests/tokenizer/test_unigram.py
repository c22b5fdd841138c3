"""The Unigram segmenter, against Hugging Face's."""

import pickle
import random

import pytest
import tokenizers

import mmbpe
from mmbpe.pretokenize.rules import SplitRules
from mmbpe.tokenizer.model import Model

LETTERS = "aab é語"


def random_unigram(unit, seed, pattern="gpt2"):
    rng = random.Random(seed)
    texts = ["".join(rng.choices(LETTERS, k=rng.randint(1, 5))) for _ in range(150)]
    pieces = [text.encode() for text in [*texts, *"<>0x41unk"]]
    if unit == "byte":
        pieces = [piece[rng.randrange(len(piece)) :] for piece in pieces]
    start = Model.initial(SplitRules.from_pattern(pattern, ["</s>"]), unit)
    # Few distinct scores, so that many paths tie.
    return mmbpe.Tokenizer(start.with_pieces({piece: -rng.randint(2, 6) for piece in pieces}))


@pytest.mark.parametrize("pattern", ["gpt2", r"[^\n]+"])
@pytest.mark.parametrize("unit", ["byte", "unicode"])
def test_ids_are_those_of_hugging_face_and_survive_saving(unit, pattern, tmp_path):
    rng = random.Random(1)
    parts = [*LETTERS * 4, "🙂", "z", "</s>", "<0x41>", "<unk>"]
    texts = ["".join(rng.choices(parts, k=rng.choice([0, 3, 20, 200]))) for _ in range(200)]
    texts += ["".join(rng.choices(LETTERS + "z", k=20_000)), "a" * 20_001, "z" * 9_000]
    for seed in range(3):
        tokenizer = random_unigram(unit, seed, pattern)
        tokenizer.save(tmp_path)
        theirs = tokenizers.Tokenizer.from_file(str(tmp_path / "tokenizer.json"))
        loaded = pickle.loads(pickle.dumps(mmbpe.Tokenizer.load(tmp_path)))
        assert loaded.fingerprint == tokenizer.fingerprint
        for text in texts:
            ids = loaded.encode(text, allow_special=True)
            assert ids == theirs.encode(text).ids
            assert loaded.decode(ids) == text
        assert 0 not in loaded.encode("</s>")


def test_scores_are_part_of_the_fingerprint():
    start = Model.initial(SplitRules.from_pattern("gpt2"), "byte")
    one, other = (start.with_pieces({b"ab": score}) for score in (-1, -2))
    assert one.fingerprint != other.fingerprint


def test_what_needs_merges_says_so(tmp_path):
    from mmbpe.tokenizer.exporting import export_tokenizer

    for format in ("gpt2", "tiktoken"):
        with pytest.raises(mmbpe.Error, match=f"{format} format needs a BPE tokenizer"):
            export_tokenizer(random_unigram("byte", 0), format, tmp_path / "out")
