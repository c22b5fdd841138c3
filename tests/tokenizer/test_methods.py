"""Offsets, the post-processor, the vocabulary and decoding, beside `tokenizers`."""

import functools
import json
import pickle
import random

import numpy as np
import pytest
import sentencepiece
import tokenizers
from huggingface_hub import hf_hub_download
from support import ODD_PIECES, odd_texts
from tokenizers import AddedToken, Regex, decoders, normalizers, pre_tokenizers, processors

import mmbpe
from mmbpe import Tokenizer, UsageError
from mmbpe.tokenizer.tokenizer_info import describe_tokenizer

pytestmark = pytest.mark.filterwarnings("ignore:The tokenizer has no token")

ROBERTA, SMOL = "FacebookAI/roberta-base", "HuggingFaceTB/SmolLM2-135M-Instruct"
T5 = "google-t5/t5-small"
TOKENS = [
    AddedToken("<l>", lstrip=True),
    AddedToken("<r>", rstrip=True, normalized=False),
    AddedToken("<both>", lstrip=True, rstrip=True, special=True),
    AddedToken("the", single_word=True),
    AddedToken("\n\n", normalized=False),
]


def mixed_texts(count=300):
    rng = random.Random(3)
    pieces = [*ODD_PIECES, *"▁ ﬁ\x04", "<s>", "</s>", *(token.content for token in TOKENS)]
    return ["".join(rng.choices(pieces, k=rng.randint(0, 14))) for _ in range(count)]


@functools.cache
def published(name):
    oracle = tokenizers.Tokenizer.from_file(hf_hub_download(name, "tokenizer.json"))
    return Tokenizer.load(name), oracle


@pytest.fixture
def build(train_hf):
    def build(style, model=None, **parts):
        document = train_hf("byte" if style == "byte" else "unicode")
        if style == "unigram":
            names = document["model"]["vocab"]
            scores = [[name, -1 - id_ / 256 - 99 * ("<0x" in name)] for name, id_ in names.items()]
            document["model"] = {"type": "Unigram", "unk_id": 0, "vocab": scores}
        document["model"] |= model or {}
        oracle = tokenizers.Tokenizer.from_str(json.dumps(document))
        for name, part in parts.items():
            setattr(oracle, name, part)
        oracle.add_tokens(TOKENS)
        return Tokenizer.load(oracle), oracle

    return build


def check_offsets(ours, oracle, texts):
    for text in texts:
        expected = oracle.encode(text, add_special_tokens=False)
        found = ours.encode_with_offsets(text, allow_special=True)
        assert found == (expected.ids, expected.offsets), text


@pytest.mark.parametrize(
    ("style", "model", "pre_tokenizer"),
    [
        ("byte", None, pre_tokenizers.ByteLevel(add_prefix_space=False)),
        ("byte", None, pre_tokenizers.ByteLevel(add_prefix_space=True)),
        (
            "byte",
            None,
            pre_tokenizers.Sequence([pre_tokenizers.Digits(), pre_tokenizers.ByteLevel()]),
        ),
        ("unicode", None, pre_tokenizers.Metaspace()),
        ("unicode", None, pre_tokenizers.Metaspace(prepend_scheme="first", split=False)),
        ("unicode", {"byte_fallback": False}, pre_tokenizers.Metaspace()),
        ("unicode", {"byte_fallback": False, "fuse_unk": False}, None),
        ("unigram", {"byte_fallback": True}, pre_tokenizers.Metaspace()),
        (
            "unigram",
            None,
            pre_tokenizers.Sequence([pre_tokenizers.WhitespaceSplit(), pre_tokenizers.Metaspace()]),
        ),
    ],
)
def test_offsets_are_hugging_faces(style, model, pre_tokenizer, build, texts):
    check_offsets(*build(style, model, pre_tokenizer=pre_tokenizer), [*mixed_texts(), texts[0]])


def test_offsets_are_not_trimmed_and_pass_over_dropped_bytes():
    for name in (ROBERTA, SMOL):
        ours, oracle = published(name)
        untrimmed = tokenizers.Tokenizer.from_str(oracle.to_str())
        untrimmed.post_processor = None
        check_offsets(
            ours, untrimmed, [t for t in mixed_texts() if ours.decode(ours.encode(t)) == t]
        )
    assert ours.encode_with_offsets("a\x04!")[1] == [(0, 1), (2, 3)]  # Hugging Face says (1, 2)
    roberta, _ = published(ROBERTA)
    assert roberta.encode_with_offsets("a b", add_special_tokens=True) == (
        [0, 102, 741, 2],
        [(0, 0), (0, 1), (1, 3), (0, 0)],
    )
    with pytest.warns(mmbpe.DataWarning, match="surrogates"):
        assert roberta.encode_with_offsets("\ud83d\ude00 b")[1][-2:] == [(0, 2), (2, 4)]


