import functools
import json

import pytest
import tokenizers
from support import odd_texts, real_texts
from tokenizers import models, pre_tokenizers, trainers

END = "<|endoftext|>"


@pytest.fixture(scope="session")
def texts():
    return [*(text[:6000] for text in real_texts(8)), *odd_texts(1, 400), ""]


@pytest.fixture(scope="session")
def train_hf(texts):
    """Trains a small tokenizer with Hugging Face, and gives a new copy of its JSON each time."""

    @functools.cache
    def train(style):
        if style == "byte":
            tokenizer = tokenizers.Tokenizer(models.BPE())
            tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
            settings = {"initial_alphabet": pre_tokenizers.ByteLevel.alphabet()}
            special = [END]
        else:
            tokenizer = tokenizers.Tokenizer(
                models.BPE(unk_token="<unk>", fuse_unk=True, byte_fallback=True)
            )
            tokenizer.pre_tokenizer = pre_tokenizers.Metaspace()
            settings = {"limit_alphabet": 80}
            special = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256))]
        trainer = trainers.BpeTrainer(
            vocab_size=900, special_tokens=special, show_progress=False, **settings
        )
        tokenizer.train_from_iterator(texts, trainer)
        document = json.loads(tokenizer.to_str())
        del document["added_tokens"][3:]  # the fallback tokens are ordinary ones
        return json.dumps(document)

    return lambda style="byte": json.loads(train(style))


@pytest.fixture
def write_json(tmp_path):
    def write(document, name="tokenizer.json"):
        path = tmp_path / "source" / name
        path.parent.mkdir(exist_ok=True)
        path.write_text(json.dumps(document), encoding="utf-8")
        return path

    return write


@pytest.fixture
def small(train_hf, write_json):
    from mmbpe import Tokenizer

    return Tokenizer.load(write_json(train_hf()))


@pytest.fixture(scope="session")
def hf_ids():
    """Hugging Face's ids for the texts, by the tokenizer.json at a path."""

    def encode(path, texts, *, allow_special=True):
        oracle = tokenizers.Tokenizer.from_file(str(path))
        oracle.encode_special_tokens = not allow_special
        return [oracle.encode(text, add_special_tokens=False).ids for text in texts]

    return encode


@pytest.fixture(scope="session")
def check_ids(hf_ids):
    def check(tokenizer, path, texts, *, allow_special=True):
        expected = hf_ids(path, texts, allow_special=allow_special)
        batch = tokenizer.encode_batch(texts, allow_special=allow_special)
        for text, ids, wanted in zip(texts, batch, expected, strict=True):
            assert ids.tolist() == wanted, text
            assert tokenizer.encode(text, allow_special=allow_special) == wanted, text

    return check
