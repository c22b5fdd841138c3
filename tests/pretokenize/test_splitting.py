"""Patterns split as tokenizers 0.23 does, whichever way they are run."""

import pickle
import random
import re
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from pretokenize.regexes import (
    accepted_by_tokenizers,
    our_words,
    random_regex,
    random_texts,
    their_words,
)
from support import odd_texts, real_texts

from mmbpe.kernels.one_pass_scan import OnePassScanner
from mmbpe.kernels.scan import RetryScanner
from mmbpe.pretokenize.presets import PRESETS
from mmbpe.pretokenize.regex.pattern import compiled

STAGES = {f"{name}-{n}": stage for name in PRESETS for n, stage in enumerate(PRESETS[name])}
ONE_PASS, RETRY, SLOW = OnePassScanner, RetryScanner, type(None)
EXAMPLES = {
    r"\w+|[^\w\s]+": ONE_PASS,
    r"'ll|\p{L}+": ONE_PASS,  # a gap that is known only after the next word has begun
    r"\b|(?i:é+?)$|^\s*": ONE_PASS,
    r"(?:a|\s*)+|x": ONE_PASS,
    r"\d{1,3}+|\R|(?>[a-c]{1,2})c": ONE_PASS,
    "": ONE_PASS,
    r"[^.]{1,70}": ONE_PASS,
    r"<[^>]+>|\w+|.": RETRY,
    r"(?<=\d)[^.]*\.|\s*": RETRY,
    r"(\p{L})\1|\p{N}+": SLOW,
    r"(?i)(?<x>[a-c])\k<x>|\s": SLOW,
    r"\w+(?=ing)|(?<!\r\n)\s|": SLOW,
    r"(?>\w+|\w+ )\s|.\Z": SLOW,
    r"\S(\s|(?<!\s)){2}\w(?!\w\w)": SLOW,
    r"[ab]*a[ab]{14}|.": SLOW,  # too many states
}


def whole(data):
    return np.array([0, len(data)], np.int32)


@pytest.mark.parametrize("source", STAGES.values(), ids=STAGES)
def test_presets_split_as_tokenizers_does_in_one_pass(source):
    texts = [*odd_texts(1, 1500), *real_texts()[:3]]
    assert our_words(source, texts) == their_words(source, texts)
    assert isinstance(compiled(source).scanner, OnePassScanner)


@pytest.mark.parametrize(("source", "kind"), EXAMPLES.items())
def test_each_way_of_running_splits_as_tokenizers_does(source, kind):
    texts = [*odd_texts(2, 500), *random_texts(random.Random(2), 500), real_texts()[0][:5000]]
    assert our_words(source, texts) == their_words(source, texts)
    assert isinstance(compiled(source).scanner, kind)
    assert compiled(source).is_slow == (kind is SLOW)


@pytest.mark.parametrize("seed", range(3))
def test_generated_regexes_split_as_tokenizers_does(seed):
    rng = random.Random(seed)
    kinds = set()
    for source in filter(accepted_by_tokenizers, (random_regex(rng) for _ in range(120))):
        texts = random_texts(rng, 40, 10)
        expected = their_words(source, texts)
        assert our_words(source, texts) == expected, source
        assert their_words(compiled(source).portable, texts) == expected, source
        kinds.add(type(compiled(source).scanner))
    assert kinds == {ONE_PASS, RETRY, SLOW}


@pytest.mark.parametrize("source", STAGES.values(), ids=STAGES)
def test_long_runs_take_linear_time(source):
    """A quadratic scan of these would not end."""
    size = 10**6
    for data in (b"=" * size, b" " * size + b"x", b"\n" + b" " * size, "中A".encode() * size):
        bounds, _ = compiled(source).split(data, whole(data))
        assert (bounds[0], bounds[-1]) == (0, len(data))
        assert (np.diff(bounds) > 0).all()


def test_attempts_that_fail_late_take_linear_time():
    data = b"<" * 10**6
    assert len(compiled(r"<[^>]+>|\w+|.").split(data, whole(data))[0]) == len(data) + 1


@pytest.mark.parametrize("source", [*PRESETS["o200k"], *EXAMPLES])
def test_invalid_utf8_is_still_tiled(source):
    rng = random.Random(3)
    data = bytes(rng.choices(b"a 1\x80\xbf\xc3\xe2\xed\xf0\xf4\xf8\xff", k=3000))
    given = np.array([0, *sorted(rng.choices(range(len(data)), k=500)), len(data)], np.int32)
    bounds, places = compiled(source).split(data, given)
    assert (np.diff(bounds) > 0).all()
    assert bounds[places].tolist() == given.tolist()


@pytest.mark.parametrize("source", [r"\w+", r"<[^>]+>|\w+|.", r"(b)\1"])
def test_no_texts_and_empty_texts(source):
    assert our_words(source, []) == []
    assert our_words(source, ["", "a", "", ""]) == [[], ["a"], [], []]


@pytest.mark.parametrize(
    "source", [*STAGES.values(), *(s for s in EXAMPLES if EXAMPLES[s] is ONE_PASS)]
)
def test_a_text_of_many_words_splits_as_tokenizers_does(source):
    """The scanner hands out a few thousand at a time, while the last ends may still move."""
    texts = ["".join(random_texts(random.Random(4), 3000)), "".join(odd_texts(4, 1500))]
    assert our_words(source, texts) == their_words(source, texts)


def test_threads_share_a_pattern():
    pattern = compiled(*PRESETS["cl100k"])
    texts = [text.encode() for text in real_texts()]
    expected = [pattern.split(data, whole(data))[0].tolist() for data in texts]
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda data: pattern.split(data, whole(data))[0], texts))
    assert [bounds.tolist() for bounds in results] == expected


@pytest.mark.parametrize(
    "source", [r"\s+|\S+", r"\s+(?!\S)|\S+", r"[\s\S]{1,3}", ".", r"\d", "a*", r"\S+\s*|\s", "a|bc"]
)
def test_what_a_pattern_says_of_itself(source):
    texts = random_texts(random.Random(4), 300)
    assert compiled(source).has_gaps == any(re.sub(source, "", text) for text in texts)
    lengths = {len(found) for text in texts for found in re.findall(source, text)}
    assert compiled(source).is_one_character == (lengths == {1})
    assert pickle.loads(pickle.dumps(compiled(source))).source == source
