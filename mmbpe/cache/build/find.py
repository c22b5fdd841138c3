"""What one call of `encode` asks for, and the search for a cache that already holds it."""

import logging
import os
import tempfile
from contextlib import AbstractContextManager
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path

from mmbpe.cache.build import migration
from mmbpe.cache.build.assembly import Content
from mmbpe.cache.build.encoding import Encoding
from mmbpe.cache.build.encoding_work import least_table_memory
from mmbpe.cache.build.memos import Memo, memorize, recall
from mmbpe.cache.build.migration import Reread, Rereader
from mmbpe.cache.build.special_counts import SpecialCounts
from mmbpe.cache.info import is_cache
from mmbpe.cache.layout import FORMAT, KeyFolder
from mmbpe.cache.manifest import Manifest
from mmbpe.cache.read.token_cache import TokenCache, manifest_of
from mmbpe.chat import process
from mmbpe.chat.reading import note_chats
from mmbpe.corpus.account import Account
from mmbpe.corpus.audit import refuse_if_amiss
from mmbpe.corpus.corpus import Corpus, Survey
from mmbpe.corpus.memory import SPARE_BYTES
from mmbpe.corpus.plan import BYTES_TO_OPEN, fewest_tasks
from mmbpe.errors import warn
from mmbpe.jobs.journal import Journal
from mmbpe.jobs.run import Job, in_chunks, start_job
from mmbpe.pretokenize.cuts import Cutter
from mmbpe.pretokenize.normalizers import suits_large_batches
from mmbpe.runtime import budget
from mmbpe.runtime.budget import Needs, RunOptions
from mmbpe.runtime.integrity import Damaged, Json, json_checksum
from mmbpe.runtime.sizes import MIB, counted, format_size
from mmbpe.tokenizer.encoder import encoder_memory, with_shared_tables
from mmbpe.tokenizer.token_bounds import cutter_of
from mmbpe.version import VERSION

_DRIVER_MEMORY = 24 * MIB  # the journal's mapped pages and a block of pieces
_BYTES_OF_A_RUN = 1792  # with its segment; a stream that is found again has two manifests
_MANY_FILES = 4096
_LIBRARY_BYTES = 16 * MIB  # the code of Python, numpy and the kernels, which is mapped only once
_BYTES_WORTH_A_WORKER = 8 * MIB

log = logging.getLogger(__name__)


