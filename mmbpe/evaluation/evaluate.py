"""`mmbpe eval`: workers stream the inputs through each tokenizer, and their counts are summed."""

import tempfile
from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

import numpy as np

from mmbpe.corpus.audit import Audit
from mmbpe.corpus.batch import COUNT, Batch
from mmbpe.corpus.corpus import Corpus, Survey, refuse_idle_options
from mmbpe.corpus.cutting import AnyCharacter, safely_cut
from mmbpe.corpus.memory import MemoryClaims
from mmbpe.corpus.piece import Piece, PieceReader
from mmbpe.corpus.plan import group_pieces
from mmbpe.corpus.sources.remote.addresses import shown
from mmbpe.errors import Error, warn
from mmbpe.evaluation.reach import unreachable_ids
from mmbpe.evaluation.scores import ALL_INPUTS, Candidate, Evaluation, Score, TextSize, TokenUse
from mmbpe.pretokenize.cuts import Cutter
from mmbpe.pretokenize.normalizers import class_mask, code_points
from mmbpe.runtime import budget
from mmbpe.runtime.arrays import Int32s, Int64s, bounds_of
from mmbpe.runtime.budget import Needs, RunOptions
from mmbpe.runtime.integrity import Json
from mmbpe.runtime.pool.processes import start_workers
from mmbpe.runtime.progress import BYTES, show_progress
from mmbpe.runtime.sizes import MIB
from mmbpe.tokenizer.encoder import BatchEncoder, encoder_memory
from mmbpe.tokenizer.loading import UnusedPattern
from mmbpe.tokenizer.loading_budget import LoadingBudget
from mmbpe.tokenizer.token_bounds import cutter_of
from mmbpe.tokenizer.tokenizer import Tokenizer, as_tokenizer, decoder_of, model_of

SAMPLES = 6

_SAMPLE_CHARACTERS = 400
_BATCH_MEMORY = 32 * MIB  # one ordinary batch as ids, and as text again
_LEAST_WORD_CACHE, _MOST_WORD_CACHE = 4 * MIB, 64 * MIB

_BYTES_WORTH_A_WORKER = 2 * MIB  # for each tokenizer


class EvalTask(NamedTuple):
    input: int
    number: int  # among the tasks of its input
    pieces: list[Piece]


class Measures(NamedTuple):
    text: TextSize
    samples: list[str]
    accounts: list[Json]  # by piece
    uses: list[TokenUse]  # by tokenizer


def _standing_memory(tokenizers: list[Tokenizer]) -> int:
    """Of the encoders and decoders, without their caches of words."""
    return 2 * sum(encoder_memory(model_of(tokenizer)) for tokenizer in tokenizers)


