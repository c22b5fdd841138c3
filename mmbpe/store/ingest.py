"""`mmbpe.ingest`: counts a corpus into a store."""

from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, TypeAlias, Unpack, overload

from mmbpe.corpus.account import Account
from mmbpe.corpus.audit import Audit, refuse_if_amiss
from mmbpe.corpus.corpus import Corpus, refuse_idle_options
from mmbpe.corpus.options import ReadKeywords, ReadOptions
from mmbpe.errors import Error, UsageError
from mmbpe.jobs.run import Job, start_job
from mmbpe.keywords import keywords_checked
from mmbpe.pretokenize.splitter import Splitter, rules_memory
from mmbpe.runtime.budget import Needs
from mmbpe.runtime.files import StrPath, user_path
from mmbpe.runtime.profiling.profiles import profile_paths, profiled
from mmbpe.runtime.run_options import RunOptions
from mmbpe.runtime.sizes import MIB
from mmbpe.store.counting_once import CountingOnce, report_held
from mmbpe.store.group_counting import CountGroups
from mmbpe.store.group_writer import GroupWriter
from mmbpe.store.opening import opened_for_writing
from mmbpe.store.store import Store
from mmbpe.store.store_layout import GROUPS
from mmbpe.store.store_settings import rules_and_settings, stored_settings
from mmbpe.store.word_counting import CountWords, WordLimitCutter
from mmbpe.store.writer import StoreWriter

if TYPE_CHECKING:
    from mmbpe.tokenizer.tokenizer import TokenizerSource

Inputs: TypeAlias = StrPath | Iterable[StrPath] | None

_BYTES_WORTH_A_WORKER = 3 * MIB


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
    rules, settings = rules_and_settings(pattern, template, special, added_token, stored, run)
    splitter = Splitter(rules)
    corpus = Corpus(
        inputs,
        texts,
        options,
        ignore=[folder, *profile_paths(cpu_profile, memory_profile)],
        storage_options=storage_options,
    )
    refuse_idle_options([corpus])
    survey = corpus.survey(run, _needs(rules_memory(rules)))
    settings["reading"] = options.to_json()
    kind, counting = (GroupWriter, CountGroups) if group_by else (StoreWriter, CountWords)
    replacing_for = corpus.stamps.of_versions if overwrite else None
    with opened_for_writing(folder, settings, kind, replacing_for) as (writer, scratch):
        inputs_now = None if corpus.has_stream else corpus.stamps.of_versions
        if inputs_now and writer.was_finished_with(inputs_now):
            corpus.sources.account.report()
            report_held(survey.files)
        else:
            policy = CountingOnce(writer, Audit(options.on_error))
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


def _needs(rules: int) -> Needs:
    return Needs(driver=16 * MIB + rules, tables=24 * MIB + rules, copied=rules)


def _count(
    corpus: Corpus,
    job: Job,
    work: CountWords,
    policy: CountingOnce,
    writer: StoreWriter,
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
