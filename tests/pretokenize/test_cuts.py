"""Cutting a document where the cutter says never changes its words."""

import pickle
import random
import warnings
from itertools import pairwise

import numpy as np
import pytest
from pretokenize.regexes import LETTERS, accepted_by_tokenizers, random_regex
from support import ODD_PIECES, odd_text, real_texts

from mmbpe.pretokenize.cuts import Cutter
from mmbpe.pretokenize.presets import PRESETS
from mmbpe.pretokenize.rules import (
    AddedToken,
    MarkSpaces,
    Prepend,
    Replace,
    Split,
    SplitRules,
    Transform,
)
from mmbpe.pretokenize.splitter import Splitter

TRANSFORMS = ["NFC", "NFD", "NFKC", "NFKD", "Lowercase", "StripAccents", "StripLeft", "StripRight"]
NORMALIZERS = [*map(Transform, TRANSFORMS), Replace(" ", "_"), Replace("ab", "1"), Replace("b", "")]
NORMALIZERS += [
    Prepend("_"),
    Replace(r"\s+", " ", is_regex=True),
    Replace("a+b", "", is_regex=True),
]
MARKS = [MarkSpaces(mark, prefix) for mark in " _" for prefix in ("always", "first", "never")]
PATTERNS = [*PRESETS["gpt2"], *PRESETS["cl100k"], ".{1,3}", r"\p{N}", "_[^_]*", r"\w{1,2}\b|a"]
TOKENS = ["<s>", "ab", "b a", "  ", "1", "é", "aab", "A\n", " <"]
PIECES = [*LETTERS, *TOKENS, *"_eﬁ\u0301\u0323\u1100\u1161\u11a8가ｶﾞ¨İ"]


def quiet_splitter(rules):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # that a pattern is slow
        return Splitter(rules)


def cutter_for(pattern, special=()):
    return Cutter(quiet_splitter(SplitRules.from_pattern(pattern, special)))


def words_and_tokens(splitter, parts, allow_special):
    items = []
    for index, part in enumerate(parts):
        words = splitter.split(
            part, np.array([0, len(part)], np.int32), allow_special, continued=index > 0
        )
        texts = [words.data[start:end] for start, end in pairwise(words.bounds.tolist())]
        runs = pairwise([0, *words.run_ends.tolist()])
        for (first, last), token in zip(runs, words.run_tokens.tolist(), strict=True):
            items += texts[first:last] + [token] * (token >= 0)
    return items


def check_cuts(rules, texts, rng):
    """Try both kinds of cut on each text, and return how many of each were found."""
    splitter = quiet_splitter(rules)
    cutter = Cutter(splitter)
    special = [token.content for token in rules.added_tokens if token.special]
    choices = [True, False, frozenset(special[:1]), frozenset(special[1:])] if special else [True]
    found = np.zeros(2, int)
    for data in map(str.encode, texts):
        start, end = sorted(rng.choices(range(len(data) + 1), k=2))
        within = cutter.cut_within(data[start:end])
        known = data[:end].decode(errors="ignore").encode()
        cuts = [within and start + within, cutter.last_cut(known)]
        found += [cut is not None for cut in cuts]
        for cut in set(cuts) - {None}:
            assert 0 < cut < end
            for choice in choices:
                halves = words_and_tokens(splitter, [data[:cut], data[cut:]], choice)
                assert halves == words_and_tokens(splitter, [data], choice), (rules, data, cut, end)
    return found


def random_rules(rng):
    steps = [Split(pattern) for pattern in rng.sample(PATTERNS, rng.randint(1, 2))]
    for mark in rng.sample(MARKS, rng.choice([0, 0, 1, 2])):
        steps.insert(rng.randint(0, len(steps)), mark)
    tokens = [
        AddedToken(content, rng.random() < 0.5, *(rng.random() < 0.3 for _ in range(4)))
        for content in rng.sample(TOKENS, rng.randint(0, 3))
    ]
    normalizers = rng.sample(NORMALIZERS, rng.choice([0, 0, 1, 1, 2, 3]))
    return SplitRules(tuple(normalizers), tuple(steps), tuple(tokens))


