"""An option is obeyed or refused, and an address is no local path.

The commands are walked, so a new option is tested without being listed here.
"""

import os
from pathlib import Path

import click
import pytest
from click.testing import CliRunner

import mmbpe
from mmbpe.cli import commands

# A call of each command that works. An option that is given later takes the place of its namesake.
CALLS = {
    "peek": "a.txt",
    "ingest": "a.txt --output new",
    "train": "store --output new --vocab-size 260",
    "prune": "tok store --output new --vocab-size 258",
    "encode": "a.txt --tokenizer tok",
    "import": "a.bin --tokenizer tok",
    "select": "cache",
    "export": "tok --format hf --output new",
    "info": "tok",
    "verify": "tok",
    "cache list": "",
    "cache prune": "",
    "show": "text --tokenizer tok",
    "eval": "a.txt --tokenizer tok",
}
NEEDS = {
    "peek --chat-template": "--chat --tokenizer tok",
    "peek --tokenizer": "--chat",
    "train --parity-dev": "--parity",
    "encode --chat-template": "--chat",
    "show --chat-template": "--chat",
    "show --cache": "--doc 0",
    "select --tokenizer": "--exclude-overlap a.txt",
}
# What is not known to be something else is taken for a path.
NO_PATHS = {"ADDRESS", "AGE", "CHAR", "COLUMN", "EXPRESSION", "I/N", "INPUT...", "KEY=VALUE"}
NO_PATHS |= {"N[,N...]", "NAME", "NAME|REGEX", "NAME|all", "SIZE", "TEXT", "TOKEN"}
NO_PATHS |= {"--column", "--records", "FILE...", "INPUT", "text"}
# These take an address, so here they are given only one that is mistyped.
TAKE_ADDRESSES = {"info path", "verify path", "export source", "encode tokenizer"}
TAKE_ADDRESSES |= {"show source", "show cache", "peek source"}
TAKE_ADDRESSES |= {"export output", "train output", "prune output"}
TAKE_ADDRESSES |= {"train extend", "prune tokenizer", "ingest template", "import tokenizer"}
TAKE_ADDRESSES |= {"eval sources", "eval baseline"}
ADDRESSES = ["s3://bucket/a", "gs:/bucket/a", "HF://datasets/a/b", "zip::https://127.0.0.1:9/a"]


def parameters(group=commands, prefix=""):
    context = click.Context(group)
    for name in group.list_commands(context):
        command = group.get_command(context, name)
        if isinstance(command, click.Group):
            yield from parameters(command, f"{name} ")
        else:
            yield from ((prefix + name, parameter) for parameter in command.params)


def run(*arguments, **settings):
    return CliRunner().invoke(commands, arguments, catch_exceptions=False, **settings)


def call_without(name, option):
    words = CALLS[name].split()
    if option.opts[0] in words:
        at = words.index(option.opts[0])
        del words[at : at + 2]
    if option.opts[0] == "--cache":  # which takes no text
        words.remove("text")
    return [*name.split(), *words, *NEEDS.get(f"{name} {option.opts[0]}", "").split()]


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    folder = tmp_path_factory.mktemp("options")
    (folder / "a.txt").write_text("low lower lowest, and slower")
    store = mmbpe.ingest([folder / "a.txt"], folder / "store")
    mmbpe.train(store, folder / "tok", vocab_size=260)
    cache = mmbpe.encode([folder / "a.txt"], folder / "tok", cache_dir=folder / "caches")
    (folder / "cache").symlink_to(cache.path)
    return folder


@pytest.fixture
def here(made, monkeypatch):
    """The test runs in that folder, and must leave nothing in it and reach no service."""
    monkeypatch.setattr("mmbpe.corpus.sources.remote.services._client_of", None)
    monkeypatch.chdir(made)
    before = set(os.listdir())
    yield
    assert set(os.listdir()) == before


def test_no_option_argument_or_variable_takes_an_address_for_a_path(here):
    tried = set()
    for name, parameter in parameters():
        is_text = isinstance(parameter.type, click.types.StringParamType | click.Path)
        if not is_text or {parameter.metavar, parameter.opts[0]} & NO_PATHS:
            continue
        tried.add(parameter.opts[0])
        call = call_without(name, parameter)
        for address in (
            ADDRESSES[1:2] if f"{name} {parameter.name}" in TAKE_ADDRESSES else ADDRESSES
        ):
            if isinstance(parameter, click.Argument):
                at = len(name.split()) + (name == "prune" and parameter.name == "stores")
                results = [run(*call[:at], address, *call[at + 1 :])]
            else:
                results = [run(*call, parameter.opts[0], address)]
            if parameter.envvar:
                results.append(run(*call, env={parameter.envvar: address}))
            for result in results:
                said = (result.exit_code, result.stderr.partition(", where")[0])
                assert said == (2, f"Error: {address} is an address"), (name, parameter)
    assert tried >= {"--output", "--html", "--cache-dir", "--template", "stores", "caches"}
    result = run("encode", "a.txt", "-t", "tok", env={"MMBPE_HOME": "s3://bucket/home"})
    assert "s3://bucket/home is an address" in result.stderr


