"""What happens to documents between their format and their job: filters, and cuts in length."""

import sys
from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass, fields
from functools import cached_property
from itertools import pairwise
from typing import TYPE_CHECKING

import numpy as np
import xxhash
from numpy.typing import NDArray

from mmbpe.corpus.account import Account
from mmbpe.corpus.batch import Batch, Columns, character_start
from mmbpe.corpus.options import ReadOptions
from mmbpe.runtime.sizes import KIB

if TYPE_CHECKING:
    from mmbpe.corpus.where import Expression

# A document is sampled by this much of its start, so that a huge one need not be held.
_HASHED_BYTES = 128 * KIB


@dataclass(frozen=True)
class Step(ABC):
    """Its fields are options of `ReadOptions`. It applies if the first is given."""

    @property
    def columns(self) -> tuple[str, ...]:
        """The user's columns that the batches must carry. A step with none goes by the text."""
        return ()

    @property
    def needs_text(self) -> bool:
        """Whether the text has a say in which documents are left."""
        return not self.columns

    @abstractmethod
    def __call__(self, batches: Iterator[Batch], account: Account) -> Iterator[Batch]:
        """A long document comes in parts, of which the first has at least 256 KiB."""


class Filter(Step):
    @abstractmethod
    def keeps(self, batch: Batch) -> NDArray[np.bool_]:
        """For each document. What it says of a later part of a long one is ignored."""

    def may_keep(self, bounds: Columns) -> bool:
        """False spares reading some records, whose columns have these least and greatest values."""
        return True

    @property
    def reason(self) -> str:
        return "--" + fields(self)[0].name.replace("_", "-")

    def __call__(self, batches: Iterator[Batch], account: Account) -> Iterator[Batch]:
        is_kept = False  # the latest document
        for batch in batches:
            kept = self.keeps(batch)
            if batch.continued:
                kept[0] = is_kept
            is_kept = kept[-1]
            if dropped := int(np.count_nonzero(~kept[: batch.size - batch.unfinished])):
                account.reasons[self.reason] += dropped
            if kept.any():
                yield batch if kept.all() else batch.where(kept)


@dataclass(frozen=True)
class Where(Filter):
    where: str

    @cached_property
    def _expression(self) -> "Expression":
        from mmbpe.corpus.where import Expression

        return Expression(self.where)

    @property
    def columns(self) -> tuple[str, ...]:
        return tuple(self._expression.columns)

    def keeps(self, batch: Batch) -> NDArray[np.bool_]:
        return self._expression.holds({path: batch.columns[f".{path}"] for path in self.columns})

    def may_keep(self, bounds: Columns) -> bool:
        return self._expression.may_hold(bounds)


@dataclass(frozen=True)
class RandomSample(Filter):
    sample: float
    seed: int

    def keeps(self, batch: Batch) -> NDArray[np.bool_]:
        # Mixed first, since xxh3 treats short inputs much alike under seeds that are close.
        seed = xxhash.xxh3_64_intdigest(str(self.seed).encode())
        threshold, data = int(self.sample * 2**64), memoryview(batch.data)
        starts = (
            data[start : min(end, start + _HASHED_BYTES)]
            for start, end in pairwise(batch.offsets.tolist())
        )
        return np.array([xxhash.xxh3_64_intdigest(start, seed) < threshold for start in starts])


@dataclass(frozen=True)
class Shorten(Step):
    max_doc_chars: int

    def __call__(self, batches: Iterator[Batch], account: Account) -> Iterator[Batch]:
        room = 0  # characters left for the latest document
        for batch in batches:
            if batch.continued and not room:  # such a part comes alone
                continue
            is_partial = batch.continued or batch.unfinished
            if is_partial or np.diff(batch.offsets).max() > self.max_doc_chars:
                documents = []
                for document in batch.documents():
                    room = room if batch.continued else self.max_doc_chars
                    text = str(memoryview(document)[: 4 * room], "utf-8", "ignore")[:room]
                    documents.append(text.encode())
                    room -= len(text)
                batch = batch.with_documents(documents)
            yield batch._replace(unfinished=batch.unfinished and room > 0)


@dataclass(frozen=True)
class Limit(Step):
    """What is left of the limits at the start of one piece. The planner adds it."""

    max_docs: int | None
    max_bytes: int | None

    @property
    def needs_text(self) -> bool:
        return self.max_bytes is not None

    def __call__(self, batches: Iterator[Batch], account: Account) -> Iterator[Batch]:
        """The document that crosses `max_bytes` is cut before a character."""
        taken, most, bytes_left = 0, self.max_docs or sys.maxsize, self.max_bytes or sys.maxsize
        for batch in batches:
            if taken + batch.size - batch.unfinished < most and len(batch.data) < bytes_left:
                taken += batch.size - batch.unfinished
                bytes_left -= len(batch.data)
                yield batch
                continue
            batch = batch.slice(0, min(most - taken, batch.size))
            if len(batch.data) >= bytes_left:
                end = character_start(batch.data, bytes_left)
                batch = batch.slice(0, max(int(batch.offsets.searchsorted(end)), batch.continued))
                batch = batch._replace(data=batch.data[:end], offsets=batch.offsets.clip(max=end))
            # What was read beyond the limit is no more part of the corpus than what was not.
            account.records = taken + batch.size + account.reasons.total() - account.skipped
            account.lacking.clear()
            if batch.size:
                yield batch._replace(unfinished=False)
            return


STEPS: tuple[type[Step], ...] = (Where, RandomSample, Shorten)  # in the order that they apply


def steps_for(options: ReadOptions) -> tuple[Step, ...]:
    given = ((step, [getattr(options, each.name) for each in fields(step)]) for step in STEPS)
    return tuple(step(*values) for step, values in given if values[0])
