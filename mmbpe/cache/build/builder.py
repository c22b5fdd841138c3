"""One call of `encode`: it finds its cache, or builds it."""

import logging
import os
import tempfile
import time
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass, field, replace
from functools import cache as once
from functools import cached_property
from pathlib import Path

from mmbpe.cache.build import rereading
from mmbpe.cache.build.assembly import Assembly, Content
from mmbpe.cache.build.chat_reading import note_chats
from mmbpe.cache.build.doubling import has_doubled, identity_undoubled
from mmbpe.cache.build.encoding import Encoding
from mmbpe.cache.build.encoding_work import EncodeDocuments, least_table_memory
from mmbpe.cache.build.memos import Memo, memorize, recall
from mmbpe.cache.build.reusing import Reusing
from mmbpe.cache.build.special_counts import SpecialCounts
from mmbpe.cache.cache_info import is_cache
from mmbpe.cache.cache_layout import FORMAT, OWN_FILES, SOURCES, TOKEN_LENGTHS, KeyFolder
from mmbpe.cache.locks import building, clear_up_after, folder_locked, shared_journal
from mmbpe.cache.manifest import LENGTH, Manifest
from mmbpe.cache.read.token_cache import TokenCache, manifest_of
from mmbpe.corpus.corpus import Corpus, Survey
from mmbpe.corpus.read_options import ReadOptions
from mmbpe.corpus.statistics import ReadStatistics
from mmbpe.errors import Error, warn
from mmbpe.jobs.journal import Journal
from mmbpe.jobs.run import Job, in_chunks, start_job
from mmbpe.pretokenize.cuts import Cutter
from mmbpe.runtime.budget import Needs
from mmbpe.runtime.files import move, require_writable_folder, sync_file, sync_folder
from mmbpe.runtime.integrity import Damaged, Json, checksum, file_checksum, json_checksum
from mmbpe.runtime.run_options import RunOptions
from mmbpe.runtime.sizes import MIB, counted, format_size
from mmbpe.tokenizer.encoder import encoder_memory
from mmbpe.tokenizer.token_bounds import cutter_of
from mmbpe.tokenizer.tokenizer import Tokenizer
from mmbpe.version import VERSION

_DRIVER_MEMORY = 24 * MIB  # the journal's mapped pages, a chunk of pieces, the list of runs
_LIBRARY_BYTES = 16 * MIB  # the code of Python, numpy and the kernels, which is mapped only once
_BYTES_WORTH_A_WORKER = 8 * MIB

log = logging.getLogger(__name__)


