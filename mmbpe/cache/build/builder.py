"""Builds a cache that was not found, and publishes it."""

import logging
import os
import time
from contextlib import ExitStack, closing
from dataclasses import dataclass, replace
from pathlib import Path
from typing import ClassVar

from mmbpe.cache.build import migration
from mmbpe.cache.build.assembly import Assembly
from mmbpe.cache.build.encoding_work import EncodeDocuments
from mmbpe.cache.build.find import CacheFinder, contents_of
from mmbpe.cache.build.keeping import ColumnKeeper
from mmbpe.cache.build.reusing import Reusing
from mmbpe.cache.info import is_cache
from mmbpe.cache.layout import SOURCES, TOKEN_LENGTHS
from mmbpe.cache.locks import building, clear_up_after, shared_journal
from mmbpe.cache.manifest import LENGTH, Manifest
from mmbpe.cache.own_tokenizer import keep_tokenizer
from mmbpe.cache.publish import publish
from mmbpe.cache.read.token_cache import TokenCache, manifest_of
from mmbpe.chat.process import RenderProcess
from mmbpe.corpus.account import Account
from mmbpe.corpus.audit import Audit, unbalanced
from mmbpe.errors import Error, warn
from mmbpe.jobs.journal import Journal
from mmbpe.runtime.files import require_writable_folder
from mmbpe.runtime.integrity import Damaged, checksum, file_checksum
from mmbpe.runtime.sizes import format_size
from mmbpe.tokenizer.tokenizer import Tokenizer

log = logging.getLogger(__name__)


