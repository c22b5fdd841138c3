"""`mmbpe.ingest`: counts a corpus into a store."""

import logging
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import chain, groupby
from typing import TYPE_CHECKING, Any, TypeAlias, Unpack, overload

from mmbpe.corpus.account import Account
from mmbpe.corpus.audit import Audit, refuse_if_amiss
from mmbpe.corpus.corpus import Corpus, refuse_idle_options
from mmbpe.corpus.memory import SPARE_BYTES
from mmbpe.corpus.options import ReadKeywords, ReadOptions
from mmbpe.corpus.piece import Piece
from mmbpe.corpus.sources.source import Source
from mmbpe.errors import Error, UsageError, warn
from mmbpe.jobs.journal import Entry, recipe_checksum
from mmbpe.jobs.run import Job, Policy, start_job
from mmbpe.jobs.work import Done
from mmbpe.keywords import keywords_checked
from mmbpe.pretokenize.normalizers import suits_large_batches
from mmbpe.pretokenize.splitter import Splitter, rules_memory
from mmbpe.runtime.budget import Needs, RunOptions
from mmbpe.runtime.files import StrPath, user_path
from mmbpe.runtime.integrity import Json
from mmbpe.runtime.profiling import profile_paths, profiled
from mmbpe.runtime.sizes import MIB, counted
from mmbpe.store.layout import GROUPS
from mmbpe.store.opening import opened_for_writing
from mmbpe.store.settings import rules_and_settings, stored_settings
from mmbpe.store.store import Store
from mmbpe.store.word_counting import CountGroups, CountWords, WordLimitCutter
from mmbpe.store.writer import GroupWriter, StoreWriter

if TYPE_CHECKING:
    from mmbpe.tokenizer.tokenizer import TokenizerSource

Inputs: TypeAlias = StrPath | Iterable[StrPath] | None

_BYTES_WORTH_A_WORKER = 3 * MIB
_MOVES_AT_A_TIME = 1024
_COPIES_WORTH_A_BOOKMARK = 8

log = logging.getLogger(__name__)