@pytest.mark.parametrize("address", ["s3://bucket/a", Path("s3://bucket/a")])
def test_nor_does_the_library(here, address):
    tokenizer = mmbpe.Tokenizer.load("tok")
    for call in (
        lambda: mmbpe.ingest(texts=["a"], output=address),
        lambda: mmbpe.train([(address, 2)], vocab_size=260),
        lambda: mmbpe.train("store", vocab_size=260, work_dir=address),
        lambda: mmbpe.encode(texts=["a"], tokenizer=tokenizer, cache_dir=address),
        lambda: mmbpe.id_map(tokenizer, address),
        lambda: mmbpe.Loader({Path(address): 1}, batch_size=1, block_size=1),
        lambda: mmbpe.BlockDataset(Path(address), block_size=1),
        lambda: mmbpe.Store.open(address),
        lambda: mmbpe.TokenCache.open(Path(address)),
        lambda: mmbpe.Tokenizer.load(Path(address)),
        lambda: tokenizer.save(Path(address)),
    ):
        with pytest.raises(mmbpe.UsageError, match="bucket/a is an address"):
            call()


def test_a_folder_that_looks_like_an_address_can_be_named(made, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    mmbpe.ingest([made / "a.txt"], "./s3:/store")
    mmbpe.train("./s3:/store:2", "./s3:/tok", vocab_size=260)
    assert run("export", "./s3:/tok", "--format", "hf", "-o", "./s3:/copy").exit_code == 0
    assert sorted(os.listdir("s3:")) == ["copy", "store", "tok"]


def test_an_option_with_one_value_is_refused_when_given_twice(here):
    for name, option in parameters():
        if isinstance(option, click.Option) and not option.multiple:
            flag = option.opts[0]
            twice = [f"{flag}=1", option.opts[-1], "2"]
            if option.is_flag:
                twice = [flag, *option.secondary_opts]
            if len(twice) > 1:
                result = run(*call_without(name, option), *twice)
                assert result.exit_code == 2, (name, option)
                assert result.stderr.startswith(f"Error: {flag} ") and "2 times" in result.stderr
    assert run("show", "-t", "tok", "--allow-special", "--allow-special", "--", "-t").exit_code == 0


@pytest.mark.parametrize(
    ("call", "message"),
    [
        ("ingest a.txt -o https://me:secret@127.0.0.1:9/a?sig=secret", "https://127.0.0.1:9/a is"),
        ("ingest a.txt --output=", "A path is empty"),
        ("ingest a.txt -o new --template tok --pattern gpt2", "--pattern does not apply to tok"),
        ("eval a.txt -t tok -t ./tok --pattern gpt2", "--pattern does not apply to tok"),
        ("train store -o new --vocab-size 260 --report r --cpu-profile ./r", "the same file"),
        ("info store --pattern gpt2", "store is a store"),
        ("export store --format tsv -o new --pattern gpt2", "store is a store"),
        ("cache prune --all --older-than 30d", "either it or them"),
        ("peek a.txt --storage-option key=secret --storage-option key=b", "sets key 2 times"),
        ("show {} -t tok --chat --chat-option a=1 --chat-option a=2", "sets a 2 times"),
    ],
)
def test_what_cannot_be_obeyed_is_refused(here, call, message):
    result = run(*call.split())
    assert result.exit_code == 2 and message in result.stderr and "secret" not in result.stderr


def test_evals_pattern_is_for_the_tokenizers_that_hold_none(here, tmp_path):
    ranks = str(tmp_path / "ranks.tiktoken")
    run("export", "tok", "--format", "tiktoken", "-o", ranks)
    result = run("eval", "a.txt", "-t", "tok", "-t", ranks, "--pattern", "gpt2")
    assert (result.exit_code, result.stderr) == (0, "")


def test_a_warning_is_shown_once(here, tmp_path):
    (edited := tmp_path / "tokenizer.json").write_bytes(Path("tok/tokenizer.json").read_bytes())
    text = edited.read_text("utf-8").replace('"truncation": null', '"truncation": {"stride": 0}')
    edited.write_text(text, "utf-8")
    result = run("eval", "a.txt", "-t", str(tmp_path), "-t", str(edited))
    assert result.stderr.count("sets truncation") == 1
