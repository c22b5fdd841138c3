"""The words as files of token ids, which each round brings up to date and a restart finds."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import TypeAlias

import numpy as np

from mmbpe.errors import Error
from mmbpe.kernels.fragment_book import FragmentBook
from mmbpe.kernels.learned_merges import LearnedMerges
from mmbpe.kernels.merge_list import MergeList
from mmbpe.runtime import progress
from mmbpe.runtime.arrays import Int64s, view
from mmbpe.runtime.files import attempt_path, delete, explained_os_errors, move
from mmbpe.runtime.integrity import json_checksum
from mmbpe.runtime.pool.pool import Pool
from mmbpe.store.chunks import PAGE_SYMBOLS
from mmbpe.store.words import WordList
from mmbpe.tokenizer.model import Model
from mmbpe.training.bpe.limits import words_with
from mmbpe.training.bpe.pages import Page, read_pages, read_sections, writing_sections
from mmbpe.training.mix import WeightedChunk, shared_out

_FILES_OF_A_WORKER = 4

_MOST_JOINED_SYMBOLS = PAGE_SYMBOLS * 5 // 4

_Places: TypeAlias = Iterator[tuple[FragmentBook, Page]]


@dataclass(frozen=True)
class WordFile:
    source: WeightedChunk
    stem: Path
    merges: int | None = None  # how many learned merges it has seen; None before it is written

    @property
    def path(self) -> Path:
        return self.stem.with_name(f"{self.stem.name}.{self.merges}")

    def after(self, merges: int | None) -> "WordFile":
        return replace(self, merges=merges)


Portion = list[WordFile]  # what one task works on, in the order of the texts


def portions_of(
    sources: list[WeightedChunk], folder: Path, merges: int, pool: Pool
) -> list[Portion]:
    """A portion for each worker, with the files that a stopped run left in `folder`.

    They only save time: one that is damaged, or ahead of the `merges` known, is made again.
    """
    with explained_os_errors(folder):
        folder.mkdir(exist_ok=True)
        left = set(folder.iterdir())
    found = sorted(
        (int(path.suffix[1:]), path.stem) for path in left if path.suffix[1:].isdecimal()
    )
    latest = {stem: seen for seen, stem in found if seen <= merges}
    files = []
    parts = _parts_of_a_chunk(len(sources), pool.shares.workers)
    for number, whole in enumerate(sources):
        content = [number, whole.chunk.checksum, whole.factor, whole.above, whole.ties]
        for source in whole.divided(parts):
            pages = [source.pages.start, source.pages.stop] if source.pages else []
            stem = json_checksum(content + pages)[:16]
            files.append(WordFile(source, folder / stem, latest.get(stem)))
    portions = shared_out(files, pool.shares.workers, lambda file: file.source)
    portions = [sorted(each, key=lambda file: file.source.text) for each in portions]
    if latest:
        portions = [checked for _, checked in pool.map(_without_damaged, portions)]
    with explained_os_errors(folder):
        for path in left.difference(file.path for portion in portions for file in portion):
            path.unlink()
    return portions


def _parts_of_a_chunk(chunks: int, workers: int) -> int:
    """So that each worker has a few files, unless whole chunks already share out evenly."""
    return -(-_FILES_OF_A_WORKER * workers // chunks) if chunks % workers else 1


def _without_damaged(portion: Portion) -> Portion:
    return [file if _is_whole(file.path) else file.after(None) for file in portion]


def _is_whole(path: Path) -> bool:
    try:
        for _ in read_pages(path):
            pass
    except Error:
        return False
    return True


@dataclass
class Merging:
    scratch: Path
    merges: int  # learned so far
    new_keys: Int64s  # of the last of them: all that some file has not seen yet
    vocab_size: int  # with those merges
    start: Model | None  # if a source has no file yet
    first_bytes: bytes  # if there are any, a word without one of them is left out
    _appliers: dict[int, LearnedMerges] = field(default_factory=dict)

    def pages(self, portion: Portion, cuts: Path | None) -> Iterator[tuple[int, Page]]:
        """The words with every merge, each page with its text. The files are rewritten meanwhile.

        With the `cuts` that the new merges were learned from, only distinct fragments are merged.
        """
        places = self._places(cuts) if cuts else None
        for words in portion:
            new = words.after(self.merges).path
            if new.exists():  # this task, or the whole run, is being run again
                pages, places = read_pages(new), None
            else:
                pages = self._rewritten(words, places, new)
            for page in pages:
                yield words.source.text, page

    def _rewritten(self, words: WordFile, places: _Places | None, new: Path) -> Iterator[Page]:
        pages = self._spelled(words) if words.merges is None else read_pages(words.path)
        if places:
            pages = (_spliced(page, *next(places)) for page in pages)
        else:
            pages = (self._merged(page, self.merges - (words.merges or 0)) for page in pages)
        draft = attempt_path(self.scratch, ".words")
        with writing_sections(draft) as writer:
            for page in _refilled(pages):
                writer.add_page(page)
                yield page
            writer.end_section(words.source.text)
        move(draft, new)
        delete(words.path)

    def _places(self, cuts: Path) -> _Places:
        """For each page of words, where its fragments are and what became of them."""
        for section in read_sections(cuts):
            book = FragmentBook(section.fragment_count)
            for page in section.fragments:
                book.add(self._merged(page, len(self.new_keys)).symbols)
            for page in section.pages:
                yield book, page

    def _merged(self, page: Page, unseen: int) -> Page:
        """With the last `unseen` merges. Only after a restart do files differ in that."""
        if not unseen:
            return page
        if unseen not in self._appliers:
            self._appliers.clear()
            first_id = self.vocab_size - unseen
            self._appliers[unseen] = LearnedMerges(self.new_keys[-unseen:], first_id)
        return Page.of(self._appliers[unseen].merge_words(page.symbols), page.weights)

    def _spelled(self, words: WordFile) -> Iterator[Page]:
        for each in words.source.read():
            progress.keep_alive()
            yield self._speller(words_with(self.first_bytes, each) if self.first_bytes else each)

    @cached_property
    def _speller(self) -> "Speller":
        assert self.start is not None
        return Speller(self.start)


def _spliced(page: Page, book: FragmentBook, places: Page) -> Page:
    return Page.of(book.splice(page.symbols, *places), page.weights)


def _refilled(pages: Iterator[Page]) -> Iterator[Page]:
    """Merging shrinks the pages, and each has a fixed cost. So short ones are joined."""
    held: list[Page] = []
    for page in pages:
        if held and sum(len(each.symbols) for each in (*held, page)) > _MOST_JOINED_SYMBOLS:
            yield Page.joined(held)
            held = []
        held.append(page)
        if 2 * len(page.symbols) > _MOST_JOINED_SYMBOLS:  # so that no long word waits in memory
            yield Page.joined(held)
            held = []
    if held:
        yield Page.joined(held)


class Speller:
    """Turns words into the tokens of the model that training starts from."""

    def __init__(self, model: Model) -> None:
        self._alphabet = model.alphabet()
        merges = model.bpe().merges
        self._merges = MergeList(merges.ravel()) if len(merges) else None

    def __call__(self, words: WordList) -> Page:
        symbols = view(self._alphabet.spell_words(words.data, words.bounds), np.int32)
        if self._merges is None:
            return Page(symbols, words.counts)
        return Page.of(*self._merges.merge_words(symbols, words.counts))
