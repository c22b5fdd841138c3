"""Checks of what a run left in its folder. A wrong answer of ours fails the case."""

import json
from hashlib import sha256
from pathlib import Path

from bench.contest import PRINTED, Check
from bench.environments import ORACLE, OURS
from bench.lab import Lab
from bench.measure import Failure
from bench.results import Row
from mmbpe.runtime.integrity import Json

SAMPLE_DOCUMENTS = 500
_STORE_FIGURES = ("documents", "bytes", "words", "distinct_words")


def merges_in(folder: Path) -> list[str]:
    lines = (folder / "merges.txt").read_text("utf-8").splitlines()
    return lines[1:] if lines and lines[0].startswith("#version") else lines


def hash_merges(merges: list[str]) -> Json:
    return {"merges": len(merges), "merges_sha256": sha256("\n".join(merges).encode()).hexdigest()}


def describe_model(folder: Path) -> Json:
    """Hashes of what merges.txt and vocab.json say, whatever their layout."""
    vocabulary = json.dumps(json.loads((folder / "vocab.json").read_bytes()), sort_keys=True)
    return hash_merges(merges_in(folder)) | {
        "vocab_sha256": sha256(vocabulary.encode()).hexdigest()
    }


def require_equal(ours: Json, expected: Json, source: str) -> None:
    differences = [
        f"{name} is {ours.get(name)}, not {value}"
        for name, value in expected.items()
        if ours.get(name) != value
    ]
    if differences:
        raise Failure(f"the output differs from that of {source}: {'; '.join(differences)}")


def same_ids(expected: Json) -> Check:
    """For a job that answers with the hash of its ids."""

    def check(row: Row, folder: Path) -> None:
        require_equal(row.output, expected, ORACLE)
        row.note = f"ids of {ORACLE}"

    return check


def same_cache(lab: Lab, expected: Json, limit: int | None = None) -> Check:
    def check(row: Row, folder: Path) -> None:
        cache = (folder / PRINTED).read_text()
        row.output = lab.ask(lab.job(OURS, "library.cache_ids", path=cache, limit=limit), folder)
        same_ids(expected)(row, folder)
        if limit:
            row.note += f" on the first {expected['documents']:,} documents"

    return check


def same_stores(lab: Lab) -> Check:
    """Every store that this check sees must have the counts of the first."""
    seen: list[Row] = []

    def check(row: Row, folder: Path) -> None:
        row.output = store_figures(lab, folder)
        seen.append(row)
        require_equal(row.output, seen[0].output, seen[0].name)
        row.note = "{words:,} words, {distinct_words:,} distinct".format(**row.output)

    return check


def store_figures(lab: Lab, folder: Path, tool: str = OURS) -> Json:
    facts = lab.ask(lab.cli(tool, "info", "store", "--json"), folder)
    return {name: facts[name] for name in _STORE_FIGURES}
