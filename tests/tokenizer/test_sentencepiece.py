"""SentencePiece's files in and out, against the `sentencepiece` package."""

import io
import itertools
import json
import pickle
import random
import re

import pytest
import sentencepiece
import tokenizers
from huggingface_hub import hf_hub_download
from support import real_texts

import mmbpe
from mmbpe import Error, Tokenizer
from mmbpe.corpus.batch import batch_of
from mmbpe.pretokenize.rules import SplitRules
from mmbpe.tokenizer.encoder import BatchEncoder
from mmbpe.tokenizer.exporting import export_tokenizer
from mmbpe.tokenizer.model import Model
from mmbpe.tokenizer.token_bounds import cutter_of

pytestmark = pytest.mark.filterwarnings("ignore:The tokenizer has no token")

T5, XLM_R = "google-t5/t5-small", "FacebookAI/xlm-roberta-base"
SYMBOLS = ["<sep>", "\n", "ｶx"]
PARTS = [
    *" \n\t\r▁aeAéª™ｶﾞ１²…\ufeff\u0301\u0308\u200d\u0600\u1100\u1161가中\xa8\x01\0😀ﷺ.-",
    *("\r\n", "  ", "the", "<0x41>", "</s>", "*" * 17, *SYMBOLS),
]
RAW = {"normalization_rule_name": "identity", "remove_extra_whitespaces": False}
SETTINGS = {
    "default": {},
    "llama": {**RAW, "byte_fallback": True, "allow_whitespace_only_pieces": True},
    "gemma": {**RAW, "add_dummy_prefix": False, "user_defined_symbols": ["<sep>", "▁▁▁"]},
    "symbols": {"user_defined_symbols": SYMBOLS, "control_symbols": ["<mask>"]},
    "spanning": {"split_by_whitespace": False, "byte_fallback": True},
}


@pytest.fixture(scope="module")
def hard_texts(texts):
    rng = random.Random(3)
    mixed = ["".join(rng.choices(PARTS, k=rng.randint(1, 12))) for _ in range(800)]
    # In a long text, SentencePiece's rounding decides between paths that tie.
    runs = " ".join(rng.choice("*-=. ") * rng.randint(1, 30) + " of" for _ in range(9000))
    return [*texts, *mixed, runs]


def trained(path, **settings):
    lines = (line for text in real_texts(8) for line in text[:6000].splitlines())
    file = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=lines,
        model_writer=file,
        vocab_size=700,
        hard_vocab_limit=False,
        minloglevel=2,
        num_threads=1,
        **settings,
    )
    path.write_bytes(file.getvalue())
    return path


def check(tokenizer, path, texts):
    expected = sentencepiece.SentencePieceProcessor(str(path)).encode(texts, num_threads=1)
    for text, ids, wanted in zip(texts, tokenizer.encode_batch(texts), expected, strict=True):
        assert ids.tolist() == tokenizer.encode(text) == wanted, ascii(text[:80])


def check_cuts(tokenizer, rng):
    """Encodes texts in the parts that the cutter finds, and counts the cuts."""
    cutter = pickle.loads(pickle.dumps(cutter_of(tokenizer._model)))
    encoder, cuts = BatchEncoder(tokenizer._model, 1 << 20), 0
    for allow_special in [False, True] * 60:
        text = "".join(rng.choices([*PARTS, *["of ", " the", "x"] * 9], k=60))
        rest, ids, is_first = text.encode(), [], True
        for size in itertools.count(20, 10):
            cut = cutter.last_cut(rest[:size]) if size < len(rest) else len(rest)
            if cut:
                part, rest = rest[:cut], rest[cut:]
                batch = batch_of([part], continued=not is_first, unfinished=bool(rest))
                ids += encoder.encode(batch, allow_special=allow_special)[0].tolist()
                is_first, cuts = False, cuts + bool(rest)
            if not rest:
                break
        assert ids == tokenizer.encode(text, allow_special=allow_special), ascii(text)
    return cuts


@pytest.mark.parametrize("name", SETTINGS)
@pytest.mark.parametrize("model_type", ["bpe", "unigram"])
def test_ids_when_loaded_saved_exported_and_cut(model_type, name, hard_texts, tmp_path):
    path = trained(tmp_path / "a.model", model_type=model_type, **SETTINGS[name])
    tokenizer = Tokenizer.load(path)
    check(tokenizer, path, hard_texts)
    assert (tokenizer.bos_id, tokenizer.eos_id) == (1, 2)
    tokenizer.save(tmp_path / "saved")
    assert Tokenizer.load(tmp_path / "saved").fingerprint == tokenizer.fingerprint
    tokenizers.Tokenizer.from_file(str(tmp_path / "saved/tokenizer.json"))
    export_tokenizer(tokenizer, "sentencepiece", tmp_path / "b.model")
    check(tokenizer, tmp_path / "b.model", hard_texts)
    assert check_cuts(tokenizer, random.Random(1)) > 100


def test_a_model_that_renumbers_the_pieces_is_refused_unless_the_file_is_named(tmp_path):
    path = trained(tmp_path / "sentencepiece.bpe.model", **SETTINGS["llama"])
    (tmp_path / "config.json").write_text('{"model_type": "xlm-roberta"}')
    with pytest.raises(Error, match=r"XLMRobertaTokenizer.*name the file"):
        Tokenizer.load(tmp_path)
    with pytest.warns(mmbpe.DataWarning, match="those of `sentencepiece`"):
        check(Tokenizer.load(path), path, ["the cat"])


