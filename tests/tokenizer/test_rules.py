"""Normalizers, pre-tokenizers and added tokens against Hugging Face's."""

import json
import pickle
import random
import unicodedata

import numpy as np
import pytest
import tokenizers
from support import ODD_PIECES, odd_texts
from tokenizers import AddedToken, Regex
from tokenizers import normalizers as norm
from tokenizers import pre_tokenizers as pre

from mmbpe import Error, Tokenizer, UsageError
from mmbpe.pretokenize.normalizers import normalize_texts
from mmbpe.pretokenize.presets import PRESETS
from mmbpe.pretokenize.rules import SplitRules
from mmbpe.pretokenize.splitter import Splitter
from mmbpe.tokenizer.formats.hf_rules import read_rules

LLAMA_2 = norm.Sequence([norm.Prepend("▁"), norm.Replace(" ", "▁")])
NORMALIZERS = [
    *(norm.NFC(), norm.NFD(), norm.NFKC(), norm.NFKD(), norm.Lowercase(), norm.StripAccents()),
    *(norm.Strip(), norm.Strip(left=False), norm.Replace("  ", "x"), norm.Replace("a", "")),
    *(norm.Replace(Regex(r"\s{2,}|(?<=a)\p{L}"), r"\1"), LLAMA_2),
    norm.Sequence([norm.NFD(), norm.StripAccents(), norm.Lowercase(), norm.Strip()]),
]
BEHAVIORS = ["isolated", "contiguous", "merged_with_next", "merged_with_previous"]
STEPS = [
    *(pre.Digits(individual_digits=each) for each in (False, True)),
    *(pre.Punctuation(behavior) for behavior in BEHAVIORS),
    *(pre.Split(text, behavior) for text in " .-" for behavior in BEHAVIORS),
    *(
        pre.Split(Regex(regex), behavior)
        for regex in (r"\s", r"[^a-c\n]", r"a|\p{N}")
        for behavior in BEHAVIORS[1:]
    ),
    pre.Split("ing", "isolated", invert=True),
    pre.Split(Regex(PRESETS["o200k"][0]), "removed", invert=True),
    *(pre.Metaspace(prepend_scheme=scheme) for scheme in ("always", "first", "never")),
    pre.Sequence([pre.Digits(), pre.Metaspace(prepend_scheme="first", split=False)]),
    pre.Sequence([pre.Punctuation(), pre.Metaspace("_")]),
]


def state(part):
    return json.loads(part.__getstate__())


def words_of(rules, texts):
    offsets = np.cumsum([0, *(len(text.encode()) for text in texts)], dtype=np.int32)
    words = Splitter(rules).split("".join(texts).encode(), offsets)
    pieces = [
        words.data[a:b].decode() for a, b in zip(words.bounds, words.bounds[1:], strict=False)
    ]
    ends = words.run_ends[words.document_ends - 1]
    return [pieces[a:b] for a, b in zip([0, *ends], ends, strict=False)]


@pytest.mark.parametrize("normalizer", NORMALIZERS, ids=repr)
def test_normalizers(normalizer):
    rng = random.Random(2)
    # Marks from before and after Unicode 9, jamo, a final sigma, late compatibility forms.
    pieces = [*"ae \u0323\u0301\u0345\u1df6\u08d3\u1112\u1161\u11abΣ\u32ff\ufb01\U00011938"]
    texts = odd_texts(3, 300) + ["".join(rng.choices(pieces, k=6)) for _ in range(1500)]
    rules = read_rules({"normalizer": state(normalizer)})[1]
    expected = [normalizer.normalize_str(text).encode() for text in texts]
    assert normalize_texts(rules.normalizers, texts) == expected
    assert [normalize_texts(rules.normalizers, [text])[0] for text in texts[::9]] == expected[::9]


@pytest.mark.parametrize("normalizer", NORMALIZERS[:6], ids=repr)
def test_every_character_normalizes_as_in_hugging_face(normalizer):
    characters = (chr(code) for code in (*range(0xD800), *range(0xE000, 0x20000), 0x2F800))
    text = " ".join(characters)
    texts = [text, unicodedata.normalize("NFD", text)]
    rules = read_rules({"normalizer": state(normalizer)})[1]
    for ours, text in zip(normalize_texts(rules.normalizers, texts), texts, strict=True):
        assert ours.decode().split(" ") == normalizer.normalize_str(text).split(" ")