@overload
def ingest(
    inputs: Inputs = None, output: StrPath | None = None, *, group_by: None = None, **options: Any
) -> Store: ...
@overload
def ingest(
    inputs: Inputs = None, output: StrPath | None = None, *, group_by: str, **options: Any
) -> dict[str, Store]: ...
@keywords_checked  # type: ignore[misc]  # the overloads take any keyword, to be short
@profiled
def ingest(
    inputs: Inputs = None,
    output: StrPath | None = None,
    *,
    texts: Iterable[str] | Iterable[Mapping[str, object]] | None = None,
    pattern: str | Sequence[str] | None = None,
    template: "TokenizerSource | None" = None,
    special: str | Sequence[str] | None = None,
    added_token: str | Sequence[str] = (),
    overwrite: bool = False,
    group_by: str | None = None,
    storage_options: Mapping[str, Any] | None = None,
    memory: int | str | None = None,
    workers: int | None = None,
    ray: str | None = None,
    progress: bool = False,
    cpu_profile: StrPath | None = None,
    memory_profile: StrPath | None = None,
    **reading: Unpack[ReadKeywords],
) -> Store | dict[str, Store]:
    """Count the words of files, folders or globs, or of `texts`, into the store `output`.

    If the store exists, only what it lacks is counted, so this also resumes a stopped run.
    With `overwrite`, it is replaced instead, once the new counts are whole.
    With `group_by`, each value of that column gets a store in `output`, and a dict of them is
    returned. The keywords are the options of `mmbpe ingest`.

    >>> store = mmbpe.ingest(texts=["the cat", "the dog"], output="pets.store", pattern="gpt2")
    >>> store.words, store.distinct_words
    (4, 3)
    """
    if output is None:
        raise UsageError("ingest needs the store's path, as in ingest(['data/'], 'corpus.store').")
    folder = user_path(output)
    run = RunOptions(memory=memory, workers=workers, ray=ray, progress=progress)
    options = ReadOptions(**reading, group_by=group_by)
    stored = None if overwrite else stored_settings(folder / GROUPS if group_by else folder)
    rules, settings = rules_and_settings(
        pattern, template, special, added_token, stored, run, storage_options
    )
    splitter = Splitter(rules)
    corpus = Corpus(
        inputs,
        texts,
        options,
        ignore=[folder, *profile_paths(cpu_profile, memory_profile)],
        storage_options=storage_options,
    )
    refuse_idle_options([corpus])
    held, spare = rules_memory(rules), SPARE_BYTES * suits_large_batches(rules)
    needs = Needs(driver=16 * MIB + held, tables=24 * MIB + held, copied=held, spare=spare)
    survey = corpus.survey(run, needs)
    settings["reading"] = options.to_json()
    kind, counting = (GroupWriter, CountGroups) if group_by else (StoreWriter, CountWords)
    replacing_for = corpus.stamps.of_versions if overwrite else None
    with opened_for_writing(folder, settings, kind, replacing_for) as (writer, scratch):
        inputs_now = None if corpus.has_stream else corpus.stamps.of_versions
        if inputs_now and writer.was_finished_with(inputs_now):
            corpus.sources.account.report()
            report_held(survey.files)
        else:
            policy = IngestPolicy(writer, Audit(options.on_error))
            cutter = WordLimitCutter(splitter)
            work = counting(cutter, scratch, splitter, writer.generation)
            with start_job(
                corpus,
                survey,
                run,
                writer.journal,
                scratch,
                cutter,
                _BYTES_WORTH_A_WORKER,
                one_pass=not policy.has_past,
            ) as job:
                unread = _count(corpus, job, work, policy, writer)
                writer.seal(job.pool, scratch, show_progress=progress)
            writer.finish(survey.identity if options.shard else None, inputs_now, unread)
    if isinstance(writer, GroupWriter):
        return {value: Store.open(folder / name) for value, name in writer.folder_names().items()}
    return Store.open(folder)


@dataclass
class _Held:
    """What the store holds of one source."""

    first: Entry
    marks: dict[int, int]  # by position, a hash of each piece's place and digest
    pieces: int | None  # known once the last one is counted

    @property
    def is_whole(self) -> bool:
        return len(self.marks) == self.pieces


