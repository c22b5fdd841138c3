"""Tells whether a cache of an earlier release holds what `encode` would build today.

Those releases misread some files and doubled some tokens, and a cache's name does not show it. So
its inputs are read once more, without being encoded. One that differs stays, beside the right one.
"""

import logging
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np

from mmbpe.cache.build.encoding import Encoding
from mmbpe.cache.build.special_counts import RunningCounts, SpecialCounter, SpecialCounts
from mmbpe.cache.export.chunks import chunks_of, spans
from mmbpe.cache.info import is_cache
from mmbpe.cache.layout import KeyFolder
from mmbpe.cache.manifest import Manifest
from mmbpe.cache.read.token_cache import TokenCache, manifest_of, runs_of
from mmbpe.corpus.account import Account
from mmbpe.corpus.audit import Audit
from mmbpe.corpus.columns import quoted
from mmbpe.corpus.cutting import CutFinder
from mmbpe.corpus.options import ReadOptions
from mmbpe.corpus.piece import Piece, PieceReader
from mmbpe.errors import Error
from mmbpe.jobs.run import Job, in_chunks
from mmbpe.runtime.integrity import Json, json_checksum

_BYTES_PER_TOKEN = 4  # roughly

log = logging.getLogger(__name__)


def revised(identity: str) -> str:
    """For a cache whose ids are not those that an earlier release gave to `identity`.

    Loader states know a cache by it, so it is used even where no such older cache is at hand.
    """
    return json_checksum([identity, "revised in 0.3"])


def latest(folder: KeyFolder, identity: str) -> Path:
    """Where the newest cache of some content lies, if there is one."""
    names = (
        revised(identity),
        json_checksum([identity, "read again"]),
        identity,
    )  # 0.2's is second
    return next(filter(is_cache, map(folder.cache_path, names)), folder.cache_path(identity))


def holds(
    cache: TokenCache, read: Account, encoding: Encoding, built: TokenCache | None = None
) -> bool:
    """Chats have to be encoded again, and are compared with what was `built`."""
    old = manifest_of(cache).account
    if encoding.chat:
        is_same = built is not None and _are_equal(cache, built)
    else:
        is_same = (old.documents, old.bytes, old.skipped) == (
            read.documents,
            read.bytes,
            read.skipped,
        )
        is_same = is_same and not (encoding.may_double and _has_doubled(cache))
    if is_same:
        return True
    log.info("%s is not used: an earlier release gave these inputs other ids.", cache.path)
    return False


def _are_equal(first: TokenCache, second: TokenCache) -> bool:
    if (len(first), len(first.tokens)) != (len(second), len(second.tokens)):
        return False
    one, other = runs_of(first), runs_of(second)
    return all(
        np.array_equal(one.document_bounds(*span), other.document_bounds(*span))
        for span in spans(0, len(first))
    ) and all(
        np.array_equal(one.ids(*span), other.ids(*span))
        and np.array_equal(one.mask(*span), other.mask(*span))
        for span in spans(0, len(first.tokens))
    )


def first_day(folder: KeyFolder) -> str | None:
    """The date that the template wrote into the caches that are there."""
    for path in sorted(folder.root.glob(f"{folder.name}-*")):
        with suppress(Error):
            return (Manifest.read(path).chat or {}).get("date")
    return None


def fields_of(read: Account, special: SpecialCounts) -> Json:
    """What an older manifest lacks."""
    return {"statistics": read.to_json(), "special_tokens": special.to_json()}


def chose(folder: KeyFolder, options: ReadOptions) -> list[Json | None]:
    """The `shard` of each older cache that has these options, but chose this --column by itself."""
    shards: list[Json | None] = []
    for path in folder.root.glob(f"{folder.name}-*") if len(options.columns) == 1 else ():
        with suppress(Error):
            old = Manifest.read(path)
            is_alike = old.is_older and old.reading == presuming(options).to_json()
            if (
                is_alike
                and old.account.columns == [quoted(options.columns)]
                and old.shard not in shards
            ):
                shards.append(old.shard)
    return shards


def presuming(options: ReadOptions) -> ReadOptions:
    return replace(options, column=(), presumed_column=options.columns[0])


@dataclass
class Reread:
    account: Account = field(default_factory=Account)
    special: SpecialCounts = field(default_factory=SpecialCounts)
    ended: int = 0  # documents
    accounts: list[Json] = field(default_factory=list)  # by piece

    def add(self, later: "Reread") -> None:
        self.account.add(later.account)
        self.special.add(later.special, self.ended)
        self.ended += later.ended


@dataclass
class Rereader:
    encoding: Encoding
    cutter: CutFinder
    on_error: str | None

    def __call__(self, pieces: Sequence[Piece]) -> Reread:
        counter, read = SpecialCounter(self.encoding.model), PieceReader(pieces, self.cutter)
        whole = Reread(accounts=read.accounts)
        for batch in read:
            for counts in counter.count(batch, np.zeros(batch.size, int)).values():
                whole.special.add(counts, whole.ended)
            whole.ended += batch.size - batch.unfinished
        for account in read.accounts:
            whole.account.add(account)
        return whole

    def read_all(self, job: Job) -> Reread:
        whole, so_far, audit = Reread(), RunningCounts(), Audit(self.on_error)
        finished, following = {}, 0
        with job.progress("Checking"):
            for (number, pieces), part in job.pool.map(
                self._task, enumerate(in_chunks(job.pieces))
            ):
                for piece, account in zip(pieces, part.accounts, strict=True):
                    audit.enter(piece, account)
                finished[number] = part
                while following in finished:
                    whole.add(finished.pop(following))
                    following += 1
                so_far.add(part.special, part.account.bytes // _BYTES_PER_TOKEN, part.ended)
                if not self.encoding.is_settled:
                    so_far.stop_if_most()
        whole.account = audit.close()
        return whole

    def _task(self, numbered: tuple[int, list[Piece]]) -> Reread:
        return self(numbered[1])


def _has_doubled(cache: TokenCache) -> bool:
    """Whether a document begins with two start tokens or ends with two end tokens."""
    manifest, total = manifest_of(cache), len(cache.tokens)
    begun = 0  # where the next document to end began
    for start, stop, ends, _ in chunks_of(cache):
        bounds = np.r_[begun, start + ends]
        begun, has_two = int(bounds[-1]), np.diff(bounds) > 1
        firsts = np.r_[bounds[:-1][has_two], [begun] * (begun < stop)]  # that one goes on
        low = max(start - 1, 0)
        ids = runs_of(cache).ids(low, min(stop + 1, total))
        pairs = low + np.flatnonzero(ids[:-1] == ids[1:])
        for is_added, id_, places in (
            (manifest.add_bos, manifest.bos_id, firsts),
            (manifest.add_eos, manifest.eos_id, bounds[1:][has_two] - 2),
        ):
            if is_added and np.isin(pairs[ids[pairs - low] == id_], places).any():
                return True
    return False