@dataclass(kw_only=True)
class CacheFinder:
    corpus: Corpus
    encoding: Encoding
    running: RunOptions
    folder: KeyFolder
    reread: Json = field(default_factory=dict)  # in place of fields of an older cache's manifest
    _damage_reported: set[str] = field(default_factory=set)

    def recalled(self) -> TokenCache | None:
        """By the files' versions, with no read of them."""
        if self.corpus.has_stream or (found := recall(self.folder, self.memo)) is None:
            return None
        self.reread = found.read
        return self.found(found.cache)

    def memorize(self, cache: TokenCache) -> None:
        if not self.corpus.has_stream:
            memorize(self.folder, self.memo, Memo(cache.path, self.reread))

    def found_by_reading(self, shard: Json | None) -> TokenCache | None:
        """With no write to the cache folder."""
        with (
            tempfile.TemporaryDirectory(prefix="mmbpe-") as scratch,
            Journal(Path(scratch), FORMAT).in_use() as journal,
            self.started(journal, Path(scratch)) as job,
        ):
            job.hash_likely_duplicates(everything=True)
            return self.found_by_content(job, shard, may_read=True)

    def found_as_chosen(self) -> TokenCache | None:
        """One that an earlier release built with no --column, by choosing the one now given."""
        options = self.corpus.options
        if self.corpus.has_stream or not (shards := migration.chose(self.folder, options)):
            return None
        former = replace(self, corpus=self.corpus.under(migration.presuming(options)))
        cache = next(filter(None, map(former.found_by_reading, shards)), None)
        self.reread = former.reread
        return cache

    def found_by_content(
        self, job: Job, shard: Json | None, *, may_read: bool = False
    ) -> TokenCache | None:
        """Unless `may_read`, None as soon as a piece is new for certain."""
        content, streamed = self.content(shard), Reread()
        rereader = Rereader(self.encoding, self.cutter, self.corpus.options.on_error)
        for chunk in in_chunks(job.pieces):
            with job.journal.opened():
                for piece in chunk:
                    if (digest := job.journal.digest(piece)) is None and not may_read:
                        return None
                    content.add(digest or piece.digest())
                    if self.corpus.has_stream:  # which does not pass again
                        streamed.add(rereader([piece]))
                    piece.source.discard()
        self.reread = {}
        if (cache := self.opened(migration.latest(self.folder, content.identity()))) is None:
            return None
        if manifest_of(cache).is_older:
            if self.encoding.chat:  # only encoding them tells what chats give
                return None
            again = streamed if self.corpus.has_stream else rereader.read_all(job)
            if not migration.holds(cache, again.account, self.encoding):
                return None
            self.reread = migration.fields_of(again.account, again.special)
        return self._reported(cache)

    def found(self, path: Path) -> TokenCache | None:
        return None if (cache := self.opened(path)) is None else self._reported(cache)

    def _reported(self, cache: TokenCache) -> TokenCache:
        """With the stops and the warnings that building it gave."""
        manifest = replace(manifest_of(cache), **self.reread)
        read = manifest.account
        refuse_if_amiss(read, self.corpus.options.on_error)
        if read.skipped:
            warn(f"Skipped {counted(read.skipped, 'bad record')} when this cache was built.")
        listed = self.corpus.sources.account
        replace(
            read, skipped=0, columns=[], passed_over=0, doubts=read.doubts | listed.doubts
        ).report()
        replace(listed, doubts={}).report()
        self.report(read, SpecialCounts(**manifest.special_tokens or {}), manifest.dropped_bytes)
        log.info("Found the cache: %s.", contents_of(cache))
        return cache

    def report(self, read: Account, special: SpecialCounts, dropped_bytes: int) -> None:
        if self.encoding.chat is None:
            note_chats([*read.columns, *self.corpus.options.columns])
        special.report(read.documents, is_settled=self.encoding.is_settled)
        self.encoding.model.warn_of_uncovered(dropped_bytes)

    def opened(self, path: Path) -> TokenCache | None:
        """The cache at `path`, if it is there and sound."""
        if not is_cache(path):
            return None
        try:
            manifest = Manifest.read(path)
            manifest.check_for_use(path, thoroughly=True)
        except Damaged as damage:
            if not self.is_writable:
                raise
            self.report_damage(damage)
            return None
        return TokenCache(path, manifest)

    def report_damage(self, damage: Damaged) -> None:
        if damage.fault not in self._damage_reported:
            self._damage_reported.add(damage.fault)
            warn(f"{damage.fault} What it held is made again.")

    def started(
        self, journal: Journal, scratch: Path, *, one_pass: bool = False
    ) -> AbstractContextManager[Job]:
        # A shard holds whole documents, and a conversation is never cut.
        cutter = None if self.corpus.options.share or self.encoding.chat else self.cutter
        inputs = (self.corpus, self._survey, self.running)
        return start_job(
            *inputs, journal, scratch, cutter, _BYTES_WORTH_A_WORKER, one_pass=one_pass
        )

    def claim_runs(self, runs: int | None = None) -> None:
        """They are held once the workers have ended. By default, as many as are to be expected."""
        survey = self._survey
        runs = fewest_tasks(survey.files, survey.bytes or 0) if runs is None else runs
        reason = f"for a cache of {counted(runs, 'run')}"
        needs = Needs(driver=survey.needs.driver, tables=runs * _BYTES_OF_A_RUN, reason=reason)
        if budget.PROCESS_BYTES + needs.total > budget.budget_of(self.running):
            raise budget.too_small(self.running, needs)

    @property
    def is_worth_hashing(self) -> bool:
        """To hash a tiny file and look for its like takes longer than to encode it again."""
        files, size = self._survey.files, self._survey.bytes
        are_tiny = size is not None and files >= max(size // BYTES_TO_OPEN, _MANY_FILES)
        return not are_tiny or bool(self.encoding.chat or self.shard)

    def content(self, shard: Json | None) -> Content:
        """A shard is known by its job too, since equal shares of two jobs are not the same."""
        return Content(json_checksum([self.settings, shard]))

    @property
    def is_writable(self) -> bool:
        return not self.folder.root.is_dir() or os.access(self.folder.root, os.W_OK)

    @cached_property
    def settings(self) -> str:
        return json_checksum([self.encoding.checksum, self.corpus.options.to_json()])

    @cached_property
    def likeness(self) -> str:
        """Builds that may make the same cache have the same, and take turns."""
        return json_checksum([self.settings, self.corpus.stamps.of_sizes])

    @cached_property
    def shard(self) -> Json | None:
        if (share := self.corpus.options.share) is None:
            return None
        job = None if self.corpus.has_stream else self._survey.identity
        return {"index": share[0], "count": share[1], "job": job}

    @cached_property
    def cutter(self) -> Cutter:
        return cutter_of(self.encoding.model)

    @cached_property
    def memo(self) -> str:
        """Another release may read the same bytes as other documents."""
        splits = self.corpus.options.splits  # which a tar's members go by
        return json_checksum([VERSION, self.settings, splits, self.corpus.stamps.of_versions])

    @cached_property
    def _survey(self) -> Survey:
        model = self.encoding.model
        copied, tables = encoder_memory(model), least_table_memory(model)
        tables += process.MEMORY if self.encoding.chat else 0
        needs = Needs(
            driver=_DRIVER_MEMORY + copied,
            tables=tables,
            spare=SPARE_BYTES * suits_large_batches(model.rules),
            copied=copied,
            shared=_LIBRARY_BYTES,
            inherited=(with_shared_tables(model),),
        )
        return self.corpus.survey(self.running, needs)


def contents_of(cache: TokenCache) -> str:
    size = format_size(manifest_of(cache).disk_bytes)
    return f"{counted(len(cache), 'document')}, {counted(len(cache.tokens), 'token')}, {size}"
