"""Checks that the outputs of `--shard I/N` that are used together make up whole corpora."""

from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable
from typing import NamedTuple

from mmbpe.errors import Error
from mmbpe.runtime.sizes import counted

_MISSING_SHOWN = 10


class Shard(NamedTuple):
    """A store or a cache that holds one share of a corpus."""

    name: str
    job: str | None  # equal for the shards of one corpus; two streams may have the same
    number: int
    out_of: int
    content: Hashable  # the same share of a job with the same content is a repeat


def refuse_repeated_shards(shards: Iterable[Shard]) -> None:
    seen = set()
    for shard in shards:
        if (mark := shard._replace(name="")) in seen:
            raise Error(
                f"Shard {shard.number}/{shard.out_of} is repeated ({shard.name}). "
                "Give each shard once."
            )
        seen.add(mark)


def refuse_missing_shards(shards: Iterable[Shard], remedy: str, *, equally_often: bool) -> None:
    """Two streams look like one job, of which `equally_often` wants each shard twice."""
    jobs: defaultdict[tuple[str | None, int], list[Shard]] = defaultdict(list)
    for shard in shards:
        jobs[shard.job, shard.out_of].append(shard)
    for (_, count), given in jobs.items():
        times = Counter(shard.number for shard in given)
        wanted = max(times.values()) if equally_often else 1
        if missing := [f"{number}/{count}" for number in range(count) if times[number] < wanted]:
            more = " and more" if missing[_MISSING_SHOWN:] else ""
            raise Error(
                f"Beside {given[0].name}, you are missing {counted(len(missing), 'shard')} of one "
                f"corpus: {', '.join(missing[:_MISSING_SHOWN])}{more}. {remedy}"
            )
