"""Finding a cache's tokenizer, and `show --cache`, which needs it."""

import json
import shutil

import pytest
from cache.caches import padded_tokenizer
from click.testing import CliRunner

import mmbpe
from mmbpe.cache.own_tokenizer import tokenizer_of
from mmbpe.cli import commands

TEXT = "def main():\n    return 'naïve' \x1b[2J"


def show(*arguments):
    return CliRunner().invoke(commands, ["show", *map(str, arguments)], catch_exceptions=False)


def test_the_copy_serves_for_an_object_and_for_a_file_that_changed(
    encode, oracle, tokenizer_file, root, tmp_path
):
    assert tokenizer_of(encode(texts=["a"])).encode(TEXT) == oracle.encode(TEXT).ids
    file = shutil.copy(tokenizer_file, tmp_path)
    cache = encode(texts=["b"], tokenizer=file)
    (copy,) = root.glob("shared/*/tokenizer")
    whole = copy.read_bytes()
    copy.write_bytes(whole[:-9])
    assert tokenizer_of(cache).fingerprint == cache.fingerprint, "by its name"
    padded_tokenizer(file, 300)
    with pytest.raises(mmbpe.Error, match=r"has changed since.*Give it with -t"):
        tokenizer_of(cache)
    with pytest.raises(mmbpe.UsageError, match="did not make"):
        tokenizer_of(cache, file)
    assert tokenizer_of(cache, tokenizer_file).fingerprint == cache.fingerprint
    copy.write_bytes(whole)
    assert tokenizer_of(cache).encode(TEXT) == oracle.encode(TEXT).ids


def test_the_copy_has_the_pattern(encode, tokenizer, tmp_path):
    tokenizer.save(folder := tmp_path / "files")
    for name in ("tokenizer.json", "meta.json"):
        (folder / name).unlink()
    cache = encode(texts=[TEXT], tokenizer=folder, pattern=r"\S|\s+", add_eos=False)
    assert tokenizer_of(cache).encode(TEXT) == cache[0].tolist() != tokenizer.encode(TEXT)


def test_show_prints_a_stored_document(encode, oracle, tmp_path):
    records = [{"text": "x " * 5000, "tag": None}, {"text": TEXT, "tag": "a\x1b\n"}]
    (file := tmp_path / "a.jsonl").write_text("\n".join(map(json.dumps, records)))
    cache = encode([file], keep=["tag"])
    shown = show("--cache", cache.path, "--doc", 1).stdout
    assert f'source: {file}, record 1\ntag: "a\\u001b\\n"\n' in shown
    assert "    return 'naïve' \\x1b[2J" in shown and "\x1b" not in shown
    ids = [line.split() for line in shown.splitlines() if line.replace(" ", "").isdigit()]
    assert [int(id_) for line in ids for id_ in line][:-1] == oracle.encode(TEXT).ids
    shown = show("--cache", cache.path, "--doc", 0, "--max-tokens", 10).stdout
    assert f"and {len(cache[0]) - 10:,} more" in shown and len(shown) < 1000
    assert "no document 2 among the 2" in show("--cache", cache.path, "--doc", 2).stderr


def test_show_stars_what_a_chat_learns(encode, tmp_path):
    template = "{% for m in messages %}{{ m.role }}: {{ m.content }}<|endoftext|>{% endfor %}"
    (tmp_path / "a.jinja").write_text(template)
    chat = {"prompt": "Hi", "completion": "Hello there"}
    cache = encode(texts=[chat], chat=True, chat_template=tmp_path / "a.jinja")
    words = show("--cache", cache.path, "--doc", 0).stdout.split()
    assert [int(word[:-1]) for word in words if word.endswith("*")] == [
        *cache[0][cache.loss_mask(0)]
    ]
