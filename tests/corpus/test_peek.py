import json

import pytest
from click.testing import CliRunner
from corpus_support import as_jsonl, as_parquet, saved

from mmbpe.cli import commands

ROWS = [{"prompt": f"Hi {n}, you", "response": "it is \x1b[1m so " * 2} for n in range(5)]


def peek(*arguments, **settings):
    return CliRunner().invoke(commands, ["peek", *map(str, arguments)], **settings)


@pytest.fixture
def folder(tmp_path):
    for name in ("a/1.jsonl", "a/2.jsonl", "wiki_00"):
        saved(tmp_path / name, as_jsonl(ROWS))
    saved(tmp_path / "b/1.parquet", as_parquet([{"text": "a table"}]))
    saved(tmp_path / "c.txt", "plain \x1b[1m text")
    saved(tmp_path / "README.md", "about")
    return tmp_path


def test_each_kind_of_file_is_shown(folder):
    seen = json.loads(peek(folder, "--json").stdout)
    sizes = [path.stat().st_size for path in folder.rglob("*") if path.is_file()]
    assert (seen["files"], seen["bytes"], seen["passed_over"]) == (5, sum(sizes) - 5, 1)
    joined, column = ["\n".join(row.values()) for row in ROWS[:3]], '"prompt" + "response"'
    assert [
        [group[key] for key in ("files", "format", "column", "left_out", "documents")]
        for group in seen["groups"]
    ] == [
        [2, "jsonl", column, 0, joined],
        [1, "parquet", '"text"', 0, ["a table"]],
        [1, "text", None, None, ["plain \x1b[1m text"]],
        [1, "json", column, 0, joined],
    ]
    result = peek(folder)
    assert f"{folder}: loose files" in result.stdout and "\x1b" not in result.output
    assert "disagree" in result.stderr


def test_options_and_streams():
    result = peek("-", "--format", "jsonl", "--column", "response", input=as_jsonl(ROWS))
    assert "24% of the text" in result.stdout and "it is" in result.stdout
    assert (result.exit_code, result.stderr) == (0, "")


def test_only_the_start_is_read_and_a_bad_file_fails(tmp_path):
    path = saved(tmp_path / "a.jsonl", as_jsonl([{"text": "a"}] * 100_000) + b"bad")
    assert peek(path, "--on-error", "fail").exit_code == 0
    saved(tmp_path / "b.parquet", "no table")
    result = peek(tmp_path)
    assert result.exit_code == 1
    assert '"text"' in result.stdout and "b.parquet is truncated or corrupt" in result.stderr
