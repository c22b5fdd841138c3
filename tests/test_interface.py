"""The public names: their docstrings' examples run, and a mistyped keyword is explained."""

import doctest
import inspect
import json
import warnings
from functools import partial

import pytest

import mmbpe
from mmbpe.cache.read.tokens import Tokens
from mmbpe.tokenizer.decoder import DecodeStream

PUBLIC = [getattr(mmbpe, name) for name in mmbpe.__all__] + [DecodeStream, Tokens]
EXCEPTIONS = (mmbpe.Error, mmbpe.UsageError, mmbpe.DataWarning)


@pytest.fixture(scope="module")
def gpt2():
    return mmbpe.Tokenizer.load("openai-community/gpt2")


@pytest.mark.parametrize(
    "public", [each for each in PUBLIC if each not in EXCEPTIONS], ids=lambda each: each.__name__
)
def test_each_docstring_has_a_call_and_its_result(public, gpt2, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "data").mkdir()
    for name in ("web", "code"):
        lines = [json.dumps({"text": f"{name} {number}. " * 30}) + "\n" for number in range(200)]
        (tmp_path / f"data/{name}.jsonl").write_text("".join(lines))
    members = [getattr(public, name) for name in vars(public) if not name.startswith("_")]
    functions = [each for each in [public, *members] if inspect.isroutine(each) and callable(each)]
    for function in functions:
        examples = doctest.DocTestParser().get_examples(function.__doc__ or "")
        assert any(example.want for example in examples), function

    # A member's example goes on from those before it.
    text = "\n\n".join(inspect.getdoc(each) or "" for each in [public, *members])
    names = {"mmbpe": mmbpe, "gpt2": gpt2}
    test = doctest.DocTestParser().get_doctest(text, names, public.__name__, None, 0)
    result = doctest.DocTestRunner().run(test)
    assert result.attempted and not result.failed


TOKENIZER = mmbpe.Trainer().tokenizer()
MISTAKES = [
    ("ingest", mmbpe.ingest, "colum", "column"),
    ("ingest", mmbpe.ingest, "memroy", "memory"),
    ("ingest", mmbpe.ingest, "whole_records", "records"),
    ("encode", mmbpe.encode, "max_doc", "max_docs"),
    ("encode", mmbpe.encode, "whole_records", "records"),
    ("encode", mmbpe.encode, "group_by", None),
    ("train", mmbpe.train, "vocabsize", "vocab_size"),
    ("prune", mmbpe.prune, "num_workers", "workers"),
    ("Loader", mmbpe.Loader, "batchsize", "batch_size"),
    ("BlockDataset", mmbpe.BlockDataset, "blocksize", "block_size"),
    ("Trainer", mmbpe.Trainer, "special", "special_tokens"),
    ("Tokenizer.load", mmbpe.Tokenizer.load, "patern", "pattern"),
    ("Tokenizer.encode", partial(TOKENIZER.encode, "text"), "allowed_special", "allow_special"),
    ("Tokenizer.decode", partial(TOKENIZER.decode, [1]), "skip_special_tokens", "skip_special"),
    ("Tokenizer.decode_batch", TOKENIZER.decode_batch, "skip_special_tokens", "skip_special"),
]


@pytest.mark.parametrize(("name", "function", "keyword", "nearest"), MISTAKES)
def test_a_wrong_keyword_is_named_with_the_function_called(name, function, keyword, nearest):
    with pytest.raises(TypeError) as refusal:
        function(**{keyword: True})
    advice = f"Did you mean {nearest!r}?" if nearest else "It takes add_bos, add_eos, "
    assert str(refusal.value).startswith(
        f"{name}() got an unexpected keyword argument {keyword!r}. {advice}"
    )


def test_a_warning_points_at_the_users_line(tmp_path):
    store = mmbpe.ingest(texts=["too little text"], output=tmp_path / "store")
    with warnings.catch_warnings(record=True, action="always") as caught:
        mmbpe.train(store, vocab_size=1000)
    assert {each.filename for each in caught if each.category is mmbpe.DataWarning} == {__file__}