def texts_of_few_pieces(rng, pieces, count):
    """Few pieces each, so that they meet often and no easy cut hides the hard ones."""
    return ["".join(rng.choices(rng.sample(pieces, rng.randint(1, 5)), k=24)) for _ in range(count)]


@pytest.mark.parametrize("name", PRESETS)
def test_presets(name):
    rng = random.Random(name)
    texts = [odd_text(rng, 60) for _ in range(100)] + texts_of_few_pieces(rng, ODD_PIECES, 150)
    within, last = check_cuts(SplitRules.from_pattern(name, ["<|", "'s "]), texts, rng)
    assert (40 if name == "sentencepiece" else 50) < within < last


@pytest.mark.parametrize("seed", range(3))
def test_generated_regexes_in_stages(seed):
    rng = random.Random(seed)
    found = np.zeros(2, int)
    for _ in range(60):
        stages = [random_regex(rng, 1) for _ in range(rng.choice([1, 1, 2, 3]))]
        if all(map(accepted_by_tokenizers, stages)):
            rules = SplitRules(steps=tuple(map(Split, stages)))
            found += check_cuts(rules, texts_of_few_pieces(rng, LETTERS, 15), rng)
    assert 100 < found[0] < found[1]


@pytest.mark.parametrize("seed", range(3))
def test_normalizers_added_tokens_and_prefixes(seed):
    rng = random.Random(seed)
    found = sum(
        check_cuts(random_rules(rng), texts_of_few_pieces(rng, PIECES, 15), rng) for _ in range(60)
    )
    assert 100 < found[0] < found[1]


@pytest.mark.parametrize("name", PRESETS)
def test_ordinary_text_is_cut_near_its_end(name):
    window = (real_texts()[0] + "It was 1984, and so on.").encode()
    assert cutter_for(name, ["<|endoftext|>"]).cut_within(window) > len(window) - 20


@pytest.mark.parametrize(
    ("pattern", "unit", "period"),
    [
        ("cl100k", "0123456789", 3),
        ("deepseek-v3", "7", 3),
        ("[ACGT]{1,6}", "GATTACA", 6),
        ("<[^>]+>|[ACGT]{1,6}", "GATTACA", 6),
        ([r"\s+", r"\p{Han}{2}"], "中", 6),
        (r"(.)\1|.", "aab", 1),
        ("(?<=..)[ACGT]|.", "ACGT", 1),
    ],
)
def test_text_that_never_starts_afresh_still_streams(pattern, unit, period):
    cutter, text = cutter_for(pattern, ["<|0.00|>"]), unit.encode() * 5000
    assert cutter.cut_within(text) is None
    cut = cutter.last_cut(text)
    assert len(text) - 100 < cut < len(text)
    assert cut % period == 0


def test_one_long_word_is_never_cut():
    for pattern, text in [("gpt2", b"a" * 9999), ("gpt2", b" " * 9999), ("<[^>]+>|.", b"<" * 9999)]:
        assert cutter_for(pattern).last_cut(text) is None
    assert Cutter(Splitter(SplitRules())).last_cut(b"no steps, so one word") is None


def test_a_special_token_that_the_window_shows_in_part_is_not_cut():
    assert cutter_for("gpt2").cut_within(b"ftext|") == 5
    assert cutter_for("gpt2", ["<|endoftext|>"]).cut_within(b"ftext|") is None


def test_a_cutter_pickles_small_after_use():
    cutter = cutter_for("o200k")
    assert cutter.cut_within(b"one two") == 3
    assert len(pickle.dumps(cutter)) < 2000
    assert pickle.loads(pickle.dumps(cutter)).cut_within(b"one two") == 3