def test_t5s_own_file(hard_texts):
    path = hf_hub_download(T5, "spiece.model")
    check(Tokenizer.load(path), path, hard_texts)


@pytest.mark.parametrize("name", [T5, "google/flan-t5-small", XLM_R])
def test_precompiled_gives_the_ids_of_hugging_face(name, hard_texts, check_ids):
    path = hf_hub_download(name, "tokenizer.json")
    tokenizer = Tokenizer.load(path)
    check_ids(tokenizer, path, hard_texts)
    assert check_cuts(tokenizer, random.Random(2)) > 100


@pytest.mark.parametrize("scheme", ["always", "first", "never"])
def test_metaspace_without_a_split_is_cut(scheme, train_hf, write_json):
    document = train_hf("unicode")
    document["pre_tokenizer"] |= {"split": False, "prepend_scheme": scheme}
    assert check_cuts(Tokenizer.load(write_json(document)), random.Random(3)) > 100


@pytest.mark.parametrize("model_type", ["bpe", "unigram"])
def test_a_long_document_is_encoded_within_the_budget(model_type, tmp_path):
    path = trained(tmp_path / "a.model", model_type=model_type, **SETTINGS["llama"])
    tokenizer = Tokenizer.load(path)
    text = "".join(real_texts(8))
    text = text * (12_000_000 // len(text)) + "中文没有空格" * 500_000
    (tmp_path / "long.txt").write_text(text, encoding="utf-8")
    options = {"memory": "256M", "workers": 2, "cache_dir": tmp_path / "cache"}
    cache = mmbpe.encode([tmp_path / "long.txt"], tokenizer, **options)
    assert len(cache) == 1
    assert (cache[0][:-1] == tokenizer.encode_batch([text], add_special_tokens=True)[0]).all()


@pytest.mark.filterwarnings("error:SentencePiece's ids", "ignore:.*has no merges.txt")
@pytest.mark.parametrize("algorithm", ["bpe", "unigram"])
def test_what_we_train_with_the_preset_is_exported(algorithm, hard_texts, tmp_path):
    options = {"output": tmp_path / "store", "pattern": "sentencepiece", "workers": 1}
    store = mmbpe.ingest(texts=hard_texts[:8], **options)
    tokenizer = mmbpe.train(store, vocab_size=800, unit="unicode", algorithm=algorithm, workers=1)
    export_tokenizer(tokenizer, "sentencepiece", tmp_path / "a.model")
    check(tokenizer, tmp_path / "a.model", hard_texts)


@pytest.mark.filterwarnings("ignore:.*has no merges.txt")
@pytest.mark.parametrize("name", ["llama", "gemma"])
def test_what_is_retrained_without_a_splitting_step_is_exported(name, hard_texts, tmp_path):
    settings = SETTINGS[name] | {"user_defined_symbols": []}
    template = trained(tmp_path / "a.model", model_type="bpe", **settings)
    store = mmbpe.ingest(texts=hard_texts[:8], output=tmp_path / "s", template=template, workers=1)
    tokenizer = mmbpe.train(store, vocab_size=800, workers=1)
    with pytest.raises(Error, match=r"several spaces before a word.*--inexact"):
        export_tokenizer(tokenizer, "sentencepiece", tmp_path / "b.model")
    with pytest.warns(mmbpe.DataWarning, match="several spaces before a word"):
        export_tokenizer(tokenizer, "sentencepiece", tmp_path / "b.model", inexact=True)
    spaced_once = [re.sub("[ ▁]+", " ", text).lstrip(" ") for text in hard_texts]
    check(tokenizer, tmp_path / "b.model", spaced_once)


def start(pattern="sentencepiece", unit="unicode"):
    return Model.initial(SplitRules.from_pattern(pattern, ["</s>"]), unit, sorted(map(ord, "▁ab")))


@pytest.mark.parametrize(
    ("make", "reason"),
    [
        (lambda: start("gpt2", "byte"), "its unit is byte"),
        (lambda: start("gpt2"), "no rule for gpt2"),
    ],
)
def test_what_the_format_cannot_express_is_named(make, reason, tmp_path):
    with pytest.raises(Error, match=reason):
        export_tokenizer(Tokenizer(make()), "sentencepiece", tmp_path / "a.model")
    assert not (tmp_path / "a.model").exists()


def test_a_token_that_spans_a_split_is_not_exported(train_hf, write_json, tmp_path):
    document = train_hf("unicode")
    document["model"]["vocab"]["a▁b"] = len(document["model"]["vocab"])
    with pytest.raises(Error, match="a▁b"):
        export_tokenizer(Tokenizer.load(write_json(document)), "sentencepiece", tmp_path / "a")


@pytest.mark.parametrize("setting", [{"model_type": "char"}, {"treat_whitespace_as_suffix": True}])
def test_other_models_are_refused_by_name(setting, tmp_path):
    with pytest.raises(Error, match=f"a.model uses .*{next(iter(setting))}"):
        Tokenizer.load(trained(tmp_path / "a.model", **setting))


def test_a_damaged_file_is_named(tmp_path):
    data = trained(path := tmp_path / "a.model").read_bytes()
    for damaged in (b"", b"<html>", data[:999], data[:-9], json.dumps({}).encode()):
        path.write_bytes(damaged)
        with pytest.raises(Error, match=r"a\.model is damaged"):
            Tokenizer.load(path)
