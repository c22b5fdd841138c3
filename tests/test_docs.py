"""The manual's examples run, and its links lead somewhere."""

import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from click.testing import CliRunner
from support import real_texts

import mmbpe
from mmbpe.cli import commands

ROOT = Path(__file__).parents[1]
PAGES = [*sorted(ROOT.glob("*.md")), *sorted(ROOT.glob("docs/*.md"))]


def examples(page, language):
    blocks = re.findall(rf"```{language}\n(.*?)```", (ROOT / page).read_text("utf-8"), re.DOTALL)
    start = "" if language == "python" else r"(\w+=\$\()?mmbpe |python examples/"
    return [block for block in blocks if re.match(start, block)]


def run_examples(page, folder, python_folder="."):
    """Run the page's shell examples and then its Python, and return what they printed."""
    define = f'python() {{ "{sys.executable}" "$@"; }}\nmmbpe() {{ python -m mmbpe "$@"; }}\n'
    scripts = [
        (["sh", "-e", "-c", define + "".join(examples(page, "sh"))], folder),
        ([sys.executable, "-c", "".join(examples(page, "python"))], folder / python_folder),
    ]
    printed = ""
    for script, place in scripts:
        done = subprocess.run(script, cwd=place, capture_output=True, encoding="utf-8")
        assert done.returncode == 0, done.stderr
        printed += done.stdout
    return printed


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


def test_the_tutorial_runs_and_shows_what_it_says(tmp_path, monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "1")  # beside other tests, more threads only wait
    shutil.copytree(ROOT / "examples", tmp_path / "examples")
    printed = run_examples("docs/tutorial.md", tmp_path, "tutorial")
    print(printed)
    grid = re.findall(r"^held-out/(\w+)\.jsonl +100\.0% +([\d.]+)%", printed, re.MULTILINE)
    assert [language for language, share in grid if float(share) < 90] == ["de", "el", "ja", "ru"]
    losses = re.findall(r"^loss (\S+) -> (\S+)", printed, re.MULTILINE)
    assert len(losses) == 2 and all(float(last) < float(first) - 1 for first, last in losses)
    assert re.search(r"Change password<\|im_end\|>\n<\|im_start\|>assistant\n", printed)
    assert len(list((tmp_path / "tutorial/caches").rglob("manifest.json"))) == 2


def test_the_study_runs(tmp_path):
    texts = [f"Page {n % 250}: {n % 250} apples and {n % 250 * 7} pears." for n in range(400)]
    question = "How many pears are left if Ann eats three of the twelve in her basket?"
    texts[7] += f" {question}"
    web = [{"text": t, "language": "de", "score": n % 5 + 1} for n, t in enumerate(texts)]
    maths = [{"text": f"{n} + {n} = {2 * n}"} for n in range(400)]
    files = {"web/a": web, "maths/a": maths, "gsm8k": [{"question": question, "answer": "9"}]}
    for name, rows in files.items():
        (path := tmp_path / f"{name}.jsonl").parent.mkdir(exist_ok=True)
        path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    mmbpe.Trainer(special_tokens=["<|endoftext|>"]).tokenizer().save(tmp_path / "tok")
    old = mmbpe.encode(texts=texts, tokenizer=tmp_path / "tok")
    export = ["export", str(old.path), "--format", "megatron", "-o", str(tmp_path / "old")]
    assert CliRunner().invoke(commands, export).exit_code == 0
    assert "DocumentSource(name='web/a.jsonl'" in run_examples("docs/selecting.md", tmp_path)
    assert len(mmbpe.import_tokens(tmp_path / "new.idx", tmp_path / "tok")) == len(set(texts))


def prose(page):
    return re.sub(r"```.*?```", "", page.read_text("utf-8"), flags=re.DOTALL)


def links(page):
    """The file and the anchor of each link into the project."""
    found = re.findall(r"\]\((?!https?:)([^)#\s]*)#?([^)\s]*)\)", prose(page))
    return [((page.parent / name).resolve() if name else page, anchor) for name, anchor in found]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for target, anchor in links(page):
        assert target.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", prose(target), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", h.lower()).replace(" ", "-") for h in headings]


def test_the_readme_leads_to_every_page():
    assert set(ROOT.glob("docs/*.md")) <= {target for target, _ in links(ROOT / "README.md")}
