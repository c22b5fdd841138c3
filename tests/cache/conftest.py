import functools

import pytest
import tokenizers
from cache.caches import BYTES, EOT, byte_level
from support import real_texts

import mmbpe
from mmbpe.cache.build import passes
from mmbpe.corpus.planning.piece import Piece
from mmbpe.corpus.reading import reading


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
def small_units(monkeypatch):
    """Pieces of about 2 KB and a segment for each, so that a small corpus has many."""
    monkeypatch.setattr(reading, "PIECE_BYTES", 2048)
    one_each = functools.partial(passes.group_pieces, most_pieces=1)
    monkeypatch.setattr(passes, "group_pieces", one_each)


@pytest.fixture
def touched(monkeypatch):
    """The names of the files of which a piece was `read` or had its `digest` taken."""
    names = {"read": [], "digest": []}

    def watch(method, original):
        def watched(piece, *arguments):
            names[method].append(piece.file.path.name)
            return original(piece, *arguments)

        monkeypatch.setattr(Piece, method, watched)

    for method in names:
        watch(method, getattr(Piece, method))
    return names
