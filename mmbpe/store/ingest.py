"""`mmbpe.ingest`: counts a corpus into a store."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Unpack

from mmbpe.corpus.corpus import Corpus, Survey
from mmbpe.corpus.options import ReadKeywords, ReadOptions
from mmbpe.corpus.tally import Tally
from mmbpe.errors import Error, UsageError
from mmbpe.pretokenize.cuts import Cutter
from mmbpe.pretokenize.rules import AddedToken, SplitRules
from mmbpe.pretokenize.splitter import Splitter
from mmbpe.runtime.budget import Needs
from mmbpe.runtime.files import StrPath, scratch_folder
from mmbpe.runtime.options import RunOptions, strings
from mmbpe.runtime.pool import Pool
from mmbpe.runtime.profiles import profiled
from mmbpe.runtime.progress import BYTES, show_progress
from mmbpe.runtime.sizes import MIB
from mmbpe.runtime.workers import start_workers
from mmbpe.store.counting import CountUnit
from mmbpe.store.layout import SCRATCH
from mmbpe.store.resuming import Resumption
from mmbpe.store.sealing import seal
from mmbpe.store.store import Store
from mmbpe.store.writer import writing

if TYPE_CHECKING:
    from mmbpe.tokenizer.tokenizer import Tokenizer

_DEFAULT_PATTERN = "cl100k"
_DEFAULT_SPECIAL = ("<|endoftext|>",)
_OWN_NEEDS = Needs(driver=16 * MIB, tables=24 * MIB)
_BYTES_WORTH_A_WORKER = 4 * MIB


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
    folder = Path(output)
    run = RunOptions(
        memory=memory,
        workers=workers,
        ray=ray,
        progress=progress,
        cpu_profile=cpu_profile,
        memory_profile=memory_profile,
    )
    options = ReadOptions(**reading)
    splitter = Splitter(_rules(pattern, template, special, added_token))
    corpus = Corpus(inputs, texts, options, ignore=[folder])
    survey = corpus.survey(run, _OWN_NEEDS)
    most_workers = None if survey.bytes is None else survey.bytes // _BYTES_WORTH_A_WORKER + 1

    settings = {"rules": splitter.rules.to_json(), "reading": options.to_json()}
    with (
        writing(folder, settings) as writer,
        scratch_folder(folder.absolute() / SCRATCH) as scratch,
        start_workers(run, replace(survey.needs, most_workers=most_workers)) as pool,
    ):
        ledger = writer.ledger
        resumption = Resumption(ledger)
        if any(ledger.files()) and (files := corpus.without_streams()):
            takes_a_part = bool(options.max_bytes or options.max_docs or options.shard)
            resumption.check_files(
                files.pieces(Cutter(splitter), scratch),
                all_must_be_given=takes_a_part and not corpus.has_stream,
            )
        with show_progress("Counting", survey.bytes, BYTES, enabled=progress):
            tally = _count(corpus, survey, splitter, resumption, pool, scratch)
        corpus.report(tally)
        resumption.report()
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


def _rules(
    pattern: str | Sequence[str] | None,
    template: "Tokenizer | StrPath | None",
    special: str | Sequence[str] | None,
    added: str | Sequence[str],
) -> SplitRules:
    if template is None:
        special = _DEFAULT_SPECIAL if special is None else special
        chosen = _DEFAULT_PATTERN if pattern is None else pattern
        return SplitRules.from_pattern(chosen, strings(special), strings(added))
    from mmbpe.tokenizer.tokenizer import as_tokenizer

    if pattern is not None and not isinstance(pattern, str):
        raise UsageError("With --template, one --pattern may name the rules of a file without any.")
    rules = as_tokenizer(template, pattern)._model.rules
    tokens = [token for token in rules.added_tokens if special is None or not token.special]
    tokens += [AddedToken(content, special=True) for content in strings(special or ())]
    tokens += [AddedToken(content, special=False) for content in strings(added)]
    return rules.with_tokens(tokens)


def _count(
    corpus: Corpus,
    survey: Survey,
    splitter: Splitter,
    resumption: Resumption,
    pool: Pool,
    scratch: Path,
) -> Tally:
    tally = Tally()
    pieces = corpus.pieces(Cutter(splitter), scratch)
    units = resumption.units(pieces, survey.bytes, pool.shares.workers)
    for unit, result in pool.map(CountUnit(splitter, scratch), units):
        resumption.ledger.commit(unit, result)
        if result.failure:
            raise result.failure
        result.spill.unlink()
        for piece in unit.pieces:
            piece.discard()
        tally.add(result.tally)
    return tally
