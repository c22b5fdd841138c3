"""`mmbpe eval`: shares the inputs among the workers, and adds up what they measure."""

import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from mmbpe.corpus.audit import Audit
from mmbpe.corpus.corpus import Corpus, Survey, refuse_idle_options
from mmbpe.corpus.plan import group_pieces
from mmbpe.errors import Error, warn
from mmbpe.evaluation.measure import (
    SAMPLES,
    EvalTask,
    Measure,
    Measures,
    least_table_memory,
    standing_memory,
)
from mmbpe.evaluation.reach import unreachable_ids
from mmbpe.evaluation.scores import ALL_INPUTS, Candidate, Evaluation, Score, TextSize, TokenUse
from mmbpe.runtime.budget import Needs
from mmbpe.runtime.pool.processes import start_workers
from mmbpe.runtime.progress import BYTES, show_progress
from mmbpe.runtime.run_options import RunOptions
from mmbpe.runtime.sizes import MIB
from mmbpe.tokenizer.loading import UnusedPattern
from mmbpe.tokenizer.loading_budget import LoadingBudget
from mmbpe.tokenizer.tokenizer import as_tokenizer, model_of

_BYTES_WORTH_A_WORKER = 2 * MIB  # for each tokenizer


def candidates_of(names: Sequence[str], pattern: str | None, run: RunOptions) -> list[Candidate]:
    """`pattern` is for those whose files hold none. It is refused if it applies to none."""
    candidates, refusals = [], []
    for name in names:
        try:
            tokenizer = as_tokenizer(name, pattern, LoadingBudget(run), for_ids=False)
        except UnusedPattern as refusal:
            refusals.append(refusal)
            tokenizer = as_tokenizer(name, None, LoadingBudget(run), for_ids=False)
        candidates.append(Candidate(name, tokenizer))
    if len(refusals) == len(names):
        raise refusals[0]
    return candidates


def evaluate(
    corpora: Sequence[tuple[str, Corpus]],
    candidates: Sequence[Candidate],
    run: RunOptions,
    baseline: int = 0,
) -> Evaluation:
    """`corpora` come with their names. `baseline` is the place of one of `candidates`."""
    tokenizers = [candidate.tokenizer for candidate in candidates]
    counts = sum(8 * tokenizer.vocab_size for tokenizer in tokenizers) * (len(corpora) + 2)
    own = Needs(driver=standing_memory(tokenizers) + counts, tables=least_table_memory(tokenizers))
    refuse_idle_options([corpus for _, corpus in corpora])
    audits = [Audit(corpus.options.on_error) for _, corpus in corpora]
    surveys = [corpus.survey(run, own) for _, corpus in corpora]
    sizes = [survey.bytes for survey in surveys]
    size = None if None in sizes else sum(filter(None, sizes))
    needs = replace(
        max((survey.needs for survey in surveys), key=lambda needs: needs.total),
        most_workers=size and size * len(tokenizers) // _BYTES_WORTH_A_WORKER + 1,
    )
    sums = [_nothing(candidates) for _ in corpora]
    first_samples: dict[int, tuple[int, list[str]]] = {}
    with (
        tempfile.TemporaryDirectory(prefix="mmbpe-eval-") as scratch,
        start_workers(run, needs) as pool,
        show_progress("Evaluating", size, BYTES, enabled=run.progress),
    ):
        tasks = _tasks(
            [corpus for _, corpus in corpora], surveys, Path(scratch), pool.shares.workers
        )
        for task, measures in pool.map(Measure(tokenizers), tasks):
            _add(sums[task.input], measures)
            if measures.samples:
                found = task.number, measures.samples
                first_samples[task.input] = min(first_samples.get(task.input, found), found)
            for piece, account in zip(task.pieces, measures.accounts, strict=True):
                audits[task.input].enter(piece, account)
                piece.source.discard()

    total = _nothing(candidates)
    said: list[str] = []
    for (_, corpus), measures, audit, survey in zip(corpora, sums, audits, surveys, strict=True):
        read = corpus.account_with(audit.close(survey.bytes))
        replace(read, columns=[] if read.columns == said else read.columns).report()
        said = read.columns
        _add(total, measures)
    if not total.text.bytes:
        raise Error("The inputs hold no text. Check the paths and the reading options.")
    for candidate, use in zip(candidates, total.uses, strict=True):
        if use.dropped_bytes:
            fate = model_of(candidate.tokenizer).fate_of_uncovered(use.dropped_bytes)
            warn(f"{candidate.name} {fate}, which flatters its bytes per token.")

    def scores(name: str, measures: Measures) -> list[Score]:
        pairs = zip(candidates, measures.uses, strict=True)
        baseline_tokens = measures.uses[baseline].tokens
        return [
            Score(name, measures.text, candidate, use, baseline_tokens) for candidate, use in pairs
        ]

    samples = [
        (corpora[number][0], sample)
        for number, (_, found) in sorted(first_samples.items())
        for sample in found[: max(SAMPLES // len(corpora), 1)]
    ]
    return Evaluation(
        by_input=[scores(name, each) for (name, _), each in zip(corpora, sums, strict=True)],
        totals=scores(ALL_INPUTS, total),
        baseline=candidates[baseline].name,
        unreachable=[unreachable_ids(tokenizer) for tokenizer in tokenizers],
        samples=samples[:SAMPLES],
    )


def _tasks(
    corpora: list[Corpus], surveys: list[Survey], scratch: Path, workers: int
) -> Iterator[EvalTask]:
    for number, (corpus, survey) in enumerate(zip(corpora, surveys, strict=True)):
        groups = group_pieces(corpus.pieces(None, scratch / str(number)), survey.bytes, workers)
        yield from (EvalTask(number, *numbered) for numbered in enumerate(groups))


def _nothing(candidates: Sequence[Candidate]) -> Measures:
    uses = [TokenUse.none(candidate.tokenizer.vocab_size) for candidate in candidates]
    return Measures(TextSize(), [], [], uses)


def _add(total: Measures, more: Measures) -> None:
    total.text.add(more.text)
    for use, other in zip(total.uses, more.uses, strict=True):
        use.add(other)
