"""Word counts: a flat JSON object, or lines of a word, a tab and a count."""

import json
import re
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np

from mmbpe.corpus.account import Unusable
from mmbpe.corpus.batch import BATCH_BYTES, COUNT, Batch, batch_of
from mmbpe.corpus.context import ReadContext, peek
from mmbpe.corpus.formats.format import Format
from mmbpe.corpus.formats.json import relined
from mmbpe.corpus.formats.registry import kind_of
from mmbpe.corpus.memory import BYTES_PER_UNCUT_BYTE, whole_lines
from mmbpe.corpus.sources.decoding import MARK_INVALID
from mmbpe.errors import Error

_JSON_START = re.compile(rb'\s*\{\s*["}]')
_TSV_START = re.compile(rb"[^\n]*\t\d+\r?(\n|\Z)")
_COUNT = rb"\s*(\d{1,19})(?:\.0*)?\s*"
_TSV_ENTRY = re.compile(rb"(.+)\t" + _COUNT, re.DOTALL)
_JSON_ENTRY = re.compile(rb'\s*"((?:[^"\\\0-\x1f]++|\\.)++)"\s*:' + _COUNT)
_LARGEST_COUNT = 2**63 - 1
_WORDS_AT_ONCE = 1 << 14


class Counts(Format):
    def read(self, context: ReadContext) -> Iterator[Batch]:
        context.account.cutoff = _cutoff(context)
        head, blocks = peek(context.text_blocks())
        extension = context.parsing.extension
        looks_like_json = _JSON_START.match(head) and not _TSV_START.match(head)
        if extension == ".json" or (looks_like_json and extension != ".tsv"):
            return _batches(context, relined(context, blocks, "{"), _json_entry, "entry")
        return _batches(context, blocks, _tsv_entry, "line")

    def other_checksums(self, context: ReadContext) -> list[str]:
        return [str(_cutoff(context))]


def _batches(
    context: ReadContext,
    blocks: Iterator[bytes],
    parse: Callable[[bytes], tuple[bytes, int] | None],
    noun: str,
) -> Iterator[Batch]:
    lines = (
        match[0]
        for block in whole_lines(blocks, context.name, context.claims, BYTES_PER_UNCUT_BYTE + 4)
        for match in re.finditer(rb"[^\n]*\n", block)
    )
    words: list[bytes] = []
    counts: list[int] = []
    size = 0
    for number, line in enumerate(lines, 1):
        entry = parse(line)
        is_bad = not line.isspace() if entry is None else entry[1] > _LARGEST_COUNT
        if entry and entry[1] and not is_bad:
            words.append(entry[0])
            counts.append(entry[1])
            size += len(line)
        elif entry and not is_bad:
            context.leave_out(1, "count of 0")
        if is_bad or size >= BATCH_BYTES or len(words) >= _WORDS_AT_ONCE:
            yield batch_of(words, columns={COUNT: np.array(counts, np.int64)})
            words, counts, size = [], [], 0
        if is_bad:
            context.skip(noun, number, Unusable("not a word with a whole count from 0 to 2^63 - 1"))
    yield batch_of(words, columns={COUNT: np.array(counts, np.int64)})


def _tsv_entry(line: bytes) -> tuple[bytes, int] | None:
    match = _TSV_ENTRY.fullmatch(line)
    return (match[1], int(match[2])) if match else None


def _json_entry(line: bytes) -> tuple[bytes, int] | None:
    if not (match := _JSON_ENTRY.fullmatch(line)):
        return None
    word = match[1]
    if b"\\" in word:
        try:
            word = json.loads(f'"{word.decode(errors=MARK_INVALID)}"').encode(errors=MARK_INVALID)
        except ValueError:
            return None
    return word, int(match[2])


def _cutoff(context: ReadContext) -> int | None:
    """The count below which ffbpe cut its words, from the manifest that it writes beside them."""
    name = Path(context.name)
    stem = Path(name.stem).stem if kind_of(name.name).compression else name.stem
    if (manifest := context.source.beside(f"{stem}.manifest.json")) is None:
        return None
    try:
        bigrams = json.loads(manifest.read()).get("unicode_bigrams") or {}
        cutoff = bigrams.get("cutoff_freq")
        return None if cutoff is None else int(cutoff)
    except (ValueError, TypeError, AttributeError, OverflowError, RecursionError):
        raise Error(
            f"{manifest.name} is not a manifest of word counts. Mend or remove it."
        ) from None
