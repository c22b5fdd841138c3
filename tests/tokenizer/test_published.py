"""Real tokenizers from the Hub. A download that fails is a failure."""

import functools
import json
import random
import shutil

import pytest
import tiktoken
import tokenizers
from huggingface_hub import hf_hub_download
from support import ODD_PIECES
from tiktoken.load import load_tiktoken_bpe

import mmbpe
from mmbpe import DataWarning, Error, Tokenizer
from mmbpe.pretokenize.presets import PRESETS
from mmbpe.tokenizer.exporting import export_tokenizer
from mmbpe.tokenizer.tokenizer_info import describe_tokenizer

GPT2 = "openai-community/gpt2"
ROBERTA = "FacebookAI/roberta-base"
SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PUBLISHED = [GPT2, ROBERTA, SMOL, "EleutherAI/pythia-70m", "openai/whisper-tiny"]


def fetch(name, file_name="tokenizer.json"):
    return hf_hub_download(name, file_name)


@functools.cache
def published(name):
    return Tokenizer.load(name)


@pytest.mark.filterwarnings("ignore:The tokenizer has no token")
@pytest.mark.parametrize("name", PUBLISHED)
def test_ids_are_hugging_faces_also_after_saving(name, texts, check_ids, hf_ids, tmp_path):
    tokenizer, path = published(name), fetch(name)
    with open(path, encoding="utf-8") as file:
        added = [token["content"] for token in json.load(file)["added_tokens"]]
    rng = random.Random(5)
    pieces = [*ODD_PIECES, *added[:12], *added[-12:], "<|", "\x04"]
    texts = [*texts, *("".join(rng.choices(pieces, k=rng.randint(1, 12))) for _ in range(600))]
    check_ids(tokenizer, path, texts)
    check_ids(tokenizer, path, texts[-200:], allow_special=False)

    tokenizer.save(tmp_path)
    assert Tokenizer.load(tmp_path).fingerprint == tokenizer.fingerprint
    check_ids(tokenizer, tmp_path / "tokenizer.json", texts[-200:])
    saved = tokenizers.Tokenizer.from_file(str(tmp_path / "tokenizer.json"))
    original = tokenizers.Tokenizer.from_file(path)
    assert saved.encode("a b").ids == original.encode("a b").ids  # with the post-processor
    assert tokenizer.vocab_size == original.get_vocab_size()
    for ids in hf_ids(path, texts[-200:]):
        assert tokenizer.decode(ids) == original.decode(ids, skip_special_tokens=False)


def test_gpt2_is_the_same_from_each_kind_of_file(tmp_path):
    fingerprint = published(GPT2).fingerprint
    merges = shutil.copy(fetch(GPT2, "merges.txt"), tmp_path)
    assert Tokenizer.load(merges).fingerprint == fingerprint
    vocab = shutil.copy(fetch(GPT2, "vocab.json"), tmp_path)
    for source in (vocab, merges, tmp_path):
        assert Tokenizer.load(source).fingerprint == fingerprint
    assert Tokenizer.load(vocab, pattern="cl100k").fingerprint != fingerprint


def test_gpt2_goes_to_tiktoken_and_back(texts, tmp_path, monkeypatch):
    monkeypatch.setenv("TIKTOKEN_CACHE_DIR", "")
    gpt2, path = published(GPT2), tmp_path / "gpt2.tiktoken"
    export_tokenizer(gpt2, "tiktoken", path)
    ranks = load_tiktoken_bpe(str(path))
    peer = tiktoken.Encoding(
        "", pat_str=PRESETS["gpt2"][0], mergeable_ranks=ranks, special_tokens={}
    )
    loaded = Tokenizer.load(path, pattern="gpt2")
    assert (loaded._model.bpe().merges == gpt2._model.bpe().merges).all()
    for text in texts:
        assert gpt2.encode(text) == loaded.encode(text) == peer.encode_ordinary(text)


def test_ids_out_of_merge_order_do_not_go_to_tiktoken(tmp_path):
    with pytest.raises(Error, match="not in the order of its merges"):
        export_tokenizer(published(ROBERTA), "tiktoken", tmp_path / "r.tiktoken")


def test_missing_bytes_are_dropped_with_a_warning():
    smol = published(SMOL)
    assert describe_tokenizer(smol)["byte_coverage"] == 256 - 21
    with pytest.warns(DataWarning, match="1 byte dropped"):
        assert smol.decode(Tokenizer.load(smol).encode("a\x04b")) == "ab"
    with pytest.warns(DataWarning, match="2 bytes dropped"):
        Tokenizer.load(smol).encode_batch(["\x04", "\x04"])


def test_roles():
    assert (published(GPT2).eos_id, published(GPT2).pad_id) == (50256, None)
    roberta = published(ROBERTA)
    assert (roberta.bos_id, roberta.pad_id, roberta.eos_id) == (0, 1, 2)
    assert published(SMOL).eos_id == published(SMOL).token_to_id("<|im_end|>")


def test_the_warning_names_the_unknown_token_where_there_is_one(tmp_path):
    t5 = Tokenizer.load(published("google-t5/t5-small"))  # which has not warned yet
    with pytest.warns(DataWarning, match="4 bytes encoded as <unk>"):
        assert t5.token_to_id("<unk>") in t5.encode("a𓀀")
    with pytest.warns(DataWarning, match="4 bytes encoded as <unk>"):
        mmbpe.encode(texts=["a𓀀"], tokenizer=t5, cache_dir=tmp_path, workers=1)