class IngestPolicy(Policy):
    """Count an input once, follow it if it moves, and refuse it if it changes."""

    label = "Counting"
    wave_share = 0.8  # each task spills all of its distinct words, so few are the least work

    def __init__(self, writer: StoreWriter, audit: Audit) -> None:
        self._writer, self._journal, self.audit = writer, writer.journal, audit
        self._begun: dict[str, list[Json]] = {}  # by location, what a stopped ingest read of it
        for facts in (output.facts for output in writer.spills.values()):
            self._begun.setdefault(facts["part_of"], []).append(facts["read"])
        self.has_past = any(self._journal.outputs())
        self.holds_all = False  # of the files, as far as `check_files` has seen
        self._moves: dict[str, Source] = {}  # by the location that the journal still has
        self._bookmarks: dict[str, tuple[bytes, Entry | None]] = {}
        self._stream_parts_given: set[str] = set()
        self._stream_repeats_sealed = False
        self._files_held = self._stream_parts_held = self._copies = 0
        self._example_copy = ""

    def check_files(self, pieces: Iterable[Piece], *, all_must_be_given: bool) -> int:
        """Before any counting, refuse a file that has changed, and follow one that has moved.

        With `all_must_be_given`, also refuse inputs that leave out a file that the store holds.
        Returns the bytes that are left to count.
        """
        matched = left = 0
        self.holds_all = True
        for _, group in groupby(pieces, lambda piece: piece.source.location):
            first = next(group)
            held = self._held(first.source.location) or self._moved_from(first)
            if not held and first.source.former_location != first.source.location:
                self._refuse_if_held_formerly(first.source)
            size = new = 0
            for piece in chain([first], group):
                held = held and self._if_the_same(held, piece)
                size += piece.size
                new += piece.size * (not held or piece.index not in held.marks)
            left += new if held else size
            self.holds_all &= bool(held and held.is_whole)
            if held:
                matched += 1
                self._files_held += held.is_whole
                if held.first.location != first.source.location:
                    self._moves[held.first.location] = first.source
            if len(self._moves) == _MOVES_AT_A_TIME:
                self._record_moves()
        self._record_moves()
        files = (not each.is_stream for each in self._writer.inputs())
        if all_must_be_given and matched < sum(files):
            raise Error(
                f"{self._writer.folder} holds a part of other inputs, chosen by --max-bytes, "
                "--max-docs or --shard. Give the same inputs, or ingest into a new store."
            )
        return left

    def not_done(self, pieces: Iterable[Piece]) -> Iterator[Piece]:
        for location, group in groupby(pieces, lambda piece: piece.source.location):
            held = self._held(location) if self.has_past else None
            for piece in group:
                if piece.source.is_stream:
                    self._note_stream_part(piece, held)
                else:
                    held = held and self._if_the_same(held, piece)
                if held and piece.index in held.marks:
                    for read in self._begun.pop(location, ()):
                        self.audit.recall(piece.source, read)
                    self.skip(piece, None)
                else:
                    yield piece

    def accept(self, pieces: list[Piece], done: Done) -> None:
        self._writer.accept(done.output, done.path)

    def forget_abandoned(self) -> None:
        """Take out what a stopped ingest began of inputs that were not given again."""
        names, whole = set(), set()
        for output in list(self._writer.spills.values()):
            location = output.facts["part_of"]
            if location is None or location in self._stream_parts_given or location in whole:
                continue
            if (held := self._held(location)) and held.is_whole and not held.first.result:
                whole.add(location)
            elif held:
                self._forget(location)
                names.add(output.facts["name"])
        for name in sorted(names):
            warn(f"Left out what a stopped ingest had read of {name}, which was not given again.")

    def report(self) -> None:
        if self._writer.generation and self.audit.total.bytes:
            added = counted(self.audit.total.documents, "document")
            log.info("Added %s to what the store held.", added)
        report_held(self._files_held)
        if parts := self._stream_parts_held:
            warn(
                f"Skipped {counted(parts, 'part')} at the start of the stream, which the store "
                "already holds."
            )
        if self._copies:
            warn(
                f"Counted {counted(self._copies, 'file')} that the store may already hold under "
                f"another name: {self._example_copy}."
            )

    def _held(self, location: str) -> _Held | None:
        held = None
        for entry in self._journal.entries(location):
            held = held or _Held(entry, {}, None)
            held.marks[entry.position] = hash((entry.start, entry.end, entry.recipe, entry.digest))
            if entry.is_last:
                held.pieces = entry.position + 1
        return held

    def _refuse_if_held_formerly(self, source: Source) -> None:
        held = self._held(source.former_location)
        if held and held.first.version == list(source.version):
            raise Error(
                f"{self._writer.folder} may already hold {source.name}: it has a file of that "
                "size and version, from a link that differs at most in its query. Leave the link "
                "out, or pass --overwrite."
            )

    def _if_the_same(self, held: _Held, piece: Piece) -> _Held | None:
        """`held`, if `piece` agrees with it. Else the source is begun anew, or refused."""
        source, mark = piece.source, held.marks.get(piece.index)
        ends_alike = held.pieces is None or piece.is_last == (piece.index + 1 == held.pieces)
        ends_alike &= source.size == held.first.source_size
        if ends_alike and (mark is None or mark == self._mark_of(piece, held.first)):
            return held
        if not held.is_whole:
            self._forget(held.first.location)  # perhaps it was mended after an error
        elif held.first.location == source.location:
            touched = list(source.version) != held.first.version
            why = "has changed since" if touched else "would be read otherwise than when"
            raise Error(
                f"{source.name} {why} it was ingested into {self._writer.folder}, and its old "
                "counts cannot be taken out. Restore the inputs, or pass --overwrite."
            )
        return None

    def _mark_of(self, piece: Piece, first: Entry) -> int:
        place = (piece.start, piece.end, recipe_checksum(piece.recipe))
        is_first = place == (first.start, first.end, first.recipe)
        if is_first and list(piece.source.version) == first.version:  # spare the look-up
            return hash((*place, first.digest))
        return hash((*place, self._journal.digest(piece) or piece.digest()))

    def _moved_from(self, first: Piece) -> _Held | None:
        """The same file under its old name. If another like it is still there, this is a copy."""
        source = first.source
        if (digest := self._journal.digest(first)) is None:
            return None
        # Equal files are many, so the search goes on where the last one ended.
        after, original = self._bookmarks.get(digest, (None, None))
        same_inode = (
            self._journal.duplicates(first, digest, inode=source.inode) if source.inode else ()
        )
        candidates = ((None, other) for _, other in same_inode)
        others = self._journal.duplicates(first, digest, after=after)
        for number, (key, other) in enumerate(chain(candidates, others)):
            is_alike = other.position == 0 and other.source_size == source.size
            if is_alike and other.location not in self._moves and source.replaces(other.location):
                return self._held(other.location)
            original = original or (other if is_alike else None)
            if key and (after or number >= _COPIES_WORTH_A_BOOKMARK):
                self._bookmarks[digest] = key, original
        if original is not None:
            self._copies += 1
            self._example_copy = f"{source.name} looks the same as {original.location}"
        return None

    def _record_moves(self) -> None:
        if not self._moves:
            return
        self._journal.move(
            [(entry, entry.moved_to(source)) for entry in self._journal.entries(location)]
            for location, source in self._moves.items()
        )
        self._moves = {}

    def _note_stream_part(self, piece: Piece, held: _Held | None) -> None:
        if held:
            self._stream_parts_held += 1
            self._stream_repeats_sealed |= held.first.task not in self._writer.spills
        elif self._stream_repeats_sealed:
            raise Error(
                f"{piece.source.name} begins as a stream that {self._writer.folder} already "
                "holds, and then differs. Give only the new text, or pass --overwrite."
            )
        self._stream_parts_given.add(piece.source.location)

    def _forget(self, location: str) -> None:
        for task in {entry.task for entry in self._journal.entries(location)}:
            self._writer.forget(task)


