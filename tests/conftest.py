import os
import signal

import pytest

# A shell's background job ignores Ctrl-C, and so would the commands that the tests interrupt.
signal.signal(signal.SIGINT, signal.default_int_handler)
# With no credentials, a bucket's client would ask the cloud's metadata service for some.
os.environ |= {"AWS_EC2_METADATA_DISABLED": "true", "NO_GCE_CHECK": "true"}


@pytest.fixture(autouse=True, scope="session")
def own_home_for_shared_fixtures(tmp_path_factory):
    """They load tokenizers before `own_settings` applies."""
    os.environ["MMBPE_HOME"] = str(tmp_path_factory.mktemp("home"))


@pytest.fixture(autouse=True)
def own_settings(monkeypatch, tmp_path_factory):
    """Keep the user's settings out of the tests, and the tests out of the user's cache folder."""
    for name in [name for name in os.environ if name.startswith("MMBPE_")]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("MMBPE_HOME", str(tmp_path_factory.mktemp("home")))


@pytest.fixture
def small_tasks(monkeypatch):
    """Pieces of about 2 KB, and a task for each, so that a small corpus has many."""
    monkeypatch.setattr("mmbpe.corpus.formats.format.PIECE_BYTES", 2048)
    monkeypatch.setattr("mmbpe.corpus.plan.MOST_PIECES", 1)


@pytest.fixture
def quick_recovery(monkeypatch):
    """For a job that is killed many times. No power is cut, so nothing need reach the disk, and no
    journal is damaged, so its rows can be copied without a process that might crash for it."""
    from mmbpe.jobs.database import Database

    def salvage(path, copy, kind):
        copy.unlink(missing_ok=True)
        with Database(copy, kind, writable=True) as new, Database(path, kind) as old:
            new.write([row] for row in old.items(b""))
            assert len(new) == len(old)

    monkeypatch.setattr(os, "fsync", lambda _: None)
    monkeypatch.setattr("mmbpe.jobs.database.salvage", salvage)
