import base64
import json
import random
import sys

import pytest
import tiktoken
import tokenizers
from support import odd_texts

from mmbpe import DataWarning, Error, Tokenizer, UsageError
from mmbpe.pretokenize.presets import PRESETS

SOME_TOKEN = {"lstrip": False, "rstrip": False, "single_word": False, "normalized": False}


@pytest.mark.filterwarnings("ignore:The tokenizer has no token")
@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"byte_fallback": False},
        {"byte_fallback": False, "fuse_unk": False},
        {"byte_fallback": False, "unk_token": None},
    ],
    ids=str,
)
def test_sentencepiece_style(settings, train_hf, write_json, check_ids, texts):
    document = train_hf("pieces")
    document["model"] |= settings
    path = write_json(document)
    check_ids(Tokenizer.load(path), path, texts)


@pytest.mark.filterwarnings("ignore:.*has no merges.txt")
def test_sentencepiece_style_decodes_here_and_as_saved(train_hf, write_json, texts, tmp_path):
    tokenizer = Tokenizer.load(write_json(train_hf("pieces")))
    tokenizer.save(tmp_path)
    oracle = tokenizers.Tokenizer.from_file(str(tmp_path / "tokenizer.json"))
    for text in texts:
        ids = tokenizer.encode(text)
        assert tokenizer.decode(ids) == oracle.decode(ids) == text.removeprefix(" ")


def test_merges_in_any_order_repeated_or_ignored(train_hf, write_json, check_ids, texts):
    document = train_hf()
    merges = document["model"]["merges"]
    merges += merges[:20]
    random.Random(1).shuffle(merges)
    del merges[400:]
    fingerprints = set()
    for ignore_merges in (False, True):
        document["model"]["ignore_merges"] = ignore_merges
        path = write_json(document)
        check_ids(Tokenizer.load(path), path, texts)
        fingerprints.add(Tokenizer.load(path).fingerprint)
    assert len(fingerprints) == 2


def test_added_tokens_are_numbered_as_in_hugging_face(train_hf, write_json, check_ids):
    document = train_hf()
    document["added_tokens"] += [
        {**SOME_TOKEN, "id": 2000, "content": "<far>", "special": True},
        {**SOME_TOKEN, "id": 2001, "content": "ing", "special": False},
    ]
    path = write_json(document)
    with pytest.warns(DataWarning, match="'<far>' is 900, not 2000"):
        check_ids(Tokenizer.load(path), path, ["a<far>singer"])


def test_the_fingerprint_follows_what_decides_ids(train_hf, write_json):
    def after(change):
        document = train_hf()
        change(document)
        return Tokenizer.load(write_json(document)).fingerprint

    def reverse_vocabulary(document):
        document["model"]["vocab"] = dict(reversed(document["model"]["vocab"].items()))

    def merges_as_strings(document):
        document["model"]["merges"] = list(map(" ".join, document["model"]["merges"]))

    same = [
        lambda d: None,
        reverse_vocabulary,
        merges_as_strings,
        lambda d: d.update(post_processor={"type": "ByteLevel"}, decoder=None),
        lambda d: d["model"].update(unk_token="!", dropout=0.0),
        lambda d: d["added_tokens"][0].update(normalized=True),
    ]
    others = [
        lambda d: d["model"]["merges"].pop(),
        lambda d: d["model"]["merges"].reverse(),
        lambda d: d["model"]["vocab"].update({"!": 2, '"': 1}),
        lambda d: d["pre_tokenizer"].update(use_regex=False),
        lambda d: d["pre_tokenizer"].update(add_prefix_space=True),
        lambda d: d.update(normalizer={"type": "NFC"}),
        lambda d: d["added_tokens"].clear(),
        lambda d: d["added_tokens"][0].update(special=False),
        lambda d: d["added_tokens"][0].update(lstrip=True),
    ]
    assert len(set(map(after, same))) == 1
    assert len(set(map(after, same + others))) == 1 + len(others)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda d: d["model"].update(dropout=0.1), "uses dropout"),
        (lambda d: d["model"].update(continuing_subword_prefix="##"), "continuing_subword_prefix"),
        (lambda d: d["model"].update(end_of_word_suffix="</w>"), "end_of_word_suffix"),
        (lambda d: d.update(model={"type": "WordPiece"}), "WordPiece model"),
        (lambda d: d["model"]["merges"].append(["a", "☃"]), "needs the token '☃'"),
        (lambda d: d["model"]["merges"].append(["a"]), "is not a pair"),
        (lambda d: d["model"]["vocab"].update(zzzz=5), "both have the id 5"),
        (lambda d: d["model"]["vocab"].update(zzzz=2**40), "ids unused"),
        (lambda d: d["model"]["vocab"].update({"!": 2**40}), "ids unused"),
        (lambda d: d["model"]["vocab"].update({"\ud800": 900}), "UTF-8"),
        (lambda d: d["model"].pop("vocab"), "lacks the field 'vocab'"),
        (lambda d: d.update(normalizer=7), "is damaged"),
        (lambda d: d["added_tokens"][0].update(content=7), "is damaged"),
        (lambda d: d.pop("model"), "neither a model nor a vocabulary"),
        (
            lambda d: d.update(
                pre_tokenizer={"type": "Split", "pattern": {"Regex": "(a"}, "behavior": "Isolated"}
            ),
            r"\(a",
        ),
    ],
)
def test_a_bad_file_is_named_with_its_fault(change, message, train_hf, write_json):
    document = train_hf()
    change(document)
    with pytest.raises(Error, match=f"tokenizer.json.*{message}") as caught:
        Tokenizer.load(write_json(document))
    assert not isinstance(caught.value, UsageError)


