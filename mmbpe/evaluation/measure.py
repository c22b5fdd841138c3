"""Streams the inputs through each tokenizer, and keeps only counts."""

import tempfile
from collections.abc import Sequence
from itertools import pairwise
from pathlib import Path

import numpy as np

from mmbpe.corpus.batch import Batch, documents_of, size_of
from mmbpe.corpus.corpus import Corpus
from mmbpe.corpus.read_options import ReadOptions
from mmbpe.corpus.statistics import ReadStatistics
from mmbpe.errors import Error, warn
from mmbpe.evaluation.curves import compression_curve
from mmbpe.evaluation.scores import ALL_INPUTS, Candidate, Evaluation, Score, TextSize
from mmbpe.pretokenize.cuts import Cutter
from mmbpe.pretokenize.normalizers import class_mask, code_points
from mmbpe.runtime.arrays import Int32s, Int64s, bounds_of
from mmbpe.runtime.progress import BYTES, show_progress
from mmbpe.runtime.sizes import MIB, counted
from mmbpe.tokenizer.encoder import BatchEncoder
from mmbpe.tokenizer.tokenizer import decoder_of, model_of

_WORD_CACHE_BYTES = 64 * MIB
_SAMPLES = 6
_SAMPLE_CHARACTERS = 400


def evaluate(
    inputs: Sequence[str], candidates: Sequence[Candidate], options: ReadOptions, *, progress: bool
) -> Evaluation:
    corpora = [Corpus(name, None, options) for name in inputs]
    sizes = [corpus.survey().bytes for corpus in corpora]
    work = None if None in sizes else sum(filter(None, sizes)) * len(candidates)
    meters = [_TokenMeter(candidate) for candidate in candidates]
    evaluation = Evaluation()
    all_text, all_statistics = TextSize(), []
    with show_progress("Evaluating", work, BYTES, enabled=progress):
        for name, corpus in zip(inputs, corpora, strict=True):
            text = _TextMeter(samples=max(_SAMPLES // len(inputs), 1))
            all_statistics.append(_read(corpus, text, meters))
            all_text.add(text.size)
            evaluation.by_input.append([meter.finish_input(name, text.size) for meter in meters])
            evaluation.samples += [(name, sample) for sample in text.samples]
    del evaluation.samples[_SAMPLES:]
    for corpus, statistics in zip(corpora, all_statistics, strict=True):
        corpus.report(statistics)
    if not all_text.bytes:
        raise Error("The inputs hold no text. Check the paths and the reading options.")
    for meter in meters:
        evaluation.totals.append(meter.finish(all_text))
        evaluation.token_counts.append(meter.total_counts)
    return evaluation


def _read(corpus: Corpus, text: "_TextMeter", meters: list["_TokenMeter"]) -> ReadStatistics:
    """Each tokenizer reads each piece itself: where a long document may be cut differs by rules."""
    statistics = ReadStatistics()
    with tempfile.TemporaryDirectory(prefix="mmbpe-eval-") as scratch:
        for piece in corpus.pieces(None, Path(scratch)):
            for batch in piece.read(meters[0].cutter, statistics):
                text.add(batch)
                meters[0].add(batch)
            for meter in meters[1:]:
                for batch in piece.read(meter.cutter, ReadStatistics()):
                    meter.add(batch)
            piece.source.discard()
    return statistics


def _weights(batch: Batch) -> Int64s:
    """How often each document counts: once, unless it is a word with a count."""
    return np.ones(size_of(batch), np.int64) if batch.counts is None else batch.counts


class _TextMeter:
    """Measures what is the same for every tokenizer."""

    def __init__(self, samples: int) -> None:
        self.size = TextSize()
        self.samples: list[str] = []
        self._samples_wanted = samples
        self._ended_in_word = False

    def add(self, batch: Batch) -> None:
        weights = _weights(batch)
        self.size.documents += int(weights.sum()) - batch.continued
        self.size.bytes += int(np.diff(batch.offsets) @ weights)
        self.size.words += int(self._words(batch) @ weights)
        for index, document in enumerate(documents_of(batch)):
            if len(self.samples) == self._samples_wanted:
                break
            if document.strip() and (index or not batch.continued):
                head = document[: 4 * _SAMPLE_CHARACTERS].decode(errors="ignore")
                self.samples.append(head[:_SAMPLE_CHARACTERS])

    def _words(self, batch: Batch) -> Int64s:
        """By document, how many words begin in it."""
        codes = np.frombuffer(batch.data, np.uint8)
        offsets = batch.offsets
        if batch.data.isascii():
            in_word = ~class_mask("whitespace").take(codes)
        else:
            offsets = bounds_of(codes & 0xC0 != 0x80, np.int32)[offsets]  # in characters
            in_word = ~class_mask("whitespace").take(code_points(batch.data.decode()))
        follows_word = np.r_[False, in_word]
        ended_in_word = bool(follows_word[-1])
        follows_word[offsets] = False
        follows_word[0] = batch.continued and offsets[1] > 0 and self._ended_in_word
        self._ended_in_word = ended_in_word
        return np.diff(np.searchsorted(np.flatnonzero(in_word & ~follows_word[:-1]), offsets))


class _TokenMeter:
    """Counts one tokenizer's tokens, in the input at hand and in all."""

    def __init__(self, candidate: Candidate) -> None:
        model = model_of(candidate.tokenizer)
        self.total_counts = np.zeros(model.vocab_size, np.int64)
        self._candidate = candidate
        self._encoder = BatchEncoder(model, _WORD_CACHE_BYTES)
        self._decoder = decoder_of(candidate.tokenizer)
        self.cutter = Cutter(self._encoder.splitter)
        self._counts = np.zeros_like(self.total_counts)
        self._changed = self._total_changed = 0
        self._last_was_changed = False

    def add(self, batch: Batch) -> None:
        ids, offsets = self._encoder.encode(batch, allow_special=False)
        weights = _weights(batch)
        np.add.at(self._counts, ids, weights.repeat(np.diff(offsets)))
        changed = self._changed_documents(batch, ids, offsets)
        if batch.continued and self._last_was_changed:  # and is counted already
            changed[0] = True
            self._changed -= 1
        self._changed += int(weights[changed].sum())
        self._last_was_changed = any(changed[-1:])

    def finish_input(self, name: str, text: TextSize) -> Score:
        score = self._score(name, text, self._counts, self._changed)
        self.total_counts += self._counts
        self._total_changed += self._changed
        self._counts[:] = self._changed = 0
        return score

    def finish(self, text: TextSize) -> Score:
        if dropped := self._encoder.dropped:
            warn(
                f"{self._candidate.name} has no token for some of the text: "
                f"{counted(dropped, 'byte')} dropped, which flatters its bytes per token."
            )
        return self._score(ALL_INPUTS, text, self.total_counts, self._total_changed)

    def _changed_documents(self, batch: Batch, ids: Int32s, offsets: Int32s) -> list[bool]:
        numbers, decode = ids.tolist(), self._decoder.decode
        spans = zip(pairwise(offsets.tolist()), documents_of(batch), strict=True)
        return [
            document != decode(numbers[start:end], is_start=index > 0 or not batch.continued)
            for index, ((start, end), document) in enumerate(spans)
        ]

    def _score(self, name: str, text: TextSize, counts: Int64s, changed: int) -> Score:
        curve = compression_curve(model_of(self._candidate.tokenizer), counts)
        used = int(np.count_nonzero(counts))
        return Score(name, text, self._candidate, int(counts.sum()), used, changed, curve)