@dataclass(kw_only=True)
class CacheBuilder:
    corpus: Corpus
    reading: ReadOptions
    tokenizer: Tokenizer
    encoding: Encoding
    running: RunOptions
    folder: KeyFolder
    input_names: list[str]
    tokenizer_name: str | None
    tokenizer_notes: list[str]  # for whoever builds a cache, and not for each who finds it
    _damage_reported: set[str] = field(default_factory=set)
    _reread: Json = field(default_factory=dict)  # in place of fields of an older cache's manifest

    def run(self) -> TokenCache:
        if self.encoding.chat:
            from mmbpe.chat.renderer import Renderer  # only now, for the sake of start-up

            encoding = self.encoding
            renderer = Renderer(self.encoding.chat, encoding.model, encoding.allow_special)
            renderer.warn_of_missing_tokens()
        stamps = self.corpus.stamps
        # Another release may read the same bytes as other documents, which only the digests show.
        memo = json_checksum([VERSION, self._settings, stamps.of_versions])
        twins = json_checksum([self._settings, stamps.of_sizes])
        if (cache := self._recalled(memo)) is not None:
            clear_up_after(self.folder, twins)
            return cache
        if not _is_writable(self.folder.root):
            return self._find_read_only()
        require_writable_folder(self.folder.root)
        # Two pipes are never known to carry the same text, and one may be what feeds the other.
        with building(
            self.folder, os.urandom(16).hex() if self.corpus.has_pipe else twins
        ) as scratch:
            if (cache := self._recalled(memo)) is not None:
                return cache  # built by the process that this one waited for
            cache = self._find_or_build(scratch)
            if not self.corpus.has_stream:
                memorize(self.folder, memo, Memo(cache.path, self._reread))
        return cache

    def _recalled(self, memo: str) -> TokenCache | None:
        if self.corpus.has_stream or (found := recall(self.folder, memo)) is None:
            return None
        self._reread = found.read
        return self._found(found.cache)

    def _find_read_only(self) -> TokenCache:
        with (
            tempfile.TemporaryDirectory(prefix="mmbpe-") as scratch,
            Journal(Path(scratch), FORMAT).in_use() as journal,
            self._started(journal, Path(scratch)) as job,
        ):
            job.hash_likely_twins(everything=True)
            if (cache := self._found(self._path_by_content(job, may_read=True))) is not None:
                return cache
        remedy = "Choose another --cache-dir."
        if self.encoding.chat and not self.encoding.is_settled:
            remedy += " A cache of chats that mmbpe 0.2 built is found with --no-allow-special."
        raise Error(
            f"{self.folder.root} has no cache of this input and cannot be written to. {remedy}"
        )

    def _find_or_build(self, scratch: Path) -> TokenCache:
        started, journal, is_shard = (
            time.monotonic(),
            shared_journal(self.folder),
            bool(self.reading.share),
        )
        with (
            journal.in_use(on_damage=_warn_of_lost_journal),
            (scratch / "waiting").open("w+b") as file,
        ):
            with journal.opened():
                # The journal knows nothing of the pieces of a cache that is older than itself.
                caches = self.folder.root.glob(f"{self.folder.name}-*")
                has_older = not all(journal.note(path.name) for path in caches)
                has_past = has_older or any(journal.outputs())
                self._keep_first_day(journal)
            assembly = Assembly(self._cache_settings, file, is_shard=is_shard)
            segments = self.folder.segments
            policy = Reusing(journal, segments, assembly, self.encoding, self._report_damage)
            with self._started(journal, scratch, one_pass=not has_past) as job:
                bytes_left = job.total_bytes
                if has_past:
                    job.hash_likely_twins(everything=has_older and not self.corpus.has_stream)
                if has_past and not self.corpus.has_stream:
                    if (cache := self._found(self._path_by_content(job))) is not None:
                        return cache
                    bytes_left = policy.bytes_left(job.pieces)
                job.run(self._work(scratch), policy, bytes_left)
            (draft := scratch / "cache").mkdir()
            assembly.finish(draft / SOURCES)
            self.corpus.report(assembly.statistics)
            self._note_chats(assembly.statistics)
            self._report_special(assembly.special, assembly.statistics)
            if not assembly.statistics.documents and not is_shard:
                raise self._no_document()
            cache = self._publish(assembly, draft, journal)
        self.encoding.model.warn_of_uncovered(assembly.dropped_bytes)
        for note in self.tokenizer_notes if policy.new_bytes else ():
            log.warning("%s", note)
        reused = assembly.statistics.bytes - policy.new_bytes
        log.info(
            "Encoded %s of text in %.1f s%s: %s.",
            format_size(policy.new_bytes),
            time.monotonic() - started,
            f" and reused {format_size(reused)}" if reused else "",
            _contents(cache),
        )
        return cache

    def _work(self, scratch: Path) -> EncodeDocuments:
        if self.encoding.chat is None:
            return EncodeDocuments(self._cutter, scratch, self.encoding)
        from mmbpe.cache.build.chat_work import EncodeChats

        return EncodeChats(None, scratch, self.encoding)

    def _keep_first_day(self, journal: Journal) -> None:
        """Pieces of many builds make up a cache, and a template must write one date in all."""
        if chat := self.encoding.chat:
            journal.write_note("today", today := journal.note("today") or chat.today)
            self.encoding = replace(self.encoding, chat=replace(chat, today=today))

    def _note_chats(self, read: ReadStatistics) -> None:
        if self.encoding.chat is None:
            note_chats([*read.columns, *self.reading.columns])

    def _report_special(self, counts: SpecialCounts | None, read: ReadStatistics) -> None:
        if counts is not None:
            counts.report(read.documents, is_settled=self.encoding.is_settled)

    def _path_by_content(self, job: Job, *, may_read: bool = False) -> Path | None:
        """Where the cache lies if it exists. None if it has to be built for certain."""
        content, streamed = Content(self._cache_settings), rereading.Reread()
        for chunk in in_chunks(job.pieces):
            with job.journal.opened():
                for piece in chunk:
                    if (digest := job.journal.digest(piece)) is None and not may_read:
                        return None
                    content.add(digest or piece.digest())
                    if self.corpus.has_stream:  # which does not pass again
                        streamed.add(self._rereader.read([piece]))
                    piece.source.discard()
        self._reread = {}
        if is_cache(path := self.folder.cache_path(identity_undoubled(content.identity()))):
            return path
        # In chats, only the parser knows which fields count, so they are encoded again.
        may_count = not self.encoding.is_settled and not self.encoding.chat

        @once
        def read() -> rereading.Reread:
            if self.corpus.has_stream:
                return streamed
            return self._rereader.read_all(job, may_stop=may_count)

        path = self.folder.cache_path(self._identity(content, lambda: read().statistics))
        if (cache := self._opened(path)) is not None and manifest_of(cache).special_tokens is None:
            if self.encoding.may_double and has_doubled(cache):
                log.info("%s has doubled start or end tokens, and is not used.", path)
                return None
            if may_count:
                self._reread["special_tokens"] = read().special.to_json()
        return path

    def _identity(self, content: Content, read: Callable[[], ReadStatistics]) -> str:
        """That of the content, unless a cache of version 1 has it and holds other documents."""
        identity = content.identity()
        if is_cache(self.folder.cache_path(beside := rereading.identity_beside(identity))):
            return beside
        cache = self._opened(self.folder.cache_path(identity))
        if cache is None or manifest_of(cache).sources:
            return identity
        if not rereading.agrees(manifest_of(cache), statistics := read()):
            return beside
        self._reread["statistics"] = statistics.to_brief_json()
        return identity

    def _no_document(self) -> Error:
        root, remedy = self.folder.root, "Check the inputs and the options that select from them."
        paths = (Path(os.path.expanduser(name)).resolve() for name in self.corpus.inputs)
        if any(path.is_relative_to(root) and not path.is_file() for path in paths):
            remedy = f"The cache folder {root} is never read as input. Choose another --cache-dir."
        return Error(f"There is no document in {', '.join(self.input_names)}. {remedy}")

    def _started(
        self, journal: Journal, scratch: Path, *, one_pass: bool = False
    ) -> AbstractContextManager[Job]:
        # A shard holds whole documents, and a conversation is never cut.
        cutter = None if self.reading.share or self.encoding.chat else self._cutter
        inputs = (self.corpus, self._survey, self.running)
        return start_job(
            *inputs, journal, scratch, cutter, _BYTES_WORTH_A_WORKER, one_pass=one_pass
        )

    def _publish(self, assembly: Assembly, draft: Path, journal: Journal) -> TokenCache:
        """Give the cache its folder, which appears whole or not at all, even in a power cut."""
        encoding = self.encoding
        lengths = self.tokenizer.token_byte_lengths.astype(LENGTH).tobytes()
        sources = draft / SOURCES
        self._reread, plain = {}, assembly.content.identity()
        special = None if assembly.special is None else assembly.special.to_json()
        if assembly.is_undoubled:
            identity = identity_undoubled(plain)
        elif (identity := self._identity(assembly.content, lambda: assembly.statistics)) != plain:
            old = self.folder.cache_path(plain)
            log.info("An earlier release misread these inputs for %s, which is not used.", old)
        manifest = Manifest(
            identity=identity,
            encoding_key=self.folder.name,
            fingerprint=encoding.fingerprint,
            tokenizer=self.tokenizer_name,
            vocab_size=encoding.model.vocab_size,
            bos_id=encoding.bos_id,
            eos_id=encoding.eos_id,
            add_bos=encoding.add_bos,
            add_eos=encoding.add_eos,
            allow_special=encoding.allowed_json,
            special_tokens=special,
            compressed=encoding.compress,
            chat=encoding.chat.to_json() if encoding.chat else None,
            inputs=self.input_names,
            reading=self.reading.to_json(),
            shard=self._shard,
            statistics=assembly.statistics.to_json(),
            dropped_bytes=assembly.dropped_bytes,
            token_lengths_checksum=checksum(lengths),
            sources={"size": sources.stat().st_size, "checksum": file_checksum(sources)}
            | assembly.notes,
            runs=assembly.runs,
        )
        (draft / TOKEN_LENGTHS).write_bytes(lengths)
        manifest.write(draft)
        segments = [segment.path_in(self.folder.segments) for segment in manifest.segments]
        for file in (*segments, *draft.iterdir()):
            sync_file(file)
        for folder in (*{file.parent for file in segments}, draft):
            sync_folder(folder)
        path = self.folder.cache_path(manifest.identity)
        with folder_locked(self.folder.root):
            if (cache := self._opened(path)) is not None:
                if manifest_of(cache).special_tokens is None:
                    self._reread["special_tokens"] = special
                return cache
            with journal.opened():
                journal.write_note(path.name, True)
            if path.exists():
                for name in reversed(OWN_FILES):
                    move(draft / name, path / name)
                sync_folder(path)
            else:
                move(draft, path)
        sync_folder(self.folder.root)
        return TokenCache(path, manifest)

    def _found(self, path: Path | None) -> TokenCache | None:
        """The cache at `path`, with the warnings that building it gave."""
        cache = None if path is None else self._opened(path)
        if cache is None:
            return None
        manifest = replace(manifest_of(cache), **self._reread)
        if (special := manifest.special_tokens) is None and not self.encoding.is_settled:
            return None
        read = ReadStatistics.from_json(manifest.statistics)
        if read.skipped:
            warn(f"Skipped {counted(read.skipped, 'bad record')} when this cache was built.")
        self.corpus.report(replace(read, skipped=0, bad_records=[], columns=[]))
        self._note_chats(read)
        self._report_special(SpecialCounts(**special) if special else None, read)
        self.encoding.model.warn_of_uncovered(manifest.dropped_bytes)
        log.info("Found the cache: %s.", _contents(cache))
        return cache

    def _opened(self, path: Path) -> TokenCache | None:
        """The cache at `path`, if it is there and sound."""
        if not is_cache(path):
            return None
        try:
            manifest = Manifest.read(path)
            manifest.check_for_use(path, even_if_read_only=True)
        except Damaged as damage:
            if not _is_writable(self.folder.root):
                raise
            self._report_damage(damage)
            return None
        return TokenCache(path, manifest)

    def _report_damage(self, damage: Damaged) -> None:
        if damage.fault not in self._damage_reported:
            self._damage_reported.add(damage.fault)
            warn(f"{damage.fault} What it held is made again.")

    @cached_property
    def _settings(self) -> str:
        return json_checksum([self.encoding.checksum, self.reading.to_json()])

    @cached_property
    def _cache_settings(self) -> str:
        """A shard is known by its job too, since equal shares of two jobs are not the same."""
        return json_checksum([self._settings, self._shard])

    @cached_property
    def _shard(self) -> Json | None:
        if self.reading.share is None:
            return None
        index, count = self.reading.share
        job = None if self.corpus.has_stream else self._survey.identity
        return {"index": index, "count": count, "job": job}

    @cached_property
    def _cutter(self) -> Cutter:
        return cutter_of(self.encoding.model)

    @cached_property
    def _rereader(self) -> rereading.Rereader:
        return rereading.Rereader(self.encoding.model, self._cutter)

    @cached_property
    def _survey(self) -> Survey:
        model = self.encoding.model
        copied, tables = encoder_memory(model), least_table_memory(model)
        needs = Needs(
            driver=_DRIVER_MEMORY + copied, tables=tables, copied=copied, shared=_LIBRARY_BYTES
        )
        return self.corpus.survey(self.running, needs)


def _warn_of_lost_journal(damage: Damaged) -> None:
    warn(f"{damage.fault} It is begun anew, and no cache is lost.")


def _is_writable(folder: Path) -> bool:
    return not folder.is_dir() or os.access(folder, os.W_OK)


def _contents(cache: TokenCache) -> str:
    size = format_size(sum(segment.size for segment in manifest_of(cache).segments))
    return f"{counted(len(cache), 'document')}, {counted(len(cache.tokens), 'token')}, {size}"