@pytest.mark.parametrize(
    "normalizer",
    [
        [normalizers.NFC()],
        [normalizers.NFKD(), normalizers.StripAccents(), normalizers.Lowercase()],
        [normalizers.Strip(), normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")],
        [normalizers.Replace(Regex(" {2,}"), " "), normalizers.Replace("'s", "")],
        T5,
    ],
)
def test_offsets_point_into_the_text_before_it_was_normalized(normalizer, build):
    ours, oracle = (
        published(T5)
        if normalizer == T5
        else build("unicode", normalizer=normalizers.Sequence(normalizer))
    )
    for text in mixed_texts():
        expected = oracle.encode(text, add_special_tokens=False)
        ids, spans = ours.encode_with_offsets(text, allow_special=True)
        assert ids == expected.ids
        # Of several characters that became one, Hugging Face names only one.
        for (start, end), (first, stop) in zip(spans, expected.offsets, strict=True):
            assert 0 <= start < end <= len(text), text
            assert start <= first + 1 and stop - 1 <= end and end - start <= stop - first + 6, text
    text = "  The ﬁrst   cafe\u0301  is ＯＰＥＮ now"
    spans = ours.encode_with_offsets(text)[1]
    assert text[spans[-1][0] : spans[-1][1]].strip() in ("now", "ow", "w")
    assert any(text[start:end].endswith("e\u0301") for start, end in spans) or len(normalizer) == 3


@pytest.mark.parametrize(
    "processor",
    [
        None,
        processors.BertProcessing(("</s>", 2), ("<s>", 1)),
        processors.TemplateProcessing("<s> <s> $A", special_tokens=[("<s>", 1)]),
        processors.Sequence(
            [processors.ByteLevel(), processors.RobertaProcessing(("</s>", 2), ("<s>", 1))]
        ),
    ],
)
def test_special_tokens_are_added_as_the_post_processor_says(processor, build):
    ours, oracle = build("unicode", post_processor=processor)
    texts = ["", "", "a b", "", "c"]
    expected = [oracle.encode(text).ids for text in texts]
    assert [ours.encode(text, add_special_tokens=True) for text in texts] == expected
    assert [ids.tolist() for ids in ours.encode_batch(texts, add_special_tokens=True)] == expected


@pytest.mark.parametrize("name", [ROBERTA, SMOL, T5])
def test_the_vocabulary_and_decoding_are_hugging_faces(name):
    ours, oracle = published(name)
    assert ours.get_vocab() == oracle.get_vocab()
    for id_ in (0, 5, 300, np.int64(ours.vocab_size - 1), ours.vocab_size):
        assert ours.id_to_token(id_) == oracle.id_to_token(id_)
    assert ours.id_to_token(-1) is None
    rows = [oracle.encode(text).ids for text in mixed_texts()]
    for skip in (False, True):
        expected = oracle.decode_batch(rows, skip_special_tokens=skip)
        assert ours.decode_batch(rows, skip_special=skip) == expected


MARKING = [normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]
UNMARKING = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
UNPREFIXING = [*UNMARKING, decoders.Strip(" ", 1, 0)]


@pytest.mark.parametrize(
    ("style", "normalizer", "pre_tokenizer", "decoder"),
    [
        ("unicode", MARKING, None, UNPREFIXING),
        ("unicode", MARKING[1:], None, UNMARKING),
        ("unigram", [normalizers.Lowercase(), *MARKING], None, UNPREFIXING),
        ("unicode", [normalizers.NFKC()], pre_tokenizers.Metaspace(), UNPREFIXING),
        ("byte", [normalizers.Lowercase()], pre_tokenizers.ByteLevel(), [decoders.ByteLevel()]),
        ("byte", [normalizers.Prepend(" ")], pre_tokenizers.ByteLevel(), [decoders.ByteLevel()]),
    ],
)
def test_added_tokens_decode_as_in_hugging_face(style, normalizer, pre_tokenizer, decoder, build):
    parts = {"normalizer": normalizers.Sequence(normalizer), "decoder": decoders.Sequence(decoder)}
    _, oracle = build(style, pre_tokenizer=pre_tokenizer, **parts)
    rng, words = random.Random(5), ["quayside", "Quay", "x y", "ﬁ中", "in"]
    for word in words:
        flags = {flag: rng.random() < 0.3 for flag in ("lstrip", "rstrip", "single_word")}
        oracle.add_tokens([AddedToken(word, normalized=word != "x y", **flags)])
    ours, pieces = Tokenizer.load(oracle), [*ODD_PIECES, *words * 5, *" " * 30, "<both>"]
    for number in range(200):
        text, skip = "".join(rng.choices(pieces, k=rng.randint(0, 9))), number % 2 == 0
        ids = ours.encode(text, allow_special=True)
        assert ours.encode_with_offsets(text, allow_special=True)[0] == ids
        expected, stream = oracle.decode(ids, skip), ours.decode_stream(skip_special=skip)
        assert ours.decode(ids, skip_special=skip) == expected, text
        assert ours.decode_batch([ids], skip_special=skip) == [expected]
        assert ours.decode_bytes(ids, skip_special=skip) == expected.encode()
        assert "".join(map(stream.step, ids)) + stream.flush() == expected
    dot, word = ours.token_to_id("."), ours.token_to_id("quayside")
    assert ours.token_byte_lengths[word] == len(oracle.decode([dot, word])) - 1


@pytest.mark.parametrize("style", ["byte", "unicode"])
def test_a_stream_gives_the_same_text_and_never_half_a_character(style, build):
    ours, _ = build(style)
    for text in odd_texts(4, 100):
        stream, ids = ours.decode_stream(), ours.encode(text.replace("\ufffd", ""))
        pieces = list(map(stream.step, ids))
        assert "".join(pieces) == ours.decode(ids) and "\ufffd" not in "".join(pieces)
    rng = random.Random(1)
    for skip in (False, True) * 100:
        stream, ids = ours.decode_stream(skip_special=skip), rng.choices(range(300), k=6)
        assert "".join(map(stream.step, ids)) + stream.flush() == ours.decode(
            ids, skip_special=skip
        )


def test_ids_come_in_any_container_and_bad_ones_are_named(small):
    ids = small.encode("import os")
    for form in (tuple(ids), iter(ids), np.array(ids, np.uint16), list(np.array(ids))):
        assert small.decode(form) == "import os"
    assert small.decode_batch(np.array([ids, ids])) == ["import os"] * 2
    assert small.decode_batch(small.encode_batch(["a", ""])) == ["a", ""]
    for bad in (-100, 900, 1 << 70):
        for call in (lambda id_: small.decode([1, id_]), small.decode_stream().step):
            with pytest.raises(UsageError, match=f"no token with the id {bad}"):
                call(bad)
    with pytest.raises(UsageError, match="use decode_batch"):
        small.decode([ids])
    with pytest.raises(UsageError, match="use decode\\."):
        small.decode_batch(ids)


@pytest.mark.parametrize("style", ["byte", "unigram"])
def test_use_does_not_change_the_pickle(style, build, tmp_path):
    ours, _ = build(style)
    before = pickle.dumps(ours)
    ours.decode(ours.encode_with_offsets("a b", add_special_tokens=True)[0])
    ours.save(tmp_path)
    assert ours.eos_id is not None and pickle.dumps(ours) == before


def test_info_says_the_rules_in_words(build):
    steps = [
        pre_tokenizers.Punctuation("contiguous"),
        pre_tokenizers.Digits(individual_digits=True),
        pre_tokenizers.Split(Regex("[一-龥ぁ-ゟ]+"), "isolated"),
        pre_tokenizers.Metaspace(),
    ]
    ours, _ = build("unicode", pre_tokenizer=pre_tokenizers.Sequence(steps))
    assert describe_tokenizer(ours)["splitting"] == (
        "split off each run of punctuation marks, then split off each digit, then "
        "<CJK/Hiragana character>+, then spaces as '▁', and one first, then split before each '▁'"
    )
    facts = describe_tokenizer(published(SMOL)[0])
    assert facts["splitting"] == "split off each digit, then gpt2"
    assert (facts["chat_templates"], facts["max_length"]) == (["default"], 8192)
    assert describe_tokenizer(published(ROBERTA)[0])["post_processor"] == "<s> TEXT </s>"


def test_the_methods_hold_for_a_sentencepiece_model():
    path = hf_hub_download(T5, "spiece.model")
    hf_hub_download(T5, "tokenizer_config.json")  # whose extra tokens must not be appended
    with pytest.warns(mmbpe.DataWarning, match="T5Tokenizer"):
        ours, oracle = Tokenizer.load(path), sentencepiece.SentencePieceProcessor(path)
    assert list(ours.get_vocab()) == oracle.id_to_piece(list(range(len(oracle))))
    text = "  Hello  the ﬁn 中文"
    ids, spans = ours.encode_with_offsets(text)
    assert ids == oracle.encode(text) == ours.to_transformers()(text).input_ids[:-1]
    assert [text[start:end] for start, end in spans] == ["Hello", "  the", " ﬁn", " ", "中文"]
    assert "".join(map(ours.decode_stream().step, ids[:3])) == oracle.decode(ids[:3])
    rng = random.Random(1)  # in a run of one character, paths tie
    for _ in range(100):
        words = (rng.choice(["the", "中", "</s>", "." * rng.randint(4, 19)]) for _ in range(30))
        text = " ".join(words)
        assert ours.encode_with_offsets(text)[0] == oracle.encode(text)
        with_ends = ours.encode(text, allow_special=True)
        assert ours.encode_with_offsets(text, allow_special=True)[0] == with_ends
