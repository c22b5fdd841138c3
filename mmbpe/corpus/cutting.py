"""Cuts long documents where that leaves their words as they are."""

from collections.abc import Iterable, Iterator
from typing import Protocol, runtime_checkable

from mmbpe.corpus.batch import BATCH_BYTES, Batch, batch_of
from mmbpe.corpus.memory import (
    BYTES_PER_UNCUT_BYTE,
    BYTES_PER_WHOLE_RECORD_BYTE,
    Held,
    MemoryClaims,
)


class CutFinder(Protocol):
    """Finds where a document can be cut in two without changing its words."""

    def cut_within(self, window: bytes) -> int | None:
        """A safe position in any stretch of a document, whatever lies outside it."""

    def last_cut(self, text: bytes) -> int | None:
        """A late safe position above 0, in text that begins at a document's start or a cut."""


@runtime_checkable
class LimitsWords(Protocol):
    """The cutter of a job that takes no word above some length, whatever its budget."""

    def follow_word(self, size: int, window: bytes, name: str) -> int:
        """A word's length, which was `size` before `window`. Refuses one that is too long."""


class AnyCharacter:
    """A cutter for measuring text, where the words do not matter."""

    def cut_within(self, window: bytes) -> int | None:
        return next((at for at, byte in enumerate(window) if byte & 0xC0 != 0x80), None)

    def last_cut(self, text: bytes) -> int | None:
        return len(text) or None


def safely_cut(
    batches: Iterable[Batch],
    cutter: CutFinder | None,
    name: str,
    claims: MemoryClaims,
    *,
    are_records: bool = False,
) -> Iterator[Batch]:
    """In `batches`, a long document is cut anywhere. Without a cutter, each comes out whole."""
    what = (
        f"a record of {name} that is read whole"
        if are_records
        else f"text in {name} that cannot be cut"
    )
    copies = BYTES_PER_WHOLE_RECORD_BYTE if are_records else BYTES_PER_UNCUT_BYTE
    held = Held(claims, what, copies, "Divide it, or pass --max-doc-chars.")
    first: Batch | None = None  # the part in which the held text began
    next_try = word = 0

    def flush(*, unfinished: bool) -> Iterator[Batch]:
        nonlocal first, next_try
        assert first is not None
        if held.size or not unfinished:
            yield batch_of([held.take()], first.continued, unfinished, first.columns)
            held.release()
            first, next_try = first._replace(continued=True) if unfinished else None, 0

    for part in batches:
        if not part.continued and not part.unfinished:
            yield part
            continue
        first, text = first or part._replace(data=b""), part.data
        if cutter and held.size > BATCH_BYTES and (cut := cutter.cut_within(text)):
            held.add(text[:cut])
            yield from flush(unfinished=True)
            text = text[cut:]
        is_long = held.size > BATCH_BYTES and isinstance(cutter, LimitsWords)
        word = cutter.follow_word(word, text, name) if is_long else 0  # type: ignore[union-attr]
        held.add(text)
        if not part.unfinished:
            yield from flush(unfinished=False)
        elif cutter and held.beside is None and held.size > next_try:
            # This looks at the whole stretch, so it is tried ever more rarely.
            next_try, text = held.size + held.size // 2, held.take()
            if cut := cutter.last_cut(text):
                held.add(text[:cut])
                yield from flush(unfinished=True)
            held.add(text[cut:])
            del text
    if first:  # the piece ends at a cut that the planner found
        yield from flush(unfinished=True)
