import functools
import os

import pytest
import tokenizers
from cache.caches import BYTES, EOT, byte_level, learned
from support import real_texts

import mmbpe
from mmbpe.cache.segment import SegmentWriter
from mmbpe.corpus.piece import Piece, PieceReader


@pytest.fixture(scope="session")
def oracle():
    oracle = byte_level(tokenizers.models.BPE())
    trainer = tokenizers.trainers.BpeTrainer(
        vocab_size=500, special_tokens=[EOT, "<s>"], initial_alphabet=BYTES, show_progress=False
    )
    oracle.train_from_iterator(real_texts(5), trainer)
    return oracle


@pytest.fixture(scope="session")
def tokenizer_file(oracle, tmp_path_factory):
    path = tmp_path_factory.mktemp("tokenizer") / "tokenizer.json"
    oracle.save(str(path))
    return path


@pytest.fixture(scope="session")
def tokenizer(tokenizer_file):
    return mmbpe.Tokenizer.load(tokenizer_file)


@pytest.fixture
def root(tmp_path):
    return tmp_path / "caches"


@pytest.fixture
def encode(tokenizer, root):
    return functools.partial(mmbpe.encode, tokenizer=tokenizer, cache_dir=root, workers=1)


@pytest.fixture
def masked(monkeypatch):
    """Caches built from here on have a loss mask that a test can tell from the ids: `learned`."""
    append = SegmentWriter.append

    def with_mask(writer, ids, ends, gaps, mask=None):
        append(writer, ids, ends, gaps, learned(ids) if mask is None else mask)

    monkeypatch.setattr(SegmentWriter, "append", with_mask)


@pytest.fixture
def touched(monkeypatch):
    """The names of the files of which a piece was `read`, or was only hashed for its `digest`."""
    names = {"read": [], "digest": []}
    read, digest = PieceReader.__iter__, Piece.digest

    def watched_read(reader):
        names["read"] += [os.path.basename(piece.source.name) for piece in reader.pieces]
        return read(reader)

    def watched_digest(piece, hasher=None):
        if hasher is None and not piece.known_digest:
            names["digest"].append(os.path.basename(piece.source.name))
        return digest(piece, hasher)

    monkeypatch.setattr(PieceReader, "__iter__", watched_read)
    monkeypatch.setattr(Piece, "digest", watched_digest)
    return names
