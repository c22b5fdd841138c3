"""The work that `encode` gives to its workers. Each task is safe to run twice."""

from contextlib import closing
from pathlib import Path
from typing import NamedTuple

from mmbpe.cache.build.encoding import Encoding
from mmbpe.cache.build.index import Encoded
from mmbpe.cache.segment import Run, Segment, SegmentWriter
from mmbpe.corpus.planning.piece import Piece
from mmbpe.corpus.statistics import ReadStatistics
from mmbpe.pretokenize.cuts import Cutter
from mmbpe.runtime import budget, progress
from mmbpe.runtime.arrays import id_dtype
from mmbpe.runtime.files import attempt_path, explained_os_errors
from mmbpe.runtime.sizes import MIB
from mmbpe.tokenizer.encoder import BatchEncoder, encoder_memory
from mmbpe.tokenizer.model import Model

_BATCH_MEMORY = 16 * MIB  # one ordinary batch as words, as ids and as stored ids
_LEAST_WORD_CACHE = 8 * MIB
_UNFINISHED = Segment("", 0, 0, 0)


class Item(NamedTuple):
    """A piece, its place in the corpus, and its digest once that is known."""

    number: int
    piece: Piece
    digest: str = ""


def digest_of(piece: Piece) -> str:
    digest = piece.digest()
    piece.file.require_unchanged()
    return digest


def hash_items(items: list[Item]) -> list[str]:
    digests = [digest_of(item.piece) for item in items]
    progress.advance(sum(item.piece.size for item in items))
    return digests


class Written(NamedTuple):
    path: Path  # of the segment, still in the scratch folder
    pieces: list[Encoded]


class EncodeUnit:
    """Encodes one work unit into one segment. The encoder and its cache serve the next unit too."""

    def __init__(self, encoding: Encoding, cutter: Cutter, scratch: Path) -> None:
        self._encoding, self._cutter, self._scratch = encoding, cutter, scratch
        self._encoder: BatchEncoder | None = None
        self._room = 0

    def __call__(self, items: list[Item]) -> Written:
        encoding = self._encoding
        path = attempt_path(self._scratch, "")
        dtype = id_dtype(encoding.model.vocab_size)
        with (
            explained_os_errors(self._scratch),
            path.open("wb") as file,
            closing(SegmentWriter(file, self._scratch, dtype, encoding.compress)) as writer,
        ):
            results = [self._encode(item, writer) for item in items]
            segment = writer.finish()
        pieces = [piece._replace(run=piece.run._replace(segment=segment)) for piece in results]
        return Written(path, pieces)

    def _encode(self, item: Item, writer: SegmentWriter) -> Encoded:
        encoding, encoder, piece = self._encoding, self._current_encoder(), item.piece
        digest = item.digest or piece.digest()
        tokens, documents, dropped = writer.tokens, writer.documents, encoder.dropped
        statistics = ReadStatistics()
        for batch in piece.read(self._cutter, statistics):
            ids, offsets = encoder.encode(
                batch,
                allow_special=encoding.allow_special,
                bos=encoding.bos_id,
                eos=encoding.eos_id if encoding.add_eos else None,
            )
            writer.append(ids, offsets[1 : len(offsets) - batch.unfinished])
        piece.file.require_unchanged()
        run = Run(_UNFINISHED, tokens, writer.tokens, documents, writer.documents)
        return Encoded(digest, run, statistics, encoder.dropped - dropped)

    def _current_encoder(self) -> BatchEncoder:
        room = budget.table_memory()
        if self._encoder is None or room < self._room:
            model = self._encoding.model
            self._encoder, self._room = None, room  # the old one goes before the new one comes
            self._encoder = BatchEncoder(model, room - encoder_memory(model) - _BATCH_MEMORY)
        return self._encoder


def least_table_memory(model: Model) -> int:
    return encoder_memory(model) + _BATCH_MEMORY + _LEAST_WORD_CACHE