def report_held(files: int) -> None:
    if files:
        log.info("Skipped %s that the store already holds.", counted(files, "file"))


def _count(
    corpus: Corpus, job: Job, work: CountWords, policy: IngestPolicy, writer: StoreWriter
) -> Account:
    """Returns the account of the files that were not read."""
    options, audit, bytes_left = corpus.options, policy.audit, job.total_bytes
    takes_a_part = bool(options.max_bytes or options.max_docs or options.shard)
    # A stream before them can move the part that is taken of the files, and it is read once.
    if policy.has_past and not (takes_a_part and corpus.has_stream):
        job.hash_likely_duplicates()
        left = policy.check_files(job.file_pieces, all_must_be_given=takes_a_part)
        bytes_left = None if corpus.has_stream else left
    begun = None
    if not policy.holds_all or corpus.has_stream:
        job.run(work, policy, bytes_left)
        audit.close(job.total_bytes)
        begun = audit.files
    corpus.account_with(audit.total, begun).report()
    policy.report()
    policy.forget_abandoned()
    refuse_if_amiss(writer.unsealed_account(), options.on_error)
    if not writer.word_bytes and not options.shard:
        raise Error(
            "The corpus is empty: the inputs hold no text to count. Check the paths, and "
            "--format, --column, --where or --sample if you gave them."
        )
    return corpus.account_with(Account(), begun)
