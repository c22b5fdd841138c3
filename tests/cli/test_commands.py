"""The command line as a whole: its streams, exit codes and messages."""

import json
import os
import pty
import re
import subprocess
import sys
import termios

import pytest
from support import real_texts, run_cli
from tokenizers import Tokenizer

import mmbpe


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    """A folder in which the three main commands have run, and what each printed."""
    folder = tmp_path_factory.mktemp("commands")
    lines = (json.dumps({"text": text}) + "\n" for text in real_texts(10))
    (folder / "a.jsonl").write_text("".join(lines))
    commands = [
        "ingest a.jsonl -o store",
        "train store -o tok --vocab-size 1000",
        "encode a.jsonl -t tok --cache-dir cache",
    ]
    return folder, [run_cli(*command.split(), cwd=folder) for command in commands]


def test_the_cache_holds_the_ids_that_hugging_face_gives(made):
    folder, (_, _, encoded) = made
    cache = mmbpe.TokenCache.open(folder / encoded.stdout.strip())
    oracle = Tokenizer.from_file(str(folder / "tok/tokenizer.json"))
    assert [ids.tolist() for ids in cache] == [[*oracle.encode(t).ids, 0] for t in real_texts(10)]


def test_summaries_go_to_standard_error_and_name_the_next_step(made):
    _, (ingested, trained, encoded) = made
    assert (ingested.stdout, trained.stdout, encoded.stdout.count("\n")) == ("", "", 1)
    assert "Next: mmbpe train store" in ingested.stderr
    assert "Next: mmbpe encode" in trained.stderr
    assert run_cli("ingest", "a.jsonl", "-o", "quiet", "--quiet", cwd=made[0]).stderr == ""


def test_info_and_verify_know_all_three_kinds(made):
    folder, (_, _, encoded) = made
    expected = {
        "store": {"documents": 10, "bytes": len("".join(real_texts(10)).encode()), "skipped": 0},
        "tok": {"vocab_size": 1000, "byte_coverage": 256},
        encoded.stdout.strip(): {"documents": 10, "dtype": "uint16"},
    }
    for path, facts in expected.items():
        assert (
            json.loads(run_cli("info", path, "--json", cwd=folder).stdout).items() >= facts.items()
        )
        assert re.search(r" (10|1,000)\n", run_cli("info", path, cwd=folder).stdout)
        assert "intact" in run_cli("verify", path, cwd=folder).stdout


@pytest.mark.parametrize(
    ("command", "status", "message"),
    [
        (f"ingest {os.devnull} -o new", 1, "empty"),
        ("ingest absent.txt -o new", 1, "absent.txt: no such file"),
        ("ingest a.jsonl -o new --pattern (", 2, r"\("),
        ("ingest a.jsonl -o new --memory lots", 2, "not a size"),
        ("ingest a.jsonl -o new --column absent", 1, "text"),
        ("ingest a.jsonl -o tok", 1, "not an mmbpe store"),
        ("train tok -o new --vocab-size 300", 1, "not an mmbpe store"),
        ("train absent -o new --vocab-size 300", 1, "absent does not exist"),
        ("train store -o new --vocab-size 100", 1, "too small"),
        ("train store -o a.jsonl --vocab-size 300", 1, "a.jsonl is a file"),
        ("info .", 1, "not a store, a tokenizer or a token cache"),
        ("export store --format megatron -o new", 2, "json, tsv"),
    ],
)
def test_an_error_is_one_line_and_leaves_nothing(made, command, status, message):
    before = set(made[0].iterdir())
    done = run_cli(*command.split(), cwd=made[0], status=status)
    assert re.fullmatch(f"Error: .*{message}.*\n", done.stderr)
    assert set(made[0].iterdir()) == before


@pytest.mark.parametrize(
    "command",
    [
        "ingest a.jsonl -o least",
        "train store -o least-tok --vocab-size 300",
        "encode a.jsonl -t tok --cache-dir least-cache",
    ],
)
def test_a_small_budget_is_refused_with_one_that_works(made, command):
    small = os.environ | {"MMBPE_MEMORY": "20M"}
    said = run_cli(*command.split(), cwd=made[0], status=1, env=small).stderr
    least = int(re.search(r"--memory (\d+)M", said)[1])
    run_cli(*command.split(), "--memory", f"{least - 1}M", cwd=made[0], status=1)
    run_cli(*command.split(), "--memory", f"{least}M", cwd=made[0])


@pytest.mark.parametrize("command", [[], ["train"]])
def test_help_imports_neither_numpy_nor_pyarrow(command):
    arguments = [sys.executable, "-X", "importtime", "-m", "mmbpe", *command, "--help"]
    imported = subprocess.run(arguments, capture_output=True, text=True, check=True).stderr
    assert "click" in imported
    assert not re.search("numpy|pyarrow", imported)


def test_progress_is_a_bar_on_a_terminal_and_lines_in_a_log():
    script = """if True:
        import time
        from mmbpe.runtime import progress
        progress._SECONDS_BETWEEN_LINES = progress._SECONDS_BEFORE_BAR = 0.01
        with progress.show_progress("Counting", 4096, progress.BYTES, enabled=True):
            time.sleep(0.15)
            progress.advance(1024)
    """
    logged = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True).stderr
    assert re.fullmatch(r"Counting: 1.0 KiB, .*/s, 25% done, 0:00:\d\d left\n", logged)
    screen, terminal = pty.openpty()
    termios.tcsetwinsize(terminal, (24, 100))
    subprocess.run([sys.executable, "-c", script], stderr=terminal, check=True)
    assert re.search(r"\rCounting: +25%.*<00:\d\d, .*B/s", os.read(screen, 4096).decode())


def test_a_script_needs_no_main_guard_and_the_library_prints_nothing(tmp_path):
    (tmp_path / "a.txt").write_text("".join(real_texts(40)) * 8, encoding="utf-8")
    (tmp_path / "script.py").write_text(
        "import mmbpe\n"
        "store = mmbpe.ingest(['a.txt'], 'store', workers=2)\n"
        "cache = mmbpe.encode(['a.txt'], mmbpe.train(store, vocab_size=500), workers=2)\n"
        "print(len(cache))\n"
    )
    done = subprocess.run([sys.executable, "script.py"], cwd=tmp_path, capture_output=True)
    assert (done.stdout, done.stderr) == (b"1\n", b"")
