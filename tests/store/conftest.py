import functools

import pytest

from mmbpe.corpus.reading import reading
from mmbpe.store import resuming


@pytest.fixture
def small_units(monkeypatch):
    """Pieces of about 2 KB, and a unit for each, so that a small corpus has many."""
    monkeypatch.setattr(reading, "PIECE_BYTES", 2048)
    one_each = functools.partial(resuming.group_pieces, most_pieces=1)
    monkeypatch.setattr(resuming, "group_pieces", one_each)
