import json
import math
import os
import re
from collections import Counter
from html.parser import HTMLParser
from itertools import product

import pytest
import tokenizers
from support import odd_texts, real_texts, run_cli
from tokenizers import decoders, models, normalizers, pre_tokenizers, trainers

from mmbpe import Tokenizer
from mmbpe.corpus.corpus import Corpus
from mmbpe.corpus.options import ReadOptions
from mmbpe.evaluation.display import token_lines, visible
from mmbpe.evaluation.evaluate import evaluate
from mmbpe.evaluation.reach import unreachable_ids
from mmbpe.evaluation.scores import Candidate
from mmbpe.runtime.budget import RunOptions

SCRIPT = "<script>alert(1)</script>"
TEXTS = {
    "code.jsonl": [text[:8000] for text in real_texts(6)],
    "<b>odd.jsonl": [SCRIPT, *odd_texts(2, 200)],
}


def train(size, normalizer=None):
    oracle = tokenizers.Tokenizer(models.BPE())
    oracle.normalizer, oracle.decoder = normalizer, decoders.ByteLevel()
    oracle.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    trainer = trainers.BpeTrainer(
        vocab_size=size,
        special_tokens=["<|endoftext|>", SCRIPT],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    oracle.train_from_iterator(TEXTS["code.jsonl"], trainer)
    oracle.encode_special_tokens = True
    return oracle


@pytest.fixture(scope="module")
def oracles():
    return {"plain.json": train(700), "lower.json": train(500, normalizers.Lowercase())}


@pytest.fixture(autouse=True)
def files(oracles, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name, oracle in oracles.items():
        oracle.save(name)
    for name, texts in TEXTS.items():
        (tmp_path / name).write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))


def scores_of(path, names, **options):
    candidates = [Candidate(name, Tokenizer.load(name)) for name in names]
    evaluation = evaluate(
        [(path, Corpus(path, None, ReadOptions(**options)))], candidates, RunOptions()
    )
    return evaluation.to_json()["results"]


def check(score, oracle, texts):
    ids = [oracle.encode(text).ids for text in texts]
    tokens, size = sum(map(len, ids)), sum(len(text.encode()) for text in texts)
    # `str.split` also splits at the separators from \x1c on, which are no Unicode whitespace.
    words = sum(len(text.replace("\x1c", "x").split()) for text in texts)
    changed = sum(oracle.decode(each) != text for each, text in zip(ids, texts, strict=True))
    shares = [count / tokens for count in Counter(id_ for each in ids for id_ in each).values()]
    renyi = math.log2(sum(share**2.5 for share in shares)) / -1.5
    expected = {
        "documents": len(texts),
        "bytes": size,
        "words": words,
        "tokens": tokens,
        "bytes_per_token": size / tokens,
        "characters_per_token": sum(map(len, texts)) / tokens,
        "renyi_efficiency": pytest.approx(renyi / math.log2(oracle.get_vocab_size())),
        "tokens_per_word": tokens / words,
        "vocab_used": len(set().union(*ids)) / oracle.get_vocab_size(),
        "byte_coverage": 256,
        "changed_documents": changed,
        "round_trip": not changed,
    }
    assert {name: score[name] for name in expected} == expected


def test_eval_reports_each_input_and_tokenizer(oracles):
    report = json.loads(
        run_cli("eval", *TEXTS, "-t", "plain.json", "-t", "lower.json", "--json").stdout
    )
    assert (len(report["results"]), len(report["totals"])) == (4, 2)
    for score in report["results"]:
        check(score, oracles[score["tokenizer"]], TEXTS[score["input"]])
    for score in report["totals"]:
        check(score, oracles[score["tokenizer"]], [t for texts in TEXTS.values() for t in texts])


def test_the_curve_equals_encoding_with_smaller_vocabularies():
    curve = scores_of("code.jsonl", ["plain.json"])[0]["compression"]
    assert [point["vocab_size"] for point in curve] == [258, 320, 400, 500, 640, 700]
    for point in curve:
        oracle = train(point["vocab_size"])
        assert point["tokens"] == sum(len(oracle.encode(text)) for text in TEXTS["code.jsonl"])


def test_a_document_longer_than_a_batch(oracles, tmp_path):
    text = ("Many Words, é'd 1" + " " * 90) * 12_000
    (tmp_path / "long.txt").write_text(text, encoding="utf-8")
    for score in scores_of("long.txt", oracles):
        check(score, oracles[score["tokenizer"]], [text])


def test_word_counts_weigh_their_words(oracles, tmp_path):
    (tmp_path / "counts.json").write_text(json.dumps({" self": 5, "Zebra": 2}))
    for score in scores_of("counts.json", oracles, format="counts"):
        check(score, oracles[score["tokenizer"]], [" self"] * 5 + ["Zebra"] * 2)


