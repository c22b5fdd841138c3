"""The `model` of a tokenizer.json where it is Unigram: a list of pieces with their scores."""

import json
from array import array
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from mmbpe.runtime.integrity import Json
from mmbpe.tokenizer.formats.json_stream import JsonStream
from mmbpe.tokenizer.formats.named_vocabulary import Malformed, Unsupported
from mmbpe.tokenizer.model import Model, short_slices
from mmbpe.tokenizer.segmenters import Unigram


@dataclass
class Pieces:
    names: list[str]
    scores: "array[float]"

    def ids(self) -> dict[str, int]:
        ids = dict(zip(self.names, range(len(self.names)), strict=True))
        if len(ids) < len(self.names):
            twice = next(name for id_, name in enumerate(self.names) if ids[name] != id_)
            raise Unsupported(f"the piece {twice!r} twice")
        return ids

    def segmenter(self, settings: Json) -> Unigram:
        scores = np.array(self.scores, np.float64)
        if not (np.abs(scores) < 1e100).all():
            raise Malformed("a score is not a finite number")
        return Unigram(scores, bool(settings.get("single_precision")))

    def unknown(self, unk_id: int | None) -> str | None:
        if unk_id is not None and not 0 <= unk_id < len(self.names):
            raise Malformed(f"its unk_id {unk_id} is not in the vocabulary")
        return None if unk_id is None else self.names[unk_id]


def read_pieces(stream: JsonStream) -> Pieces:
    pieces = Pieces([], array("d"))
    for entries in stream.slices():
        pieces.names += [name for name, _ in entries]
        pieces.scores.extend([score for _, score in entries])
    return pieces


def settings(model: Model) -> Json:
    assert isinstance(model.segmenter, Unigram)
    own = {"single_precision": True} if model.segmenter.single_precision else {}
    return {
        "type": "Unigram",
        "unk_id": model.unknown_id,
        "byte_fallback": model.byte_fallback,
        **own,
    }


def vocab_text(model: Model) -> Iterator[str]:
    assert isinstance(model.segmenter, Unigram)
    scores = model.segmenter.scores
    yield ',\n    "vocab": ['
    for part in short_slices(model.name_lengths[: len(scores)]):
        names = (json.encoder.encode_basestring(name or "") for name in model.names[part])
        lines = map("\n      [{}, {!r}]".format, names, scores[part].tolist())
        yield ("," if part.start else "") + ",".join(lines)
    yield "\n    ]"