@dataclass
class Measure:
    """The encoders and their caches of words serve the next task too."""

    tokenizers: list[Tokenizer]
    _meters: list["_TokenMeter"] = field(default_factory=list)

    def __call__(self, task: EvalTask) -> Measures:
        room = budget.table_memory() - _standing_memory(self.tokenizers) - _BATCH_MEMORY
        cache_bytes = min(room // len(self.tokenizers), _MOST_WORD_CACHE)
        if not self._meters or cache_bytes < self._meters[0].cache_bytes:
            self._meters.clear()  # the old ones go before the new ones come
            self._meters += [_TokenMeter(tokenizer, cache_bytes) for tokenizer in self.tokenizers]
        text, read = _TextMeter(), PieceReader(task.pieces, AnyCharacter())
        uses = [TokenUse.none(tokenizer.vocab_size) for tokenizer in self.tokenizers]
        cutters, name = [meter.cutter for meter in self._meters], task.pieces[0].source.name
        for number, batch in _cut_for_each(cutters, map(text.add, read), name):
            self._meters[number].add(batch, uses[number])
        return Measures(text.size, text.samples, read.accounts, uses)


def _cut_for_each(
    cutters: list[Cutter], batches: Iterator[Batch], name: str
) -> Iterator[tuple[int, Batch]]:
    """The text is read once, though where a long document may be cut differs by the rules."""
    queues: list[deque[Batch]] = [deque() for _ in cutters]

    def drawn(own: deque[Batch]) -> Iterator[Batch]:
        while own or (batch := next(batches, None)) is not None:
            for queue in () if own else queues:
                queue.append(batch)  # type: ignore[arg-type]
            yield own.popleft()

    live = {
        k: safely_cut(drawn(queues[k]), cutter, name, MemoryClaims())
        for k, cutter in enumerate(cutters)
    }
    while live:
        furthest_behind = max(live, key=lambda number: len(queues[number]))
        if (ready := next(live[furthest_behind], None)) is None:
            del live[furthest_behind]
        else:
            yield furthest_behind, ready


def _weights(batch: Batch) -> Int64s:
    """How often each document counts: once, unless it is a word with a count."""
    return batch.columns.get(COUNT, np.ones(batch.size, np.int64))


class _TextMeter:
    """Measures what is the same for every tokenizer."""

    def __init__(self) -> None:
        self.size = TextSize()
        self.samples: list[str] = []
        self._ended_in_word = False

    def add(self, batch: Batch) -> Batch:
        weights, offsets = _weights(batch), batch.offsets
        codes = np.frombuffer(batch.data, np.uint8)
        if batch.data.isascii():
            in_word = ~class_mask("whitespace").take(codes)
        else:
            offsets = bounds_of(codes & 0xC0 != 0x80, np.int32)[offsets]  # in characters
            in_word = ~class_mask("whitespace").take(code_points(batch.data.decode()))
        self.size.documents += int(weights.sum()) - batch.continued
        self.size.bytes += int(np.diff(batch.offsets) @ weights)
        self.size.characters += int(np.diff(offsets) @ weights)
        self.size.words += int(self._words(in_word, offsets, batch.continued) @ weights)
        for index, document in enumerate(batch.documents()):
            if len(self.samples) == SAMPLES:
                break
            if document.strip() and (index or not batch.continued):
                head = document[: 4 * _SAMPLE_CHARACTERS].decode(errors="ignore")
                self.samples.append(head[:_SAMPLE_CHARACTERS])
        return batch

    def _words(self, in_word: np.ndarray, offsets: Int32s, continued: bool) -> Int64s:
        """By document, how many words begin in it."""
        follows_word = np.r_[False, in_word]
        ended_in_word = bool(follows_word[-1])
        follows_word[offsets] = False
        follows_word[0] = continued and offsets[1] > 0 and self._ended_in_word
        self._ended_in_word = ended_in_word
        return np.diff(np.searchsorted(np.flatnonzero(in_word & ~follows_word[:-1]), offsets))


class _TokenMeter:
    def __init__(self, tokenizer: Tokenizer, cache_bytes: int) -> None:
        self.cache_bytes = cache_bytes
        self._encoder = BatchEncoder(model_of(tokenizer), cache_bytes)
        self._decoder = decoder_of(tokenizer)
        self.cutter = cutter_of(model_of(tokenizer))
        self._last_was_changed = False

    def add(self, batch: Batch, use: TokenUse) -> None:
        dropped_before = self._encoder.dropped
        ids, offsets = self._encoder.encode(batch, allow_special=False)
        use.dropped_bytes += self._encoder.dropped - dropped_before
        weights = _weights(batch)
        np.add.at(use.counts, ids, weights.repeat(np.diff(offsets)))
        changed = self._changed_documents(batch, ids, offsets)
        if batch.continued and self._last_was_changed:  # and is counted already
            changed[0] = True
            use.changed_documents -= 1
        use.changed_documents += int(weights[changed].sum())
        self._last_was_changed = any(changed[-1:])

    def _changed_documents(self, batch: Batch, ids: Int32s, offsets: Int32s) -> list[bool]:
        numbers, decode = ids.tolist(), self._decoder.decode
        spans = zip(pairwise(offsets.tolist()), batch.documents(), strict=True)
        return [
            document != decode(numbers[start:end], is_start=index > 0 or not batch.continued)
            for index, ((start, end), document) in enumerate(spans)
        ]


def candidates_of(
    names: Sequence[str], pattern: str | None, run: RunOptions, storage_options: Json
) -> list[Candidate]:
    """`pattern` is for those whose files hold none. It is refused if it applies to none."""
    candidates, refusals = [], []
    load = partial(as_tokenizer, for_ids=False, storage_options=storage_options)
    for name in names:
        try:
            tokenizer = load(name, pattern, LoadingBudget(run))
        except UnusedPattern as refusal:
            refusals.append(refusal)
            tokenizer = load(name, None, LoadingBudget(run))
        candidates.append(Candidate(shown(name), tokenizer))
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
    standing = _standing_memory(tokenizers)
    tables = standing + _BATCH_MEMORY + _LEAST_WORD_CACHE * len(tokenizers)
    own = Needs(driver=standing + counts, tables=tables)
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
