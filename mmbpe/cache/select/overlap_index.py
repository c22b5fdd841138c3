"""Decides what to look for of each benchmark item, and fills tables with it.

Each field gives its runs of ids, but for those with too few words. What stands before or after a
text changes its first and last tokens, so a field with no run clear of both ends is also looked for
as a phrase: by its bytes, whatever their tokens.
"""

import json
import re
from collections.abc import Iterable
from itertools import islice
from pathlib import Path

import numpy as np

from mmbpe.cache.select.benchmark import Items
from mmbpe.cache.select.overlap_table import Ids, Table, write_spellings
from mmbpe.corpus.batch import batch_of, character_start
from mmbpe.kernels import ngrams, phrases
from mmbpe.runtime import budget
from mmbpe.runtime.arrays import Int64s, bounds_of, view
from mmbpe.runtime.files import delete
from mmbpe.runtime.integrity import Json
from mmbpe.runtime.sizes import MIB
from mmbpe.tokenizer.decoder import Decoder
from mmbpe.tokenizer.encoder import AllowSpecial, BatchEncoder, encoder_memory
from mmbpe.tokenizer.model import Model

_EDGE_TOKENS = 4  # that may change with what stands beside a text
_MOST_WORDS_OF_A_RUN = 8
# The distinct words that a phrase must have. An answer such as "None of the above" proves nothing.
_WORDS_OF_A_QUESTION, _WORDS_OF_ANOTHER_FIELD = 3, 8
_UNSPACED = "\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff\u3040-\u9fff"  # Thai to Chinese
_WORD = re.compile(rf"[{_UNSPACED}]{{1,2}}|(?:(?![{_UNSPACED}])[^\W_])+")
_SYMBOL_START = re.compile(rb"(\xe2|\xf0\x9f)[\x80-\xbf]*$")  # lines, arrows, emoji and the like
_CHARACTERS_SHOWN = 60
_WORD_CACHE, _WORKING_MEMORY, _MEMORY_OF_AN_ID = 8 * MIB, 32 * MIB, 120
_IDS_AT_ONCE = 1 << 17


def index_memory(model: Model) -> int:
    return (
        encoder_memory(model) + _MEMORY_OF_AN_ID * model.vocab_size + _WORD_CACHE + _WORKING_MEMORY
    )


class Index:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self.tables: list[Table] = []
        self.items = self.tokens = 0
        self.sought = 0  # the items that give a run or a phrase

    def path(self, name: object) -> Path:
        return self._folder / f"overlap-{name}"

    def delete_files(self) -> None:
        for path in [*self._folder.glob(self.path("*").name)]:
            delete(path)

    def described(self, items: Iterable[int]) -> dict[int, Json]:
        """The file, the record and the start of each."""
        found, passed = {}, 0
        with self.path("items").open("rb") as file:
            for item in sorted(items):
                row = json.loads(next(islice(file, item - passed, None)))
                found[item], passed = (
                    dict(zip(("file", "record", "text"), row, strict=True)),
                    item + 1,
                )
        return found


