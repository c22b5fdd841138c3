"""mmbpe against itself: other patterns, worker counts and input formats, and its start-up."""

import sys
from pathlib import Path

from bench.cases.case import encode, ingest, time_ratio, within_budget
from bench.cases.checks import SAMPLE_DOCUMENTS, same_cache, same_stores
from bench.contest import Contender, compete
from bench.jobs.common import SEPARATOR
from bench.lab import Command, Lab, cli
from bench.results import Outcome, Target
from mmbpe.pretokenize.presets import stages_of

_PATTERNS = {
    "gpt2": "gpt2",
    "cl100k": "cl100k",
    "o200k": "o200k",
    "own regex": r" ?\p{Lu}?\p{Ll}+| ?\p{L}+|\p{N}{1,2}| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+",
}
_ROW_GROUP_BUDGET = 256
_HEAVY_MODULES = ("numpy", "pyarrow")
_HELP_THEN_MODULES = """
import json, runpy, sys
sys.argv = ["mmbpe", "--help"]
try:
    runpy.run_module("mmbpe", run_name="__main__")
finally:
    print(json.dumps(sorted(sys.modules)))
"""


def patterns(lab: Lab, corpus: Path) -> Outcome:
    ingests, encodes = [], []
    for name, pattern in _PATTERNS.items():
        ingests.append(
            Contender(
                f"ingest, {name}",
                {"ingest": ingest(corpus, pattern=pattern)},
                check=same_stores(lab),
            )
        )
        (regex,) = stages_of(pattern)
        expected = lab.expected_ids(corpus, limit=SAMPLE_DOCUMENTS, pattern=regex)
        options = ["--pattern", pattern, "--eos-token", SEPARATOR]
        encodes.append(
            Contender(
                f"encode, {name}",
                {"encode": encode(corpus, lab.gpt2() / "vocab.json", *options)},
                check=same_cache(lab, expected, SAMPLE_DOCUMENTS),
            )
        )
    outcome = Outcome()
    for contenders in (ingests, encodes):
        gpt2, *others = rows = compete(lab, contenders, [corpus])
        outcome.rows += rows
        outcome.targets += [time_ratio(row, gpt2, 1.3) for row in others]
    return outcome


def workers(lab: Lab, corpus: Path) -> Outcome:
    jobs = {
        "ingest": (ingest(corpus), same_stores(lab)),
        "encode": (encode(corpus, lab.gpt2()), same_cache(lab, lab.expected_ids(corpus))),
    }
    outcome = Outcome()
    for job, (command, check) in jobs.items():
        contenders = [
            Contender(f"{job} --workers {n}", {job: [*command, "--workers", n]}, check=check)
            for n in ("1", "2")
        ]
        twice = _twice_at_once([*command, "--workers", "1"])
        contenders.append(Contender(f"{job} --workers 1, twice at once", {job: twice}))
        one, two, both = rows = compete(lab, contenders, [corpus])
        both.note = f"only timed: two cores do {2 * one.seconds / both.seconds:.2f} times the work"
        outcome.rows += rows
        outcome.targets.append(time_ratio(one, two, 1.7, at_least=True))
    return outcome


def _twice_at_once(command: Command) -> Command:
    """Two runs that share nothing, to show what the machine's second core is worth."""
    script = 'mkdir a b; (cd a && "$@") & (cd b && "$@") && wait $!'
    return ["sh", "-c", script, "sh", *command]


def formats(lab: Lab, text: Path, jsonl: Path, parquet: Path, one_group: Path) -> Outcome:
    import pyarrow.parquet as pq

    check = same_stores(lab)
    files = {"text": text, "JSON Lines": jsonl, "Parquet": parquet}
    contenders = [Contender(n, {"ingest": ingest(file)}, check=check) for n, file in files.items()]
    bounded = ingest(one_group, "--memory", f"{_ROW_GROUP_BUDGET}M")
    group_size = pq.read_metadata(one_group).row_group(0).total_byte_size
    name = f"Parquet, one row group of {group_size >> 20} MiB"
    contenders.append(Contender(name, {"ingest": bounded}, once=True, check=check))
    plain, *others, large = rows = compete(lab, contenders, [*files.values(), one_group])
    targets = [time_ratio(row, plain, 1.5) for row in others]
    return Outcome(rows, [*targets, within_budget(large, _ROW_GROUP_BUDGET)])


def start_up(lab: Lab) -> Outcome:
    rows = compete(lab, [Contender("mmbpe --help", {"help": cli("--help")})], [])
    modules = lab.run([sys.executable, "-c", _HELP_THEN_MODULES]).output.splitlines()[-1]
    heavy = [name for name in _HEAVY_MODULES if f'"{name}"' in modules]
    rows[0].note = f"imports {' and '.join(heavy) or 'neither numpy nor pyarrow'}"
    return Outcome(rows, [Target("imports of numpy and pyarrow", len(heavy), 0)])
