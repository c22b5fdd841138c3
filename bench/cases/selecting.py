"""`mmbpe select` in 256M against the time to encode, and a Loader on its view against a cache."""

import json
import random
import re
from itertools import islice
from pathlib import Path

import numpy as np

from bench.cases.case import encode, time_ratio
from bench.cases.checks import require_equal
from bench.contest import PRINTED, Check, Contender, compete
from bench.environments import OURS
from bench.jobs.common import documents
from bench.lab import Lab, cli
from bench.results import Outcome, Row, Target
from mmbpe.cache.layout import MANIFEST
from mmbpe.runtime.files import scratch_folder
from mmbpe.runtime.sizes import MIB

_BUDGET = 256 * MIB
_THRESHOLD = 2.5  # of scores from 0 to 5
_SHARDS, _PAGES_USED = 8, 5000
_PASSAGES, _PASSAGE_CHARACTERS = 4, 248  # of a document
_DUPLICATES, _PLANTED = 0.05, 0.001  # as shares of the documents
_DOCUMENTS_FOR_AN_ITEM = 40
_QUESTION_WORDS, _SHORT_QUESTION_WORDS, _ANSWER_WORDS = 50, 7, 140


def study(lab: Lab, english: Path, *, count: int) -> Outcome:
    folder = write_study(lab, english, count=count)
    corpus, budget = folder / "corpus", ("--memory", _BUDGET)

    def keep_cache(_: Row, run: Path) -> None:
        (run / "cache").rename(lab.scratch / "cache")

    keeping = {"encode": encode(corpus, lab.gpt2(), "--keep", "score", *budget)}
    first = Contender("`encode --keep`", keeping, once=True, check=keep_cache)
    (with_column,) = compete(lab, [first], [corpus])
    cache = next((lab.scratch / "cache").glob(f"*/{MANIFEST}")).parent
    steps = {
        "where": ("--where", f"score >= {_THRESHOLD}"),
        "dedup": ("--dedup",),
        "overlap": ("--exclude-overlap", folder / "benchmark.jsonl"),
    }

    def has_planted(step: str) -> Check:
        def check(row: Row, run: Path) -> None:
            view = run / (run / PRINTED).read_text()
            job = lab.job(
                OURS, "library.compare_view", view=view, cache=cache, folder=folder, step=step
            )
            row.output = lab.ask(job)
            require_equal(row.output, {"is_as_planted": True}, "the corpus's plan")
            row.output["disk_bytes"] = sum(file.stat().st_size for file in view.iterdir())

        return check

    def finds_duplicates(row: Row, _: Path) -> None:
        unique = np.load(folder / "plan.npz")["dedup"]
        require_equal(row.output, {"duplicates": int((~unique).sum())}, "the corpus's plan")

    contenders = [Contender("`encode`", {"encode": encode(corpus, lab.gpt2(), *budget)})]
    for step, options in steps.items():
        command = cli("select", cache, *options, "--cache-dir", "views", *budget)
        contenders.append(Contender(f"`{options[0]}`", {step: command}, check=has_planted(step)))
    job = lab.job("datatrove", "pipelines.datatrove_duplicates", corpus=corpus)
    contenders.append(Contender("datatrove", {"dedup": job}, once=True, check=finds_duplicates))
    rows = compete(lab, contenders, [corpus, cache.parent])
    encoded, where, dedup, overlap, datatrove = rows
    view = lab.run(cli("select", cache, *steps["where"])).output.strip()
    loaders = [
        Contender(f"Loader on {name}", {"load": lab.job(OURS, "library.loader", cache=path)})
        for name, path in (("a view", view), ("a cache", cache))
    ]
    on_view, on_cache = compete(lab, loaders, [cache.parent])
    size = where.output["disk_bytes"] / where.output["documents"]
    targets = [
        time_ratio(where, encoded, 0.1),
        time_ratio(dedup, encoded, 0.333),
        time_ratio(dedup, datatrove, 1),
        time_ratio(overlap, encoded, 1),
        Target(
            "highest peak ÷ budget",
            max(row.peak_bytes for row in (with_column, *rows[:4])) / _BUDGET,
            1,
        ),
        Target("a view's bytes ÷ its documents", size, 16),
        time_ratio(on_view, on_cache, 1.25),
    ]
    return Outcome([with_column, *rows, on_view, on_cache], targets)


def write_study(lab: Lab, english: Path, *, count: int) -> Path:
    """A folder with a corpus of `count` documents, a benchmark, and what each step must keep."""
    count = min(count, int(1000 * (lab.data.megabytes or count)))
    folder = lab.data.folder / f"study-{count}"
    if not folder.exists():
        text = "".join(islice(documents(english), _PAGES_USED))
        with scratch_folder(lab.scratch / "study") as draft:
            items = _write_benchmark(text, count // _DOCUMENTS_FOR_AN_ITEM, draft)
            _write_corpus(text, items, count, draft)
            draft.rename(folder)
    return folder


def _write_benchmark(text: str, count: int, folder: Path) -> list[str]:
    """Its words come at random, so that it shares no run with the corpus. Gives the questions."""
    chance, words = random.Random(0), re.findall(r"\b[a-z]{1,12}\b", text)
    rare, questions = sorted(set(words)), []
    with (folder / "benchmark.jsonl").open("w") as file:
        for number in range(count):
            if number % 10:
                question = chance.choices(words, k=_QUESTION_WORDS)
            else:
                question = [
                    *chance.choices(words, k=_SHORT_QUESTION_WORDS - 3),
                    *chance.sample(rare, 3),
                ]
            questions.append(f"{' '.join(question).capitalize()}?")
            answer = " ".join(chance.choices(words, k=_ANSWER_WORDS))
            file.write(json.dumps({"question": questions[-1], "answer": answer}) + "\n")
    return questions


def _write_corpus(text: str, questions: list[str], count: int, folder: Path) -> None:
    chance = np.random.default_rng(0)
    scores = (5 * chance.random(count)).round(6)
    starts = chance.integers(len(text) - _PASSAGE_CHARACTERS, size=(count, _PASSAGES))
    planted = np.where(
        chance.random(count) < _PLANTED, chance.integers(len(questions), size=count), -1
    )
    originals = np.arange(count)
    for number in np.flatnonzero(chance.random(count) < _DUPLICATES):
        originals[number] = originals[chance.integers(number + 1)]
    (folder / "corpus").mkdir()
    for shard, numbers in enumerate(np.array_split(np.arange(count), _SHARDS)):
        with (folder / "corpus" / f"{shard}.jsonl").open("w", encoding="utf-8") as file:
            for original, score in zip(
                originals[numbers].tolist(), scores[numbers].tolist(), strict=True
            ):
                parts = [text[at : at + _PASSAGE_CHARACTERS] for at in starts[original].tolist()]
                if (item := planted[original]) >= 0:
                    parts.insert(_PASSAGES // 2, questions[item])
                record = {"text": f"{original}\n{''.join(parts)}", "score": score}
                file.write(json.dumps(record, ensure_ascii=False) + "\n")
    np.savez(
        folder / "plan.npz",
        scores=scores,
        where=scores >= _THRESHOLD,
        dedup=originals == np.arange(count),
        overlap=planted[originals] < 0,
    )
