"""Training from a stand-in for S3 that adds 20 ms to each request, against litData."""

import subprocess
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from bench.cases.case import encode
from bench.cases.checks import require_equal
from bench.contest import Contender, compete
from bench.environments import OURS
from bench.jobs.bucket import BLOCK_SIZE
from bench.lab import Lab, cli
from bench.report.tables import duration, memory
from bench.results import Outcome, Row, Target

PEER = "litdata"
_DELAY = 0.02


def training(lab: Lab, corpus: Path) -> Outcome:
    cache = lab.scratch / lab.run(encode(corpus, lab.gpt2())).output.strip()
    (bucket := lab.scratch / "buckets" / "bucket").mkdir(parents=True)
    lab.run(cli("export", cache, "--format", "nanogpt", "-o", ids := lab.scratch / "ids.bin"))
    lab.run(lab.job(PEER, "bucket.write_chunks", tokens=ids, folder=bucket / PEER))
    ways = {OURS: None, f"{OURS}, packed": "documents"}
    # These also count the packed rows, so the export has that count.
    expected = {
        packing: lab.ask(lab.job(OURS, "bucket.digest", cache=cache, url="", packing=packing))
        for packing in ways.values()
    }
    lab.run(cli("export", cache, "--format", "mmbpe", "-o", bucket / OURS))
    with _serving(lab, bucket.parent) as url:
        for packing, local in expected.items():
            job = lab.job(OURS, "bucket.digest", cache=_address(OURS), url=url, packing=packing)
            require_equal(lab.ask(job), local, "the local cache")

        def contender(name: str, **way: object) -> Contender:
            tool = name.partition(",")[0]
            given = {"tool": tool, "address": _address(tool), "url": url, **way}
            steps = {step: lab.job(tool, f"bucket.{step}", **given) for step in ("epoch", "resume")}
            return Contender(name, steps, is_peer=tool == PEER, once=name != tool)

        contenders = [contender(name, packing=packing) for name, packing in ways.items()]
        contenders += [contender(PEER), contender(f"{PEER}, 2 workers", num_workers=2)]
        rows = compete(lab, contenders, [bucket])
    for row in rows:
        row.figures = "" if row.error else _figures(row)
    blocks = rows[0]
    speed = blocks.output["tokens"] / blocks.seconds
    targets = [
        Target(f"a million ÷ tokens a second, in blocks of {BLOCK_SIZE:,}", 1e6 / speed, 1),
        Target("bytes fetched ÷ bytes used", blocks.output["fetched_over_used"], 2),
    ]
    return Outcome(rows, targets)


def _address(tool: str) -> str:
    return f"s3://bucket/{tool}"


def _figures(row: Row) -> str:
    found = row.output
    return (
        f"{found['tokens'] / row.seconds / 1e6:.1f} million tokens a second, "
        f"{found['fetched_over_used']:.2f} bytes fetched for each used, "
        f"{found['requests_a_row']:.2f} requests a row, {memory(found['disk_bytes'])} of disk, "
        f"first batch after a resume in {duration(found['first_batch_seconds'])}"
    )


@contextmanager
def _serving(lab: Lab, folder: Path) -> Iterator[str]:
    command = lab.job(OURS, "bucket_server.serve", folder=folder, delay=_DELAY)
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
        try:
            assert server.stdout is not None
            yield server.stdout.readline().strip()
        finally:
            server.kill()