@pytest.mark.parametrize("step", STEPS, ids=lambda step: repr(step)[:70])
def test_steps(step):
    texts = [*odd_texts(4, 300), "▁▁a ▁", "1\U00011de0a\u2e43b"]
    rules = read_rules({"pre_tokenizer": state(step)})[1]
    expected = [[word for word, _ in step.pre_tokenize_str(text)] for text in texts]
    assert words_of(rules, texts) == expected
    assert SplitRules.from_json(json.loads(json.dumps(rules.to_json()))) == rules
    assert pickle.loads(pickle.dumps(Splitter(rules))).rules == rules


LAYOUTS = {
    "gpt2": ("byte", None, pre.ByteLevel(add_prefix_space=False)),
    "prefix space": ("byte", norm.NFKC(), pre.Sequence([pre.Digits(), pre.ByteLevel()])),
    "no regex": ("byte", NORMALIZERS[-1], pre.ByteLevel(use_regex=False)),
    "llama 2": ("pieces", LLAMA_2, None),
    "metaspace": ("pieces", None, pre.Metaspace()),
    "first": ("pieces", norm.NFC(), pre.Metaspace(prepend_scheme="first", split=False)),
    "gemma": ("pieces", norm.Replace(" ", "▁"), pre.Split(" ", "merged_with_previous")),
}


@pytest.mark.filterwarnings("ignore:.*has no merges.txt")
@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("layout", LAYOUTS)
def test_added_tokens_with_any_flags(layout, seed, train_hf, write_json, check_ids, tmp_path):
    style, normalizer, step = LAYOUTS[layout]
    oracle = tokenizers.Tokenizer.from_str(json.dumps(train_hf(style)))
    oracle.normalizer, oracle.pre_tokenizer = normalizer, step
    rng = random.Random(seed)
    contents = ["<a>", "<a>b", "<B>", "a>b<", "中文x", "Éé!", "zzz", "x y"]
    for content in contents:
        flags = ("special", "lstrip", "rstrip", "single_word", "normalized")
        oracle.add_tokens([AddedToken(content, **{flag: rng.random() < 0.4 for flag in flags})])
    path = write_json(json.loads(oracle.to_str()))
    pieces = [*ODD_PIECES, *contents * 6, *" " * 20, "<b>", "<s>", "<|endoftext|>"]
    texts = ["".join(rng.choices(pieces, k=rng.randint(0, 9))) for _ in range(300)]
    tokenizer = Tokenizer.load(path)
    check_ids(tokenizer, path, texts)
    check_ids(tokenizer, path, texts, allow_special=False)
    tokenizer.save(tmp_path)
    check_ids(tokenizer, tmp_path / "tokenizer.json", texts)
    assert Tokenizer.load(tmp_path).fingerprint == tokenizer.fingerprint


def test_the_common_path_copies_no_text():
    data = b"a <b> |c|" * 100
    splitter = Splitter(SplitRules.from_pattern("gpt2", ["<|endoftext|>"], ["<think>"]))
    assert splitter.split(data, np.array([0, 7, len(data)], np.int32)).data is data


@pytest.mark.parametrize(
    ("part", "name"),
    [
        (norm.BertNormalizer(), "BertNormalizer"),
        (norm.Replace(Regex("a*"), "b"), "can match nothing"),
        (pre.Whitespace(), "Whitespace"),
        (pre.Split(" ", "removed"), "Removed"),
        (pre.Split(Regex("a+"), "removed", invert=True), "Removed, inverted"),
        (pre.Split("ab", "merged_with_next"), "MergedWithNext"),
        (pre.Sequence([pre.ByteLevel(), pre.Metaspace()]), "Metaspace after ByteLevel"),
    ],
)
def test_other_rules_are_refused_by_name(part, name, train_hf, write_json):
    field = "normalizer" if isinstance(part, norm.Normalizer) else "pre_tokenizer"
    with pytest.raises(Error, match=f"tokenizer.json uses .*{name}"):
        Tokenizer.load(write_json({**train_hf(), field: state(part)}))


@pytest.mark.parametrize("tokens", [([""], []), (["a\ud800"], []), (["<a>"], ["<a>"])])
def test_senseless_tokens_are_refused(tokens):
    with pytest.raises(UsageError):
        SplitRules.from_pattern("gpt2", *tokens)
