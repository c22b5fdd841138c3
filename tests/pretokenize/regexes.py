"""Seeded regexes and texts, and how mmbpe and the other libraries split them."""

from itertools import pairwise

import numpy as np
import tiktoken
from tokenizers import Regex
from tokenizers.pre_tokenizers import Split

from mmbpe.pretokenize.regex.parser import parse
from mmbpe.pretokenize.regex.pattern import compiled
from mmbpe.pretokenize.regex.syntax import widths
from mmbpe.runtime.arrays import bounds_of

LETTERS = "aaabbbcAB1 \n-é中😀"
CLASSES = [*"aaabbcA1 é中.", r"\n", r"\s", r"\S", r"\d", r"\w", r"\W", r"\p{L}", r"\P{Ll}", "[ab]"]
CLASSES += ["[^a]", r"[^\s\d]", "[a-c&&[^b]]", r"[\w-]", "[[:upper:]]", r"\x{1F600}"]
ANCHORS = ["^", "$", r"\A", r"\z", r"\b", r"\B"]
COUNTS = ["?", "*", "+", "+", "{2}", "{1,3}", "{2,}", "{0,2}"]


def random_regex(rng, depth=2):
    return "|".join(_sequence(rng, depth) for _ in range(rng.choice([1, 1, 2, 2, 3])))


def _sequence(rng, depth):
    return "".join(_item(rng, depth) for _ in range(rng.choice([1, 1, 2, 2, 3])))


def _item(rng, depth):
    roll = rng.random()
    if roll < 0.06:
        return rng.choice(ANCHORS)
    if roll < 0.16:
        body = "".join(rng.choices(CLASSES, k=rng.choice([1, 1, 1, 1, 2])))
        return f"(?{rng.choice(['=', '!', '<=', '<!'])}{body})"
    atom, counts = rng.choice(CLASSES), COUNTS
    if depth and roll < 0.34:
        atom = f"({rng.choice(['', '?:', '?:', '?:', '?i:', '?>'])}{random_regex(rng, depth - 1)})"
        if widths(parse(atom, oniguruma=True).tree)[0] == 0:
            # How Oniguruma requires two empty rounds depends on the size of its own bytecode.
            counts = [count for count in COUNTS if not count.startswith("{2")]
    if rng.random() < 0.5:
        atom += rng.choice(counts) + rng.choice(["", "", "", "", "?", "+"])
    return atom


def random_texts(rng, count, longest=14):
    return ["".join(rng.choices(LETTERS, k=rng.randint(0, longest))) for _ in range(count)]


def our_words(source, texts):
    """The words of each text, all split in one batch."""
    encoded = [text.encode() for text in texts]
    data = b"".join(encoded)
    bounds, places = compiled(source).split(data, bounds_of(list(map(len, encoded)), np.int32))
    words = [data[start:end].decode() for start, end in pairwise(bounds.tolist())]
    return [words[first:last] for first, last in pairwise(places.tolist())]


def their_words(source, texts):
    split = Split(Regex(source), "isolated")
    return [[word for word, _ in split.pre_tokenize_str(text)] for text in texts]


def accepted_by_tokenizers(source):
    try:
        Regex(source)
    except Exception:
        return False
    return True


def tiktoken_matches(source, texts):
    """With every substring a token, each token is one match. tiktoken drops the gaps."""
    tokens = {bytes([byte]): None for byte in range(256)}
    for text in texts:
        spans = ((start, end) for end in range(len(text) + 1) for start in range(end))
        tokens |= {text[start:end].encode(): None for start, end in spans}
    ranks = {token: rank for rank, token in enumerate(tokens)}
    encoding = tiktoken.Encoding("words", pat_str=source, mergeable_ranks=ranks, special_tokens={})
    return [[encoding.decode([token]) for token in encoding.encode(text)] for text in texts]
