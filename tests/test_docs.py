"""The manual's examples run, and its links lead somewhere."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
from support import real_texts

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def examples(page, language):
    blocks = re.findall(rf"```{language}\n(.*?)```", (ROOT / page).read_text("utf-8"), re.DOTALL)
    return [block for block in blocks if language == "python" or block.startswith("mmbpe ")]


def run_examples(page, folder):
    define = f'mmbpe() {{ "{sys.executable}" -m mmbpe "$@"; }}\n'
    scripts = [
        ["sh", "-e", "-c", define + "".join(examples(page, "sh"))],
        [sys.executable, "-c", "".join(examples(page, "python"))],
    ]
    for script in scripts:
        done = subprocess.run(script, cwd=folder, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr


@pytest.fixture
def folder(tmp_path):
    """A folder in which the README's examples have run."""
    (tmp_path / "data").mkdir()
    lines = (json.dumps({"text": text}) + os.linesep for text in real_texts(12))
    (tmp_path / "data/code.jsonl").write_text("".join(lines))
    run_examples("README.md", tmp_path)
    return tmp_path


def test_the_examples_run(folder):
    made = {
        "README.md": "tok/tokenizer.json",
        "docs/library.md": "large/tokenizer.json",
        "docs/recipes.md": "superbpe/tokenizer.json",
        "docs/formats.md": "corpus.store",
    }
    for page, path in made.items():
        assert examples(page, "python")
        run_examples(page, folder)
        assert (folder / path).exists()


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for name, anchor in re.findall(
        r"\]\((?!https?:)([^)#\s]*)#?([^)\s]*)\)", page.read_text("utf-8")
    ):
        target = page.parent / name if name else page
        assert target.exists(), name
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text("utf-8"), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", h.lower()).replace(" ", "-") for h in headings]
