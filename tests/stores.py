"""Makes stores for the tests, and reads back what is in stores and tokenizers."""

import json
from collections import Counter

import numpy as np

import mmbpe
from mmbpe.store.contents import Contents

GPT2_PATTERN = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"


def store_of(counts, path, **options):
    listed = path.with_suffix(".json")
    listed.write_text(json.dumps(counts))
    return mmbpe.ingest(listed, path, format="counts", **options)


def counts_in(store):
    counts = {}
    for page in Contents.of(store).pages():
        for word, count in zip(page.words(), page.counts.tolist(), strict=True):
            assert word.decode() not in counts
            counts[word.decode()] = count
    return counts


def expected_counts(texts):
    """The words of GPT-2's pattern, as Hugging Face splits them."""
    from tokenizers import Regex, pre_tokenizers

    split = pre_tokenizers.Split(Regex(GPT2_PATTERN), "isolated").pre_tokenize_str
    parts = (part for text in texts for part in text.split("<|endoftext|>"))
    return dict(Counter(word for part in parts for word, _ in split(part)))


def merges_of(tokenizer):
    spellings = tokenizer._model.spellings()
    merges = tokenizer._model.bpe().merges
    return [(spellings[left], spellings[right]) for left, right, _ in merges]


def files_in(folder):
    """Every file's content by its name, hidden ones too."""
    paths = (path for path in folder.rglob("*") if path.is_file())
    return {str(path.relative_to(folder)): path.read_bytes() for path in paths}


def rare_words(count, seed=0):
    """Text of `count` words of 6 to 17 letters, nearly all different."""
    rng = np.random.default_rng(seed)
    lengths = rng.integers(7, 19, count)
    letters = (rng.random(lengths.sum()) ** 2 * 26).astype(np.uint8) + ord("a")
    letters[np.cumsum(lengths) - lengths] = ord(" ")
    return letters.tobytes()


def random_counts(rng, letters=None):
    """Few letters and small counts, so that runs and ties are everywhere."""
    letters = letters or rng.choice(["ab", "abc", "aab ", "a b:", "abcdefgh", "aé中 "])
    most = rng.choice([1, 3, 50])
    return {
        "".join(rng.choices(letters, k=rng.randint(2, rng.choice([4, 12, 40])))): rng.randint(
            1, most
        )
        for _ in range(rng.randint(1, 25))
    }


def random_limits(rng):
    limits = {
        "min_frequency": rng.choice([0, 2, 5]),
        "max_token_bytes": rng.choice([2, 3, 6]),
        "max_token_words": rng.choice([1, 2]),
        "forbid": rng.choice([[": "], ["aa"], ["b", "a "]]),
    }
    return {name: value for name, value in limits.items() if rng.random() < 0.35}
