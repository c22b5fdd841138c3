"""`select --where` means what the reader's does, which tests/corpus/test_where.py holds to SQL."""

import random

import pytest
from cache.caches import ids_of
from corpus_support import read

import mmbpe

_rng = random.Random(0)
CHOICES = {
    "score": [0.5, 2.0, 3.0, 4.25],
    "rank": [1, 2, 3],
    "huge": [2**60, 2**60 + 1],
    "lang": ["de", "en", "", "é", "日本", "\U0001f600", "\uffff"],
    "other": ["de", "fr"],
    "year": ["1999", "2024", "n/a"],
    "clean": [True, False],
    "tags": [["a", "b"], ["b"], []],
    "meta": [{"site": "wiki.org"}, {"site": "example.com"}],
    "nothing": [None],
}
ROWS = [
    {"text": f"document {n}", "n": n}
    | {name: _rng.choice([None, *values]) for name, values in CHOICES.items()}
    for n in range(150)
]
KEPT = ["n", *(name.replace("meta", "meta.site") for name in CHOICES)]
CONDITIONS = [
    *(f"lang {sign} 'en'" for sign in ("<", "<=", "==", "!=", ">", ">=")),
    "'\\uffff' < lang",
    "lang != '\\ud800' and n < 9",
    "lang",
    "lang in ('de', 'é', '')",
    "lang in 'garden'",
    "lang in () or n == 1",
    "lang is None",
    "lang == other",
    "'wiki' in meta.site",
    "year > 2000",
    "year in (1999, '2024')",
    "score >= 3 or rank == 1",
    "rank < score",
    "rank in (1, 2.5, 3)",
    "rank == '2'",
    "rank is None",
    f"huge > {2**60}",
    "clean",
    "clean is False",
    "clean == 'true'",
    "'a' in tags",
    "nothing > 3 or 'a' in nothing or nothing == 'a' or 5 < n <= 9",
]


def test_conditions_and_their_negations(encode, tokenizer, monkeypatch, quick_recovery):
    monkeypatch.setattr("mmbpe.cache.select.passes._STRETCH_DOCUMENTS", 43)
    cache = encode(texts=ROWS, keep=KEPT)
    turned = mmbpe.select(cache, documents=range(149, -1, -1))
    for condition in CONDITIONS:
        for source, step, where in ((cache, 1, condition), (turned, -1, f"not ({condition})")):
            try:
                expected = read(texts=ROWS, where=where)[::step]
            except mmbpe.Error:
                with pytest.raises(mmbpe.Error, match="cannot compare"):
                    mmbpe.select(source, where=where)
                continue
            view = mmbpe.select(source, where=where) if expected else []
            assert [tokenizer.decode(ids, skip_special=True) for ids in view] == expected, where


def test_a_column_named_tokens_hides_the_length(encode):
    rows = [{"text": "a long text " * 9, "tokens": 1}, {"text": "short", "tokens": 99}]
    plain = encode(texts=[row["text"] for row in rows[::-1]])
    cache = encode(texts=rows, keep="tokens")
    assert ids_of(mmbpe.select(cache, where="tokens > 9")) == ids_of(cache)[1:]
    assert ids_of(mmbpe.select(plain, where="tokens > 9")) == ids_of(cache)[:1]
    with pytest.raises(mmbpe.Error, match="--keep"):
        mmbpe.select([cache, plain], where="tokens > 9")
