import functools

import pytest
from chat.chats import save_tokenizer, template

import mmbpe


@pytest.fixture(scope="session")
def qwen(tmp_path_factory):
    """The folder of a small tokenizer with Qwen 2.5's template, and transformers' view of it."""
    folder = tmp_path_factory.mktemp("qwen")
    return folder, save_tokenizer(folder, template("qwen2_5"))


@pytest.fixture
def encode(qwen, tmp_path):
    return functools.partial(
        mmbpe.encode, tokenizer=qwen[0], chat=True, cache_dir=tmp_path / "caches", workers=1
    )


@pytest.fixture
def saved(tmp_path):
    def save(source):
        (tmp_path / "template.jinja").write_text(source, encoding="utf-8")
        return tmp_path / "template.jinja"

    return save
