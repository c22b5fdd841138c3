"""The files in Meta's and Mistral's own packages, and Falcon's rules."""

import importlib
import json
import subprocess
import sys
import zipfile
from base64 import b64decode

import pytest
import sentencepiece
import tiktoken
from tokenizers import Regex, pre_tokenizers

from mmbpe import Tokenizer, UsageError


@pytest.fixture(scope="module")
def packages(tmp_path_factory):
    """Unpacked, not installed: their requirements conflict with ours."""
    folder = tmp_path_factory.mktemp("packages")
    download = [sys.executable, "-m", "pip", "download", "-q", "--no-deps", "--only-binary=:all:"]
    subprocess.run(
        [*download, "-d", folder, "llama-models==0.3.0", "mistral-common==1.13.1"], check=True
    )
    for wheel in folder.glob("*.whl"):
        with zipfile.ZipFile(wheel) as archive:
            archive.extractall(folder)
    return folder


@pytest.mark.parametrize("llama", ["llama3", "llama4"])
def test_llamas_ranks(llama, packages, texts, monkeypatch):
    monkeypatch.syspath_prepend(packages)
    path = packages / "llama_models" / llama / "tokenizer.model"
    theirs = importlib.import_module(f"llama_models.{llama}.tokenizer").Tokenizer(path)
    ours = Tokenizer.load(path.parent)
    for text in [*texts, " ".join(theirs.special_tokens)]:
        wanted = theirs.encode(text, bos=False, eos=False, allowed_special="all")
        assert ours.encode(text, allow_special=True) == wanted
    assert ours.vocab_size == theirs.n_words
    assert (ours.bos_id, ours.eos_id, ours.pad_id) == (theirs.bos_id, theirs.eos_id, theirs.pad_id)


def test_other_ranks_need_a_pattern(tmp_path):
    (tmp_path / "tokenizer.model").write_text("YQ== 0\nYg== 1\nYWI= 2\n")
    with pytest.raises(UsageError, match="--pattern"):
        Tokenizer.load(tmp_path)
    assert Tokenizer.load(tmp_path, pattern="gpt2").encode("aba") == [2, 0]


def test_tekken(packages, texts):
    path = packages / "mistral_common/data/tekken_240911.json"
    document = json.loads(path.read_bytes())
    ranks = {b64decode(e["token_bytes"]): e["rank"] + 1000 for e in document["vocab"][:130_072]}
    pattern = document["config"]["pattern"]
    theirs = tiktoken.Encoding("", pat_str=pattern, mergeable_ranks=ranks, special_tokens={})
    ours = Tokenizer.load(path)
    for text in texts:
        assert ours.encode(text) == theirs.encode_ordinary(text)
    assert (ours.vocab_size, ours.bos_id, ours.eos_id, ours.pad_id) == (131_072, 1, 2, 11)
    assert ours.encode("[INST]<SPECIAL_999>", allow_special=True) == [3, 999]


@pytest.mark.parametrize("name", ["tokenizer.model.v1", "*.model.v3"])
def test_mistrals_sentencepiece(name, packages, texts):
    [path] = (packages / "mistral_common/data").glob(name)
    ours, theirs = Tokenizer.load(path), sentencepiece.SentencePieceProcessor(str(path))
    # All of its runs of spaces have one score.
    spaces = [f"{start}{' ' * count}the" for count in range(70) for start in ("", "a")]
    for text in [*texts, *spaces, "[REFERENCE_DOC_1]a [REFERENCE_DOC_12] b[INST]"]:
        assert ours.encode(text) == theirs.encode(text)


def test_falcons_steps_see_the_names_of_bytes(train_hf, write_json, texts, check_ids, tmp_path):
    steps = [
        pre_tokenizers.Punctuation("contiguous"),
        pre_tokenizers.ByteLevel(add_prefix_space=False),
        pre_tokenizers.Digits(),
        pre_tokenizers.Split(Regex("[0-9][0-9][0-9]"), "isolated"),
    ]
    rules = json.loads(pre_tokenizers.Sequence(steps).__getstate__())
    tokenizer = Tokenizer.load(path := write_json({**train_hf(), "pre_tokenizer": rules}))
    tokenizer.save(tmp_path / "saved")
    assert Tokenizer.load(tmp_path / "saved").fingerprint == tokenizer.fingerprint
    for file in (path, tmp_path / "saved/tokenizer.json"):
        check_ids(tokenizer, file, [*texts, "пер 1234567 ò²½ 12,5"])
