"""Leaves out a start or an end token where the document's text has brought its own."""

from typing import NamedTuple

import numpy as np

from mmbpe.corpus.batch import Batch
from mmbpe.runtime.arrays import Int32s, Int64s, Integers


class Edge(NamedTuple):
    """A start or an end token at a cut in a long document.

    The other side is encoded apart, so only the assembly can see whether it is doubled there.
    """

    token: int  # its position
    document: int
    id: int
    is_added: bool

    def after(self, tokens: int, documents: int) -> "Edge":
        return self._replace(token=self.token + tokens, document=self.document + documents)

    def doubles(self, before: "Edge") -> bool:
        is_same = before.after(1, 0)[:3] == self[:3]
        return is_same and (self.is_added or before.is_added)


class Undoubled(NamedTuple):
    ids: Integers
    offsets: Int32s
    shortened: Int64s  # the documents that lost a token
    edges: list[Edge]


def undoubled(
    ids: Integers, offsets: Int32s, batch: Batch, bos: int | None, eos: int | None
) -> Undoubled:
    """`ids` are those of `batch`, with `bos` and `eos` at every true end of a document."""
    sizes = np.diff(offsets)
    has_bos, has_eos = np.full(len(sizes), bos is not None), np.full(len(sizes), eos is not None)
    has_bos[0] &= not batch.continued
    has_eos[-1] &= not batch.unfinished
    has_text = sizes - has_bos - has_eos > 0
    starts, ends = offsets[:-1][has_bos & has_text], offsets[1:][has_eos & (sizes > 1)]
    spare = np.r_[starts[ids[starts + 1] == ids[starts]], ends[ids[ends - 2] == ids[ends - 1]] - 1]
    shortened = offsets.searchsorted(np.asarray(spare, np.int32), "right") - 1
    if len(spare):
        ids = np.delete(ids, spare)
        offsets = offsets - np.sort(spare).searchsorted(offsets).astype(np.int32)
    cuts = [(0, 0)] * batch.continued + [(len(ids) - 1, len(sizes) - 1)] * batch.unfinished
    edges = [
        Edge(token, document, int(ids[token]), not has_text[document])
        for token, document in dict.fromkeys(cuts)
        if sizes[document] and int(ids[token]) in (bos, eos)
    ]
    return Undoubled(ids, offsets, shortened, edges)
