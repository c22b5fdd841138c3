"""A tokenizer file can neither break the budget nor hang the load."""

import json
from base64 import b64encode

import numpy as np
import pytest
import sentencepiece
from sentencepiece import sentencepiece_model_pb2

import mmbpe
from mmbpe import Error, Tokenizer


def replacing(old, new, kind="String"):
    return {"type": "Replace", "pattern": {kind: old}, "content": new}


def normalizing(*parts):
    return {"normalizer": {"type": "Sequence", "normalizers": parts}}


def split(regex):
    return {"type": "Split", "pattern": {"Regex": regex}, "behavior": "Isolated"}


def splitting(*parts):
    return {"pre_tokenizer": {"type": "Sequence", "pretokenizers": parts}}


def adding(contents):
    return {"added_tokens": [{"id": None, "content": text, "special": True} for text in contents]}


def character_map(replacement, *, has_cycle=False):
    """A double array in which `a` leads to the replacement, or back to the root's children."""
    trie, node = np.zeros(512, "<u4"), 256 ^ ord("a")
    trie[0], trie[node] = 256 << 10, (node ^ (256 if has_cycle else 1)) << 10 | 0x100 | ord("a")
    trie[1] = 1 << 31
    table = np.uint32(trie.nbytes).tobytes() + trie.tobytes() + replacement + b"\0"
    return {"type": "Precompiled", "precompiled_charsmap": b64encode(table).decode()}


def nested(times, wrap, value):
    for _ in range(times):
        value = wrap(value)
    return value


MARKS = [{"type": "Metaspace", "replacement": mark} for mark in "▁▂▃▄▅▆"]
FRAME = {"single": [{"Sequence": {}}, *[{"SpecialToken": {"id": "a"}}] * 6]}
PAST_A_LIMIT = {
    "one Replace": (normalizing(replacing("a", "a " * 100)), "200 bytes of one.* 32"),
    "one regex": (normalizing(replacing("[ab]+", "c" * 99, "Regex")), "99 bytes of one.* 32"),
    "Prepend": (normalizing({"type": "Prepend", "prepend": "a" * 99}), "100 bytes of one.* 32"),
    "a chain": (normalizing(*[replacing("q", "qq")] * 40), "over 32 times"),
    "by NFKC": (normalizing(*[replacing("ل", "ﷺ"), {"type": "NFKC"}] * 9), "over 32 times"),
    "by marks": (splitting(*(s for mark in MARKS for s in (split("."), mark))), "over 32 times"),
    "a map": (normalizing(character_map(b"b" * 99)), "99 bytes of one.* 32"),
    "maps": (normalizing(*[character_map(b"aaaa")] * 20), "over 32 times"),
    "a cycle": (normalizing(character_map(b"b", has_cycle=True)), "replaces a text.* 128"),
    "stages": (normalizing(*[{"type": "NFC"}] * 300), "301 normalizers.* 256"),
    "patterns": (splitting(*(split(f"a{{{n}}}") for n in range(1, 41))), "40 stages.* 32"),
    "a long regex": (splitting(split("a" * 600_000)), "600,000 characters.* 500,000"),
    "repeats": (splitting(split(nested(40, "(?:{})+".format, "a"))), "parts.* 200,000"),
    "classes": (splitting(split(r"\b" * 5000)), "parts.* 200,000"),
    "letters": (splitting(split("|".join(map(chr, range(20_000, 30_000))))), "parts.* 200,000"),
    "regexes": (splitting(*[split("(?:a{300}){300}")] * 3), "regexes have.* 200,000"),
    "a token": (adding(["a" * 5000]), "5,000 bytes.* 4,096"),
    "tokens": (adding(f"{n:<4000}" for n in range(300)), "added tokens have.* 1,000,000"),
    "a piece": (adding([]) | {"model": {"vocab": [["a" * 5000, -1]]}}, "5,000 characters.* 4,096"),
    "nesting": ({"post_processor": nested(400, lambda p: [p], 0)}, "more than 32 deep"),
    "a frame": (
        {"post_processor": FRAME | {"special_tokens": {"a": {"tokens": ["a"] * 6}}}},
        "36 tokens.* 32",
    ),
}


@pytest.mark.parametrize("name", PAST_A_LIMIT)
def test_the_refusal_names_the_file_and_the_limit(name, train_hf, write_json):
    change, message = PAST_A_LIMIT[name]
    with pytest.raises(Error, match=f"tokenizer.json is past a limit.*{message}"):
        Tokenizer.load(write_json(train_hf() | change))


