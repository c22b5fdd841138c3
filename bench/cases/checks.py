"""What a run left in its folder, to compare. A wrong answer of ours fails the case."""

from hashlib import sha256
from pathlib import Path

from bench.cases.case import VOCAB_SIZE
from bench.contest import PRINTED
from bench.environments import OURS
from bench.lab import Lab
from bench.measure import Failure
from mmbpe.runtime.integrity import Json

_STORE_FIGURES = ("documents", "bytes", "words", "distinct_words")
# gigabpe leaves out the bytes that it never saw, and so has room for a few more than this.
_MERGES = VOCAB_SIZE - 256 - 1


def require_equal(ours: Json, expected: Json, source: str) -> None:
    differences = [
        f"{name} is {ours.get(name)}, not {value}"
        for name, value in expected.items()
        if ours.get(name) != value
    ]
    if differences:
        raise Failure(f"the output differs from that of {source}: {'; '.join(differences)}")


def hash_merges(folder: Path) -> Json:
    lines = (folder / "merges.txt").read_text("utf-8").splitlines()
    merges = (lines[1:] if lines and lines[0].startswith("#version") else lines)[:_MERGES]
    return {"merges": len(merges), "merges_sha256": sha256("\n".join(merges).encode()).hexdigest()}


def cache_ids(lab: Lab, folder: Path, limit: int | None = None, tool: str = OURS) -> Json:
    """The hash of the first `limit` documents of the cache whose path the run printed."""
    cache = (folder / PRINTED).read_text()
    return lab.ask(lab.job(tool, "library.cache_ids", path=cache, limit=limit), folder)


def store_figures(lab: Lab, folder: Path, tool: str = OURS) -> Json:
    facts = lab.ask(lab.cli(tool, "info", "store", "--json"), folder)
    return {name: facts[name] for name in _STORE_FIGURES}
