"""The new format and the new filter of docs/contributing.md work as they are written."""

import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import mmbpe

GUIDE = Path(__file__).parents[2] / "docs/contributing.md"
SCRIPT = """
import mmbpe
from mmbpe.cli import commands

mmbpe.ingest("a.ini", "store", where="n > 1", min_bytes=4, workers=1)
commands(["ingest", "a.ini", "-o", "again", "--min-bytes", "4"], standalone_mode=False)
for store in ("store", "again"):
    commands(["info", store, "--json"], standalone_mode=False)
"""


def test_the_examples_extend_a_copy_of_the_package(tmp_path):
    section = GUIDE.read_text("utf-8").partition("### Reading")[2].partition("\n### ")[0]
    reader, registry, step, option = re.findall(r"```python\n(.*?)```", section, re.DOTALL)
    corpus = shutil.copytree(Path(mmbpe.__file__).parent, tmp_path / "mmbpe") / "corpus"

    def put(name, new, before):
        text = (corpus / name).read_text("utf-8")
        assert before in text
        (corpus / name).write_text(text.replace(before, new + before, 1), "utf-8")

    (corpus / "formats/ini.py").write_text(reader, "utf-8")
    put("formats/registry.py", registry.splitlines(keepends=True)[2], '    _format("jsonl"')
    put("steps.py", step, "STEPS: ")
    put("steps.py", "MinBytes, ", "RandomSample, Shorten)")
    put("options.py", f"    {option}", "    group_by: ")
    put("options.py", "    min_bytes: int | None\n", "    seed: int\n")
    texts = ["left out", "no", "taken", "taken too"]
    sections = (f"[s{n}]\nn = {n}\ntext = {text}\n" for n, text in enumerate(texts, 1))
    (tmp_path / "a.ini").write_text("".join(sections), "utf-8")
    environment = os.environ | {"PYTHONPATH": str(tmp_path)}
    shown = subprocess.check_output([sys.executable, "-c", SCRIPT], cwd=tmp_path, env=environment)
    first, end = json.JSONDecoder().raw_decode(shown.decode())
    assert (first["documents"], first["records_left_out"]) == (2, {"--where": 1, "--min-bytes": 1})
    assert json.loads(shown[end:])["documents"] == 3