def test_the_table_from_standard_input(oracles):
    arguments = ["-t", "plain.json", "-t", "lower.json", "--lines", "--max-docs", 2]
    printed = run_cli("eval", "-", *arguments, input="One two\nthree\nfour\n").stdout
    grid, summary, table = (part.splitlines()[1:] for part in printed.split("\n\n")[:3])
    counts = [sum(len(o.encode(text)) for text in ("One two", "three")) for o in oracles.values()]
    assert grid[1].split() == ["-", "100.0%", f"{counts[1] / counts[0]:.1%}"]
    assert [line.split()[:2] for line in summary[1:]] == [
        ["plain.json", "700"],
        ["lower.json", "500"],
    ]
    assert "bytes/token" in table[0]
    for line, name, tokens in zip(table[1:], oracles, counts, strict=True):
        assert line.split()[:3] == ["-", name, str(tokens)]
    assert table[1].endswith("yes") and table[2].endswith("no: 1 of 2")


def test_a_baseline_and_the_gini_coefficient_on_any_number_of_workers(tmp_path):
    (tmp_path / "large.jsonl").write_bytes((tmp_path / "code.jsonl").read_bytes() * 20)
    arguments = [
        "eval",
        *TEXTS,
        "large.jsonl",
        "-t",
        "plain.json",
        "--baseline",
        "lower.json",
        "--json",
    ]
    one, two = (json.loads(run_cli(*arguments, "--workers", n).stdout) for n in (1, 2))
    assert one == two
    lower, plain = one["results"][::2], one["results"][1::2]
    assert [score["percent_of_baseline"] for score in plain] == [
        100 * score["tokens"] / base["tokens"] for score, base in zip(plain, lower, strict=True)
    ]
    costs = [score["tokens"] / score["bytes"] for score in plain]
    gini = sum(abs(a - b) for a in costs for b in costs) / (2 * len(costs) * sum(costs))
    assert one["totals"][1]["gini"] == pytest.approx(gini)


def test_unreachable_tokens_are_those_that_no_text_gives():
    names = sorted(pre_tokenizers.ByteLevel.alphabet())
    merges = [("a", "b"), ("b", "c"), ("a", "bc"), ("a", "1"), ("Ġ", "Ġ"), ("Ġ", "A"), ("ä", "¸")]
    vocab = {name: id_ for id_, name in enumerate([*names, *map("".join, merges)])}
    oracle = tokenizers.Tokenizer(models.BPE(vocab, merges))
    oracle.normalizer, oracle.decoder = normalizers.Lowercase(), decoders.ByteLevel()
    oracle.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    oracle.save("small.json")
    texts = ["".join(text) for text in product("abc1 A中", repeat=4)]
    texts += [
        f" {chr(code)} "
        for code in (*range(0x800), *range(0x800, 0x110000, 0x800))
        if not 0xD800 <= code < 0xE000
    ]
    reached = {id_ for encoding in oracle.encode_batch(texts) for id_ in encoding.ids}
    assert unreachable_ids(Tokenizer.load("small.json")) == sorted({*vocab.values()} - reached)
    assert not reached & {vocab[name] for name in ("abc", "a1", "ĠA", "A", "ÿ")}


def test_no_text_is_an_error(tmp_path):
    (tmp_path / "empty.txt").touch()
    assert "no text" in run_cli("eval", "empty.txt", "-t", "plain.json", status=1).stderr


def test_the_page_keeps_text_as_text_and_fetches_nothing(tmp_path):
    class Page(HTMLParser):
        tags, attributes, text = set(), set(), ""

        def handle_starttag(self, tag, attributes):
            self.tags.add(tag)
            self.attributes.update(name for name, _ in attributes)

        def handle_data(self, data):
            self.text += data

    run_cli("eval", *TEXTS, "-t", "plain.json", "-t", "lower.json", "--html", "page.html")
    page = Page()
    page.feed((tmp_path / "page.html").read_text(encoding="utf-8"))
    assert {"svg", "table"} <= page.tags
    assert not {"script", "b"} & page.tags and not {"src", "href"} & page.attributes
    assert SCRIPT in page.text and "<b>odd.jsonl" in page.text


def test_whitespace_controls_and_parts_of_characters_are_visible():
    assert visible(b" a\t\r\n\xe4\xb8\x1b[") == "·a→␍↵<E4><B8>\\x1b["
    assert visible("\u0301\x9b\u202e\xa0中".encode()) == "◌\u0301\\x9b\\u202e\\xa0中"


def test_ids_stand_under_their_tokens():
    tokens = [b"a", "中文".encode(), b"\n", b"first", b"second"]
    assert list(token_lines(tokens, [100, 2, 3, 4, 5], width=11, colour=False)) == [
        *("a   中文 ↵", "100 2    3"),
        *("first", "4"),
        *("second", "5"),
    ]


def test_show_colours_only_where_wanted(oracles):
    text = "def \x1b[31mred\x07 中"
    settings = {**os.environ, "FORCE_COLOR": "1", "NO_COLOR": "", "COLUMNS": "200"}
    coloured = run_cli("show", "-t", "plain.json", text, env=settings).stdout
    settings["NO_COLOR"] = "1"
    plain = run_cli("show", "-t", "plain.json", input=text, env=settings).stdout
    assert coloured != plain == re.sub("\x1b\\[[0-9;]*m", "", coloured)
    tokens, ids = plain.splitlines()
    assert tokens.isprintable()
    assert list(map(int, ids.split())) == oracles["plain.json"].encode(text).ids
