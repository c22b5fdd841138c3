"""What a worker tells the driver of its progress."""

import pytest

from mmbpe.runtime import progress


@pytest.mark.parametrize(("workers", "reports"), [(2, 11), (48, 4)])
def test_gathered_reports_are_few_and_add_up(monkeypatch, workers, reports):
    clock = iter(range(1, 1001))
    monkeypatch.setattr(progress.time, "monotonic", lambda: next(clock) / 200)
    heard = []
    with progress.gathering(heard.append, workers):
        for _ in range(950):
            progress.advance(3)
    monkeypatch.undo()
    assert sum(heard) == 3 * 950
    assert len(heard) == reports