@dataclass(kw_only=True)
class CacheBuilder:
    finder: CacheFinder
    tokenizer: Tokenizer
    input_names: list[str]
    tokenizer_name: str | None
    tokenizer_notes: list[str]  # for whoever builds a cache, and not for each who finds it
    verbs: ClassVar[tuple[str, str]] = ("Encoding", "Encoded")

    def run(self) -> TokenCache:
        finder, corpus, folder = self.finder, self.finder.corpus, self.finder.folder
        likeness, keeper = finder.likeness, ColumnKeeper(finder)
        if (cache := finder.recalled()) is None and not finder.is_writable:
            cache = finder.found_by_reading(finder.shard)
            cache = finder.found_as_chosen() if cache is None else cache
        if cache is not None and (found := keeper.found(cache)) is not None:
            clear_up_after(folder, likeness)
            return found
        if not finder.is_writable:
            what = "no cache of this input" if cache is None else "no record of these columns"
            raise Error(
                f"{folder.root} has {what} and cannot be written to. Choose another --cache-dir."
            )
        require_writable_folder(folder.root)
        # Two pipes are never known to carry the same text, and one may be what feeds the other.
        with building(folder, os.urandom(16).hex() if corpus.has_pipe else likeness) as scratch:
            if cache is None or not is_cache(cache.path):  # it may have been pruned meanwhile
                cache = finder.recalled()  # this one may have waited while it was built
            if cache is None:
                if (cache := finder.found_as_chosen()) is None:
                    cache = self._find_or_build(scratch, keeper)
                finder.memorize(cache)
            return keeper.added_to(cache, scratch)

    def _find_or_build(self, scratch: Path, keeper: ColumnKeeper) -> TokenCache:
        finder, corpus, folder = self.finder, self.finder.corpus, self.finder.folder
        started, journal = time.monotonic(), shared_journal(folder)
        with (
            journal.in_use(on_damage=_warn_of_lost_journal),
            (scratch / "waiting").open("w+b") as file,
            ExitStack() as stack,
        ):
            with journal.opened():
                # The journal knows nothing of the pieces of a cache that is older than itself.
                caches = folder.root.glob(f"{folder.name}-*")
                has_older = not all(journal.note(path.name) for path in caches)
                has_past = has_older or any(journal.outputs())
                self._keep_first_day(journal)
            finder.claim_runs()
            work = self._work(scratch, stack)
            assembly = Assembly(finder.content(finder.shard), file, is_shard=bool(finder.shard))
            audit = Audit(corpus.options.on_error)
            policy = Reusing(journal, folder.segments, assembly, audit, finder)
            policy.label = self.verbs[0]
            with finder.started(journal, scratch, one_pass=not (has_past or corpus.kept)) as job:
                if job.pool.shares.workers > 1:
                    stack.close()  # each worker renders in a process of its own
                if has_older or (has_past and finder.is_worth_hashing):
                    job.hash_likely_duplicates(everything=has_older and not corpus.has_stream)
                    cache = (
                        None if corpus.has_stream else finder.found_by_content(job, finder.shard)
                    )
                    if cache is not None:
                        return cache
                bytes_left = policy.plan(job)
                with keeper.reading_beside(job, scratch) as encoding:
                    encoding.run(work, policy, bytes_left)
            del work  # with a lone worker's tables, whose room the runs are to have
            finder.claim_runs(assembly.most_runs)
            read = corpus.account_with(audit.close(job.total_bytes), audit.files)
            (draft := scratch / "cache").mkdir()
            assembly.finish(draft / SOURCES)
            read.report()
            finder.report(read, assembly.special, assembly.dropped_bytes)
            if not read.documents and not finder.shard:
                raise self._no_document()
            keep_tokenizer(folder, finder.encoding.model, scratch)
            cache = self._publish(self._manifest(assembly, read, draft), assembly, draft, journal)
        for note in self.tokenizer_notes if policy.new_bytes else ():
            log.warning("%s", note)
        reused = read.bytes - policy.new_bytes
        log.info(
            "%s %s of text in %.1f s%s: %s.",
            self.verbs[1],
            format_size(policy.new_bytes),
            time.monotonic() - started,
            f" and reused {format_size(reused)}" if reused else "",
            contents_of(cache),
        )
        return cache

    def _work(self, scratch: Path, stack: ExitStack) -> EncodeDocuments:
        if (encoding := self.finder.encoding).chat is None:
            return EncodeDocuments(self.finder.cutter, scratch, encoding)
        from mmbpe.cache.build.chat_work import EncodeChats

        rendering = RenderProcess(encoding.chat, encoding.model, encoding.allow_special)
        return EncodeChats(None, scratch, encoding, stack.enter_context(closing(rendering)))

    def _keep_first_day(self, journal: Journal) -> None:
        """Pieces of many builds make up a cache, and a template must write one date in all."""
        if chat := self.finder.encoding.chat:
            today = journal.note("today") or migration.first_day(self.finder.folder) or chat.today
            journal.write_note("today", today)
            self.finder.encoding = replace(self.finder.encoding, chat=replace(chat, today=today))

    def _no_document(self) -> Error:
        root = self.finder.folder.root
        remedy = "Check the inputs and the options that select from them."
        paths = (Path(os.path.expanduser(name)).resolve() for name in self.finder.corpus.inputs)
        if any(path.is_relative_to(root) and not path.is_file() for path in paths):
            remedy = f"The cache folder {root} is never read as input. Choose another --cache-dir."
        return Error(f"There is no document in {', '.join(self.input_names)}. {remedy}")

    def _manifest(self, assembly: Assembly, read: Account, draft: Path) -> Manifest:
        """This also writes the lengths of the tokens."""
        encoding, sources, identity = (
            self.finder.encoding,
            draft / SOURCES,
            assembly.content.identity(),
        )
        (draft / TOKEN_LENGTHS).write_bytes(
            lengths := self.tokenizer.token_byte_lengths.astype(LENGTH).tobytes()
        )
        manifest = Manifest(
            identity=migration.revised(identity)
            if assembly.is_revised or read.joined
            else identity,
            encoding_key=self.finder.folder.name,
            fingerprint=encoding.fingerprint,
            tokenizer=self.tokenizer_name,
            vocab_size=encoding.model.vocab_size,
            bos_id=encoding.bos_id,
            eos_id=encoding.eos_id,
            add_bos=encoding.add_bos,
            add_eos=encoding.add_eos,
            allow_special=encoding.allowed_json,
            special_tokens=assembly.special.to_json(),
            compressed=encoding.compress,
            chat=encoding.chat.to_json() if encoding.chat else None,
            inputs=self.input_names,
            reading=self.finder.corpus.options.to_json(),
            shard=self.finder.shard,
            statistics=read.to_json(),
            dropped_bytes=assembly.dropped_bytes,
            token_lengths_checksum=checksum(lengths),
            sources={"size": sources.stat().st_size, "checksum": file_checksum(sources)}
            | assembly.notes,
            runs=assembly.runs,
        )
        if manifest.documents != read.documents:
            raise unbalanced(f"{read.documents:,} documents gave {manifest.documents:,}")
        return manifest

    def _publish(
        self, manifest: Manifest, assembly: Assembly, draft: Path, journal: Journal
    ) -> TokenCache:
        finder, folder, plain = self.finder, self.finder.folder, assembly.content.identity()
        finder.reread = {}
        if (old := finder.opened(migration.latest(folder, plain))) is not None:
            if not manifest_of(old).is_older:
                return old
            built = TokenCache(folder.cache_path(manifest.identity), manifest)
            if migration.holds(old, manifest.account, finder.encoding, built):
                finder.reread = migration.fields_of(manifest.account, assembly.special)
                return old
            manifest = replace(manifest, identity=migration.revised(plain))
        path = folder.cache_path(manifest.identity)
        if (cache := finder.opened(path)) is not None:
            return cache
        with journal.opened():
            journal.write_note(path.name, True)
        publish(manifest, draft, path, folder.segments)
        return TokenCache(path, manifest)


def _warn_of_lost_journal(damage: Damaged) -> None:
    warn(f"{damage.fault} It is begun anew, and no cache is lost.")