def test_ranked_tokens_may_be_long_up_to_a_limit(tmp_path):
    def write(tokens):
        texts = [b64encode(token).decode() for token in tokens]
        (tmp_path / "a.tiktoken").write_text("".join(f"{t} {n}\n" for n, t in enumerate(texts)))
        sizes = {"default_num_special_tokens": 20, "default_vocab_size": 20 + len(tokens)}
        vocab = [{"rank": rank, "token_bytes": text} for rank, text in enumerate(texts)]
        tekken = {"config": {"pattern": "a+", **sizes}, "vocab": vocab}
        (tmp_path / "tekken.json").write_text(json.dumps(tekken))
        model = sentencepiece_model_pb2.ModelProto()
        model.trainer_spec.model_type, model.normalizer_spec.add_dummy_prefix = 2, False
        for rank, token in enumerate(tokens):
            model.pieces.add(piece=token, score=-rank)
        model.pieces.add(piece="<unk>", type=2)
        (tmp_path / "a.model").write_bytes(model.SerializeToString())

    files = {"a.tiktoken": "a+", "tekken.json": None, "a.model": None}
    write([b"a" * 2**power for power in range(12)])
    expected = sentencepiece.SentencePieceProcessor(str(tmp_path / "a.model")).encode("a" * 3000)
    assert Tokenizer.load(tmp_path / "a.model").encode("a" * 3000) == expected
    write([b"a" * 2**power for power in range(17)])
    assert Tokenizer.load(tmp_path / "a.tiktoken", pattern="a+").encode("a" * 65_537) == [16, 0]
    write([b"a", b"aa", b"a" * 100_000])
    for name, pattern in files.items():
        with pytest.raises(Error, match=f"{name} is past a limit.*100,000.*65,536"):
            Tokenizer.load(tmp_path / name, pattern=pattern)


def test_huge_numbers_are_errors(tmp_path):
    (tmp_path / "merges.txt").write_text("a b\n")
    (tmp_path / "added_tokens.json").write_text(json.dumps({"<a>": 10**30}))
    (tmp_path / "a.tiktoken").write_text(f"YQ== 0\nYg== {10**30}\n")
    for name in ("merges.txt", "a.tiktoken"):
        with pytest.raises(Error, match=name):
            Tokenizer.load(tmp_path / name, pattern="gpt2")


def test_growth_that_loading_does_not_see_is_stopped_at_the_text(train_hf, write_json):
    chain = normalizing(*[replacing(r"\p{Greek}", "ωωω", "Regex")] * 30)
    tokenizer = Tokenizer.load(write_json(train_hf() | chain))
    assert tokenizer.decode(tokenizer.encode("alpha")) == "alpha"
    with pytest.raises(Error, match="over 32 times"):
        tokenizer.encode("ω")


def test_a_text_that_grows_fits_a_large_budget_as_it_does_a_small(train_hf, write_json, tmp_path):
    path = write_json(train_hf() | normalizing(replacing("\t", " " * 20)))
    (corpus := tmp_path / "tabs.txt").write_text(("\t" * 30 + "x\n") * 130_000)
    options = {"lines": True, "workers": 1, "memory": "800M"}
    assert mmbpe.ingest(corpus, tmp_path / "store", template=path, **options).documents == 130_000
    cache = mmbpe.encode(corpus, path, add_eos=False, cache_dir=tmp_path / "caches", **options)
    assert len(cache) == 130_000


def test_what_is_within_the_limits_must_fit_the_budget(train_hf, write_json, tmp_path):
    def refused(path, text, message):
        options = {"texts": [text], "memory": "256M", "workers": 1}
        with pytest.raises(Error, match=f"too small.*{message}.*--memory"):
            mmbpe.encode(tokenizer=path, add_eos=False, cache_dir=tmp_path / "caches", **options)
        with pytest.raises(Error, match=f"too small.*{message}.*--memory"):
            mmbpe.ingest(output=tmp_path / "store", template=path, **options)

    growing = normalizing(replacing("a", "a " * 15))
    refused(write_json(train_hf() | growing), "a" * 500_000, "rules make longer")
    letters = "".join(map(chr, range(32, 1032)))
    refused(write_json(train_hf() | adding(f"{n}{letters}" for n in range(200))), "a", "")
    write_json({"junk": [[]] * 2_000_000}, "tokenizer_config.json")
    refused(write_json(train_hf()), "a", "to load")
