"""`mmbpe.ingest`: counts a corpus into a store."""

import logging
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Unpack

from mmbpe.corpus.corpus import Corpus, Survey
from mmbpe.corpus.read_options import ReadKeywords, ReadOptions
from mmbpe.corpus.statistics import ReadStatistics
from mmbpe.errors import Error, UsageError
from mmbpe.pretokenize.cuts import Cutter
from mmbpe.pretokenize.splitter import Splitter
from mmbpe.runtime.budget import Needs
from mmbpe.runtime.files import StrPath, scratch_folder, user_path
from mmbpe.runtime.pool.pool import Pool
from mmbpe.runtime.pool.start import start_workers
from mmbpe.runtime.profiling.profiles import profiled
from mmbpe.runtime.progress import BYTES, show_progress
from mmbpe.runtime.run_options import RunOptions
from mmbpe.runtime.sizes import MIB, counted
from mmbpe.store.resuming import Resumption
from mmbpe.store.sealing import seal
from mmbpe.store.store import Store
from mmbpe.store.store_layout import SCRATCH
from mmbpe.store.store_settings import rules_and_defaults
from mmbpe.store.word_counting import CountUnit
from mmbpe.store.writer import writing

if TYPE_CHECKING:
    from mmbpe.tokenizer.tokenizer import Tokenizer

_OWN_NEEDS = Needs(driver=16 * MIB, tables=24 * MIB)
_BYTES_WORTH_A_WORKER = 4 * MIB

log = logging.getLogger(__name__)


@profiled
def ingest(
    inputs: StrPath | Iterable[StrPath] | None = None,
    output: StrPath | None = None,
    *,
    texts: Iterable[str] | Iterable[Mapping[str, object]] | None = None,
    pattern: str | Sequence[str] | None = None,
    template: "Tokenizer | StrPath | None" = None,
    special: str | Sequence[str] | None = None,
    added_token: str | Sequence[str] = (),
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
    rules, defaults = rules_and_defaults(pattern, template, special, added_token)
    splitter = Splitter(rules)
    corpus = Corpus(inputs, texts, options, ignore=[folder])
    survey = corpus.survey(run, _OWN_NEEDS)
    most_workers = None if survey.bytes is None else survey.bytes // _BYTES_WORTH_A_WORKER + 1

    settings = {"rules": rules.to_json(), "defaults": defaults, "reading": options.to_json()}
    with (
        writing(folder, settings) as writer,
        scratch_folder(folder.absolute() / SCRATCH) as scratch,
        start_workers(run, replace(survey.needs, most_workers=most_workers)) as pool,
    ):
        ledger = writer.ledger
        resumption = Resumption(ledger)
        # A stream before them can move the part that is taken of the files, and it is read once.
        takes_a_part = bool(options.max_bytes or options.max_docs or options.shard)
        files = None if takes_a_part and corpus.has_stream else corpus.without_streams()
        if files and any(ledger.files()):
            pieces = files.pieces(Cutter(splitter), scratch)
            resumption.check_files(pieces, all_must_be_given=takes_a_part)
        with show_progress("Counting", survey.bytes, BYTES, enabled=progress):
            statistics = _count(corpus, survey, splitter, resumption, pool, scratch)
        corpus.report(statistics)
        resumption.report()
        if ledger.generation and statistics.bytes:
            log.info("Added %s to what the store held.", counted(statistics.documents, "document"))
        resumption.forget_abandoned()
        if not ledger.text_bytes and not options.shard:
            raise Error(
                "The corpus is empty: the inputs hold no text to count. Check the paths, and "
                "--format, --column or --sample if you gave them."
            )
        if any(ledger.units()) or not ledger.generation:
            seal(ledger, pool, scratch, show_progress=progress)
        writer.finish(shard_of=survey.identity if options.shard else None)
        return Store.open(folder)


def _count(
    corpus: Corpus,
    survey: Survey,
    splitter: Splitter,
    resumption: Resumption,
    pool: Pool,
    scratch: Path,
) -> ReadStatistics:
    statistics = ReadStatistics()
    pieces = corpus.pieces(Cutter(splitter), scratch)
    units = resumption.units(pieces, survey.bytes, pool.shares.workers)
    for unit, result in pool.map(CountUnit(splitter, scratch), units):
        resumption.ledger.commit(unit, result)
        if result.failure:
            raise result.failure
        result.spill.unlink()
        for piece in unit.pieces:
            piece.discard()
        statistics.add(result.statistics)
    return statistics
