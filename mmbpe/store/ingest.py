"""`mmbpe.ingest`: counts a corpus into a store."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any, Unpack

from mmbpe.corpus.corpus import Corpus
from mmbpe.corpus.read_options import ReadKeywords, ReadOptions
from mmbpe.corpus.statistics import ReadStatistics
from mmbpe.errors import Error, UsageError
from mmbpe.jobs.run import Job, start_job
from mmbpe.pretokenize.splitter import Splitter
from mmbpe.runtime.budget import Needs
from mmbpe.runtime.files import PARTIAL_SUFFIX, StrPath, explained_os_errors, user_path
from mmbpe.runtime.integrity import Json
from mmbpe.runtime.locks import locked_scratch
from mmbpe.runtime.profiling.profiles import profiled
from mmbpe.runtime.run_options import RunOptions
from mmbpe.runtime.sizes import MIB
from mmbpe.store.contents import is_store
from mmbpe.store.counting_once import CountingOnce, report_held
from mmbpe.store.long_words import WordLimitCutter
from mmbpe.store.overwriting import finish_overwriting, overwriting
from mmbpe.store.store import Store
from mmbpe.store.store_layout import LOCK, MANIFEST, REPLACEMENT, SCRATCH, WHOLE_REPLACEMENT
from mmbpe.store.store_settings import rules_and_settings, stored_settings
from mmbpe.store.word_counting import CountWords
from mmbpe.store.writer import StoreWriter, writing

if TYPE_CHECKING:
    from mmbpe.tokenizer.tokenizer import TokenizerSource

_OWN_NEEDS = Needs(driver=16 * MIB, tables=24 * MIB)
_BYTES_WORTH_A_WORKER = 3 * MIB


@profiled
def ingest(
    inputs: StrPath | Iterable[StrPath] | None = None,
    output: StrPath | None = None,
    *,
    texts: Iterable[str] | Iterable[Mapping[str, object]] | None = None,
    pattern: str | Sequence[str] | None = None,
    template: "TokenizerSource | None" = None,
    special: str | Sequence[str] | None = None,
    added_token: str | Sequence[str] = (),
    overwrite: bool = False,
    storage_options: Mapping[str, Any] | None = None,
    memory: int | str | None = None,
    workers: int | None = None,
    ray: str | None = None,
    progress: bool = False,
    cpu_profile: StrPath | None = None,
    memory_profile: StrPath | None = None,
    **reading: Unpack[ReadKeywords],
) -> Store:
    """Count the words of files, folders or globs, or of `texts`, into the store `output`.

    If the store exists, only what it lacks is counted, so this also resumes a stopped run.
    With `overwrite`, it is replaced instead, once the new counts are whole.
    The keywords are the options of `mmbpe ingest`.

    >>> store = ingest(texts=["the cat", "the dog"], output="pets.store", pattern="gpt2")
    >>> store.words, store.distinct_words
    (4, 3)
    """
    if output is None:
        raise UsageError("ingest needs the store's path, as in ingest(['data/'], 'corpus.store').")
    folder = user_path(output)
    run = RunOptions(memory=memory, workers=workers, ray=ray, progress=progress)
    options = ReadOptions(**reading)
    stored = None if overwrite else stored_settings(folder)
    rules, settings = rules_and_settings(pattern, template, special, added_token, stored)
    splitter = Splitter(rules)
    corpus = Corpus(inputs, texts, options, ignore=[folder], storage_options=storage_options)
    survey = corpus.survey(run, _OWN_NEEDS)
    settings["reading"] = options.to_json()
    with _opened(folder, settings, corpus, overwrite=overwrite) as (writer, scratch):
        inputs_now = None if corpus.has_stream else corpus.stamps.of_versions
        if inputs_now and writer.was_finished_with(inputs_now):
            corpus.report(ReadStatistics())
            report_held(survey.files)
        else:
            policy = CountingOnce(writer)
            cutter = WordLimitCutter(splitter)
            work = CountWords(cutter, scratch, splitter, writer.generation)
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
                _count(corpus, options, job, work, policy, writer)
                writer.seal(job.pool, scratch, show_progress=progress)
            writer.finish(survey.identity if options.shard else None, inputs_now)
    return Store.open(folder)


def _count(
    corpus: Corpus,
    options: ReadOptions,
    job: Job,
    work: CountWords,
    policy: CountingOnce,
    writer: StoreWriter,
) -> None:
    bytes_left = job.total_bytes
    takes_a_part = bool(options.max_bytes or options.max_docs or options.shard)
    # A stream before them can move the part that is taken of the files, and it is read once.
    if policy.has_past and not (takes_a_part and corpus.has_stream):
        job.hash_likely_twins()
        left = policy.check_files(job.file_pieces, all_must_be_given=takes_a_part)
        bytes_left = None if corpus.has_stream else left
    if not policy.holds_all or corpus.has_stream:
        job.run(work, policy, bytes_left)
    corpus.report(policy.statistics)
    policy.report()
    policy.forget_abandoned()
    if not writer.word_bytes and not options.shard:
        raise Error(
            "The corpus is empty: the inputs hold no text to count. Check the paths, and "
            "--format, --column or --sample if you gave them."
        )


@contextmanager
def _opened(
    folder: Path, settings: Json, corpus: Corpus, *, overwrite: bool
) -> Iterator[tuple[StoreWriter, Path]]:
    """Wait for any other writer. A folder that was made for nothing is removed again."""
    existed, place = folder.exists(), folder.absolute()
    try:
        with explained_os_errors(folder):
            _refuse_foreign(folder)
            rival = f"another ingest into {folder}"
            with locked_scratch(place / SCRATCH, place / LOCK, rival) as scratch:
                finish_overwriting(place)
                with (
                    overwriting(place, settings, scratch, corpus.stamps.of_versions)
                    if overwrite
                    else writing(place, settings, scratch)
                ) as writer:
                    yield writer, scratch
    except BaseException:
        with suppress(OSError):
            if [path.name for path in folder.iterdir()] == [LOCK]:
                (folder / LOCK).unlink()
                if not existed:
                    folder.rmdir()
        raise


def _refuse_foreign(folder: Path) -> None:
    if not folder.exists() or is_store(folder):
        return
    beginnings = {LOCK, REPLACEMENT, WHOLE_REPLACEMENT, f".{MANIFEST}{PARTIAL_SUFFIX}"}
    if (folder / LOCK).exists():
        beginnings.add(SCRATCH)
    is_new = folder.is_dir() and all(path.name in beginnings for path in folder.iterdir())
    if not is_new and not is_store(folder):  # again, since another ingest may be creating it
        raise Error(f"{folder} exists and is not an mmbpe store. Choose another --output.")