def test_a_ranks_file_merges_as_tiktoken_does(tmp_path):
    """With ranks in any order, and tokens that no merge reaches."""
    path = tmp_path / "odd.tiktoken"
    for seed in range(20):
        rng = random.Random(seed)
        tokens = sorted({bytes(rng.choices(b"abc", k=rng.randint(2, 5))) for _ in range(40)})
        rng.shuffle(tokens)
        tokens += [bytes([byte]) for byte in range(256)]
        ranks = {token: rank for rank, token in enumerate(tokens)}
        path.write_bytes(b"".join(b"%b %d\n" % (base64.b64encode(t), r) for t, r in ranks.items()))
        pattern = PRESETS["cl100k"][0]
        peer = tiktoken.Encoding("", pat_str=pattern, mergeable_ranks=ranks, special_tokens={})
        tokenizer = Tokenizer.load(path, pattern="cl100k")
        words = ["".join(rng.choices("abc", k=rng.randint(1, 14))) for _ in range(200)]
        for text in words + odd_texts(seed, 20):
            assert tokenizer.encode(text) == peer.encode_ordinary(text)
    with pytest.raises(UsageError, match="--pattern"):
        Tokenizer.load(path)
    path.write_bytes(b"YQ== 0\nYg=")
    with pytest.raises(Error, match=r"odd.tiktoken is damaged.*line 2"):
        Tokenizer.load(path, pattern="gpt2")


def test_a_bare_merges_file_is_numbered_as_gpt2(tmp_path):
    path = tmp_path / "merges.txt"
    path.write_bytes("\ufeff#version: 0.2\r\nĠ a\r\n# #\r\nĠa b".encode())
    ids = Tokenizer.load(path).encode("! ab##<|endoftext|>", allow_special=True)
    assert ids == [0, 258, 257, 259]
    for foreign in ("▁ a\n", "t h\nth e</w>\n"):
        path.write_text(foreign, encoding="utf-8")
        with pytest.raises(Error, match="not byte-level"):
            Tokenizer.load(path)


def test_a_pattern_does_not_override_a_files_own(small, train_hf, write_json):
    for source in write_json(train_hf()), small:
        with pytest.raises(Error, match="--pattern does not apply"):
            Tokenizer.load(source, pattern="o200k")


def test_what_is_no_tokenizer(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setitem(sys.modules, "huggingface_hub", None)
    (tmp_path / "lone").mkdir()
    (tmp_path / "lone/vocab.json").write_text(json.dumps({"a": 0}))
    for source, message in [
        (tmp_path, "not a tokenizer"),
        ("lone/vocab.json", "merges.txt"),
        ("lone/typo", "Check the tokenizer's path"),
        ("tokenizer.json", "Check the tokenizer's path"),
        ("someone/model", r"mmbpe\[hub\]"),
        (None, "path or its Hub name"),
    ]:
        with pytest.raises(Error, match=message):
            Tokenizer.load(source)


def test_tokens_that_only_the_configuration_lists(train_hf, write_json):
    from transformers import AutoTokenizer

    folder = write_json(train_hf()).parent
    size = Tokenizer.load(folder).vocab_size
    listed = {
        size: {**SOME_TOKEN, "content": "<think>", "special": False},
        size + 1: {**SOME_TOKEN, "content": "<turn>", "special": True},
    }
    config = {"tokenizer_class": "PreTrainedTokenizerFast", "added_tokens_decoder": listed}
    write_json(config, "tokenizer_config.json")
    text = "a<think>b <turn>"
    ids = Tokenizer.load(folder).encode(text, allow_special=True)
    assert ids[-1] == size + 1
    assert ids == AutoTokenizer.from_pretrained(folder).encode(text, add_special_tokens=False)


def test_truncation_and_padding_are_not_applied(small, train_hf, write_json):
    settings = {"truncation": {"max_length": 2}, "padding": {"strategy": {"Fixed": 99}}}
    with pytest.warns(DataWarning, match="truncation and padding"):
        loaded = Tokenizer.load(write_json(train_hf() | settings))
    assert loaded.encode("one two three") == small.encode("one two three")
