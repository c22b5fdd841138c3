"""Counts the special tokens that stand in the text, and stops a job whose text is full of them."""

import logging
from collections import Counter
from dataclasses import dataclass, field
from itertools import pairwise

import numpy as np

from mmbpe.corpus.batch import Batch
from mmbpe.errors import Error, warn
from mmbpe.pretokenize.splitter import AddedTokenSearch, TextRuns
from mmbpe.runtime.arrays import Int64s
from mmbpe.runtime.integrity import Json
from mmbpe.runtime.sizes import counted
from mmbpe.tokenizer.model import Model

# The tokens after which an unfinished job is judged: by all that is done, or by one piece, which
# may be a compressed file that takes hours. With fewer, an odd file would speak for the corpus.
EARLY_JOB_TOKENS = 8_000_000
EARLY_PIECE_TOKENS = 64_000_000

_FEW_DOCUMENTS = 10
_MOST_NAMED = 5

log = logging.getLogger(__name__)


@dataclass
class SpecialCounts:
    """Of consecutive text, which may begin and end inside a document."""

    counts: dict[str, int] = field(default_factory=dict)  # by token
    documents: int = 0  # that hold any
    first: int = 0  # the numbers of the first and the last of those
    last: int = 0

    def add(self, later: "SpecialCounts", documents_before: int) -> None:
        """`later` begins after so many documents have ended. One that spans both counts once."""
        if not later.documents:
            return
        if not self.documents:
            self.first = documents_before + later.first
        elif self.last == documents_before + later.first:
            self.documents -= 1
        self.documents += later.documents
        self.last = documents_before + later.last
        for token, count in later.counts.items():
            self.counts[token] = self.counts.get(token, 0) + count

    def to_json(self) -> Json:
        return {"documents": self.documents, "counts": dict(Counter(self.counts).most_common())}

    def stop_if_most(self, documents: int, where: str = "") -> None:
        """Such text is either formatted for the model or about it, and only the user knows."""
        if documents > _FEW_DOCUMENTS and 2 * self.documents > documents:
            raise Error(
                f"{self._described(documents, where)} Pass --allow-special to give them their ids, "
                "as text that is already formatted needs, or --no-allow-special to keep them as "
                "plain text."
            )

    def report(self, documents: int, *, is_settled: bool) -> None:
        if not self.documents:
            return
        if is_settled:
            log.info("%s", self._described(documents))
        else:
            self.stop_if_most(documents)
            warn(
                f"{self._described(documents)} They are encoded as plain text. --allow-special "
                "gives them their ids, and --no-allow-special leaves out this warning."
            )

    def _described(self, documents: int, where: str = "") -> str:
        named = sorted(self.counts.items(), key=lambda each: (-each[1], each[0]))
        names = ", ".join(f"{token} ({count:,})" for token, count in named[:_MOST_NAMED])
        more = f" and {len(named) - _MOST_NAMED:,} more" * (len(named) > _MOST_NAMED)
        share = f"{min(self.documents, documents):,} of {counted(documents, 'document')}{where}"
        return f"There are special tokens in the text of {share}: {names}{more}."


class RunningCounts:
    """Of the pieces that are done, in any order, so a long document may count more than once."""

    def __init__(self) -> None:
        self._counts, self._tokens, self._documents = SpecialCounts(), 0, 0

    def add(self, counts: SpecialCounts | None, tokens: int, documents: int) -> None:
        if counts:
            self._counts.add(counts, self._documents)
        self._tokens += tokens
        self._documents += documents

    def stop_if_most(self) -> None:
        if self._tokens >= EARLY_JOB_TOKENS:
            self._counts.stop_if_most(self._documents, " read so far")


class SpecialCounter:
    """Looks at the text before it is normalized, whichever tokens are allowed."""

    def __init__(self, model: Model) -> None:
        tokens = [token for token in model.rules.added_tokens if token.special]
        self._names = [token.content for token in tokens]
        self._search = AddedTokenSearch(tokens, [name.encode() for name in self._names], True)

    def count(self, batch: Batch, owners: Int64s) -> dict[int, SpecialCounts]:
        """By owner, of which each document has one, in rising order."""
        if not self._search.may_find(batch.data):
            return {}
        each = np.arange(batch.size + 1, dtype=np.int32)
        runs = self._search.cut(
            TextRuns(batch.data, batch.offsets, np.full_like(each[1:], -1), each)
        )
        found = np.flatnonzero(runs.tokens >= 0)
        documents = runs.document_bounds.searchsorted(found, "right") - 1
        whose = owners[documents]
        tokens, numbers = runs.tokens[found].tolist(), documents - owners.searchsorted(whose)
        counts = {}
        for start, stop in pairwise([*np.flatnonzero(np.diff(whose, prepend=-1)), len(whose)]):
            named = {self._names[token]: n for token, n in Counter(tokens[start:stop]).items()}
            own = numbers[start:stop].tolist()
            counts[int(whose[start])] = SpecialCounts(named, len(set(own)), own[0], own[-1])
        return counts