class IndexWriter:
    def __init__(
        self, index: Index, model: Model, allow_special: AllowSpecial, length: int
    ) -> None:
        self._index, self._length, self._allow_special = index, length, allow_special
        self._encoder = BatchEncoder(model, _WORD_CACHE)
        self._tokens = [*map(Decoder(model).token, range(model.vocab_size))]
        write_spellings(self._tokens, index.path("spellings"))
        self._counter = ngrams.WordCounter(np.array([*map(_kind_of, self._tokens)], np.uint8))
        self._least_words = min(-(-length // 3), _MOST_WORDS_OF_A_RUN)
        self._rest: Ids = np.empty(0, np.uint32)  # of an unfinished field
        self._last_sought = -1

    def add(self, items: Items) -> None:
        index = self._index
        self._describe(items)
        numbers = np.arange(index.items - len(items.records), index.items)
        owners = np.repeat(numbers, [*map(len, items.fields)])
        texts = [text for fields in items.fields for text in fields]
        sizes = np.array([*map(len, texts)])
        budget.claim(16 * int(sizes.sum()), f"for text in {items.name} that cannot be cut")
        ids, bounds = self._encoded(texts, items.continued)
        index.tokens += len(ids)
        if items.continued:
            ids = np.concatenate([self._rest, ids])
            bounds[1:] += len(self._rest)
        self._rest = ids[max(bounds[-2], len(ids) - self._length + 1) :].copy()
        runs, inner_runs = self._add_runs(ids, bounds, owners)
        may_be_phrase = (sizes >= phrases.SHORTEST) & (inner_runs == 0)
        may_be_phrase[0] &= not items.continued
        may_be_phrase[-1] &= not items.unfinished
        is_question = np.diff(owners, prepend=-1) > 0
        found, finders = [], []
        for field in np.flatnonzero(may_be_phrase).tolist():
            is_enough = is_question[field] or runs[field]
            words = _WORDS_OF_A_QUESTION if is_enough else _WORDS_OF_ANOTHER_FIELD
            if phrase := self._phrase(texts[field], ids[bounds[field] : bounds[field + 1]], words):
                found.append(phrase)
                finders.append(int(owners[field]))
        self._table_for(0).add_phrases(found, finders)
        spaced = np.flatnonzero((runs > 0) & (np.arange(len(texts)) >= items.continued))
        self._add_openings([texts[field] for field in spaced.tolist()], owners[spaced])
        if sought := {*owners[runs > 0].tolist(), *finders} - {self._last_sought}:
            index.sought, self._last_sought = index.sought + len(sought), max(sought)

    def finish(self) -> None:
        self._index.tables = [table for table in self._index.tables if not table.is_empty]
        for table in self._index.tables:
            table.finish()

    def _describe(self, items: Items) -> None:
        rows = [*zip(items.records, items.fields, strict=True)][items.continued :]
        with self._index.path("items").open("a", encoding="ascii") as file:
            for record, fields in rows:
                start = fields[0].lstrip()[: 4 * _CHARACTERS_SHOWN + 4].decode(errors="ignore")
                start = start[:_CHARACTERS_SHOWN] + "..." * (len(start) > _CHARACTERS_SHOWN)
                file.write(json.dumps([items.name, record, start]) + "\n")
        self._index.items += len(rows)

    def _encoded(self, texts: list[bytes], continued: bool = False) -> tuple[Ids, Int64s]:
        batch = batch_of(texts, continued)
        ids, bounds = self._encoder.encode(batch, allow_special=self._allow_special)
        return ids.view(np.uint32), bounds.astype(np.int64)

    def _add_runs(self, ids: Ids, bounds: Int64s, owners: Int64s) -> Int64s:
        """For each text, how many runs it gave, and how many of them are clear of its ends."""
        counts, length = np.zeros((2, len(owners)), np.int64), self._length
        for low in range(0, len(ids) - length + 1, _IDS_AT_ONCE):
            part, edges = ids[low : low + _IDS_AT_ONCE + length - 1], bounds - low
            within = edges.clip(0, len(part))
            words = view(self._counter.count(part, length), np.int32)
            has_room = np.repeat(within[1:], np.diff(within))[: len(words)] - length
            counts_for_run = (words >= self._least_words) & (has_room >= np.arange(len(words)))
            starts = np.flatnonzero(counts_for_run)
            for row, edge in enumerate((0, _EDGE_TOKENS)):
                stops = starts.searchsorted(edges[1:] - length - edge, "right")
                counts[row] += (stops - starts.searchsorted(edges[:-1] + edge)).clip(0)
            inside = np.flatnonzero(np.diff(within))
            bounds_inside = np.append(within[inside], len(part))
            self._table_for(len(part)).add_runs(part, starts, bounds_inside, owners[inside])
        return counts

    def _add_openings(self, texts: list[bytes], owners: Int64s) -> None:
        """The first run of each as it is in running text, after a space."""
        size = 16 * self._length
        starts = (b" " + text[: character_start(text, min(size, len(text)))] for text in texts)
        ids, bounds = self._encoded([*starts]) if texts else (self._rest[:0], np.zeros(1, np.int64))
        firsts = np.flatnonzero(np.diff(bounds) >= self._length)
        has_word = [bool(self._tokens[id_].strip()) for id_ in ids[bounds[firsts]].tolist()]
        firsts = firsts[np.array(has_word, bool)]
        runs = ids[(bounds[firsts, None] + np.arange(self._length)).ravel()]
        self._add_runs(runs, bounds_of([self._length] * len(firsts), np.int64), owners[firsts])

    def _phrase(self, text: bytes, ids: Ids, least_words: int) -> bytes | None:
        if len(ids) > phrases.LONGEST:
            return None
        if len({*_WORD.findall(text.decode().lower())}) < least_words:
            return None
        # As the documents spell it, after the tokenizer's normalizers.
        phrase = b"".join([self._tokens[id_] for id_ in ids.tolist()]).strip()
        return phrase if phrases.SHORTEST <= len(phrase) <= phrases.LONGEST else None

    def _table_for(self, ids: int) -> Table:
        tables, path = self._index.tables, self._index.path
        if not tables or not tables[-1].has_room(ids):
            tables.append(Table(path(len(tables)), self._length, path("spellings")))
        return tables[-1]


def _kind_of(token: bytes) -> int:
    if any(map(str.isalnum, token.decode(errors="ignore"))):
        return ngrams.WORD
    if not token.lstrip(bytes(range(0x80, 0xC0))):
        return ngrams.AS_BEFORE if token else ngrams.NO_WORD
    ends_inside = token[-1] >= 0x80 and token.decode(errors="replace").endswith("\ufffd")
    return ngrams.WORD if ends_inside and not _SYMBOL_START.search(token) else ngrams.NO_WORD
