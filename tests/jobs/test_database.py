import psutil

from mmbpe.jobs.database import Database
from mmbpe.runtime.sizes import MIB
from mmbpe.store.layout import STORE

ROWS, COLUMNS = 48, 64


def entry(row, column):
    return bytes([column, row]), bytes([row ^ column]) * 50_000


def test_reads_from_all_over_a_large_file_do_not_stay_in_memory(tmp_path):
    with Database(tmp_path / "data", STORE, writable=True) as database:
        for row in range(ROWS):
            database.write([entry(row, column)] for column in range(COLUMNS))
    process = psutil.Process()
    with Database(tmp_path / "data", STORE) as database:
        before = process.memory_info().rss
        for column in range(4):
            found = database.items(bytes([column]))
            for row, item in zip(range(ROWS), found, strict=True):
                assert item == entry(row, column)
                assert process.memory_info().rss - before < 24 * MIB


def test_transactions_that_are_cut_short_lose_nothing(tmp_path, monkeypatch):
    monkeypatch.setattr("mmbpe.jobs.database._MOST_GROWTH", -100 * MIB)
    entries = [entry(row, 0) for row in range(10)]
    with Database(tmp_path / "data", STORE, writable=True) as database:
        database.write([row] for row in entries)
        assert list(database.items(b"")) == entries
