"""Reading from a bucket, beside downloading first. The bucket is moto's, on loopback."""

import io
import json
import os
from collections.abc import Iterator
from itertools import islice
from pathlib import Path

from bench.cases.case import ingest, time_ratio, within_budget
from bench.cases.checks import same_stores
from bench.contest import Check, Contender, compete
from bench.environments import OURS
from bench.lab import Command, Lab
from bench.results import Outcome, Row, Target
from bench.servers import DUMMY_KEYS, Answer, Request, moto_bucket

_MEBIBYTES = 512
_BUDGET = ("--memory", f"{_MEBIBYTES}M")
_FILES = 8
_ROWS_IN_A_GROUP = 1000
_LATENCY = 0.02  # seconds, before each answer
_DROPPED_AFTER = 3 << 20  # bytes of each answer
_MOST_FETCHED = 1.25


def bucket(lab: Lab, jsonl: Path) -> Outcome:
    os.environ["AWS_EC2_METADATA_DISABLED"] = "true"
    same_counts, outcome = same_stores(lab), Outcome()
    fetched: dict[str, int] = {}
    with moto_bucket("corpus") as (server, put):
        sizes = {".jsonl.zst": 0, ".parquet": 0}
        for number, extension, data in _files(jsonl):
            put(f"{extension[1:]}/{number}{extension}", data)
            sizes[extension] += len(data)
        server.latency = _LATENCY
        options = {"endpoint_url": server.url, **DUMMY_KEYS}
        flags = [f"--storage-option={key}={value}" for key, value in options.items()]

        def noting_bytes(size: int) -> Check:
            def check(row: Row, folder: Path) -> None:
                same_counts(row, folder)
                fetched[row.name] = server.bytes_sent
                row.note += f"; fetched {server.bytes_sent / size:.3f} times the files"
                row.note += f" in {len(server.requests)} requests"
                server.forget()

            return check

        def run(size: int, steps: dict[str, dict[str, Command]], *, once: bool) -> list[Row]:
            server.forget()
            check = noting_bytes(size)
            each = [Contender(name, steps[name], once=once, check=check) for name in steps]
            return compete(lab, each, [])

        for extension, size in sizes.items():
            prefix = extension[1:]
            streamed = {"ingest": ingest(f"s3://corpus/{prefix}", *_BUDGET, *flags)}
            download = lab.job(OURS, "system.download", bucket="corpus", prefix=prefix, **options)
            copied = {"download": download, "ingest": ingest("downloaded", *_BUDGET)}
            both = {f"{prefix}, streamed": streamed, f"{prefix}, downloaded first": copied}
            server.meddle = lambda _, answer: answer
            ours, first = run(size, both, once=False)
            server.meddle = _dropping
            (dropped,) = run(size, {f"{prefix}, with dropped connections": streamed}, once=True)
            outcome.rows += [ours, first, dropped]
            outcome.targets += [time_ratio(ours, first, 1), within_budget(ours, _MEBIBYTES)]
            for row in (ours, dropped):
                share = fetched[row.name] / size
                outcome.targets.append(Target(f"{row.name}, fetched ÷ size", share, _MOST_FETCHED))
    return outcome


def _dropping(_request: Request, answer: Answer) -> Answer:
    return answer._replace(cut_after=_DROPPED_AFTER if len(answer.body) > _DROPPED_AFTER else None)


def _files(jsonl: Path) -> Iterator[tuple[int, str, bytes]]:
    """The lines, dealt out to a few files of each format."""
    import pyarrow as pa
    import pyarrow.parquet as pq
    import zstandard

    for number in range(_FILES):
        with jsonl.open("rb") as file:
            lines = list(islice(file, number, None, _FILES))
        yield number, ".jsonl.zst", zstandard.compress(b"".join(lines))
        table = pa.Table.from_pylist([*map(json.loads, lines)])
        pq.write_table(table, out := io.BytesIO(), row_group_size=_ROWS_IN_A_GROUP)
        yield number, ".parquet", out.getvalue()
