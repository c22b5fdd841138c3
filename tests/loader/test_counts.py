"""Rows are counted once, and what is stored of that changes no batch."""

import json
import logging
import os
import pickle
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from cache.test_views import view_of
from click.testing import CliRunner
from corpus.sources.remote.conftest import confined, web
from remote_support import uploaded

import mmbpe
from mmbpe.cache import row_counts
from mmbpe.cache.layout import cache_folder
from mmbpe.cache.read.stored_file import close_segments
from mmbpe.cli import commands
from mmbpe.loader import packing, rows

__all__ = ["confined", "web"]

pytestmark = pytest.mark.filterwarnings("ignore::mmbpe.DataWarning")
both = pytest.mark.parametrize("kind", [None, "documents"])


@pytest.fixture(autouse=True)
def small_windows(monkeypatch):
    monkeypatch.setattr(rows, "_WINDOW_BLOCKS", 32)
    monkeypatch.setattr(packing, "_WINDOW_DOCUMENTS", 16)
    monkeypatch.setattr(packing, "_WINDOW_ROWS", 1)
    monkeypatch.setattr(packing, "_STRIPE_DOCUMENTS", 2)


@pytest.fixture
def counted(monkeypatch):
    """Counts of any size are stored from here on. Gives each window that is counted."""
    monkeypatch.setattr(row_counts, "_LEAST_DOCUMENTS", 0)
    monkeypatch.setattr(row_counts, "_SECONDS_BETWEEN_SAVES", 0)
    windows = []

    def watched(count):
        def run(self, first):
            for window, found in enumerate(count(self, first), first):
                windows.append(window)
                yield found

        return run

    for owner in (rows.KeptBlocks, packing._Packer):
        monkeypatch.setattr(owner, "_counted", watched(owner._counted))
    return windows


def loader_of(cache, kind, **options):
    return mmbpe.Loader(cache, **{"batch_size": 64, "block_size": 8, "packing": kind} | options)


def epoch(cache, kind, **options):
    return np.concatenate(list(loader_of(cache, kind, epochs=1, **options)), axis=1).tolist()


def stored(folder):
    return sorted(folder.rglob("*.counts"))


def read_only(monkeypatch, *folders):
    access = os.access
    monkeypatch.setattr(os, "access", lambda path, mode: path not in folders and access(path, mode))


@both
def test_a_small_cache_stores_nothing(chats, root, kind):
    loader_of(chats, kind)
    assert not stored(root) + stored(cache_folder(None))


@both
def test_each_setting_has_its_own_counts_and_the_same_rows(chats, kind, request):
    settings = [{}, {"block_size": 9}, {"split": "train", "val_fraction": 0.3}, {"shuffle": False}]
    settings += [{"split": "val", "val_fraction": 0.3}, {"require_targets": False}]
    caches = [chats, view_of([chats], np.arange(0, len(chats), 2))]
    cases = [(cache, options) for cache in caches for options in settings]
    expected = [epoch(cache, kind, **options) for cache, options in cases]
    counted = request.getfixturevalue("counted")
    for _ in range(2):
        counted.clear()
        assert [epoch(cache, kind, **options) for cache, options in cases] == expected
    next(loader_of(chats.path, kind, seed=7, rank=3, world_size=5, batch_size=2))
    assert not counted and all(stored(cache.path) for cache in caches)


def test_a_dataset_shares_the_counts_and_outlives_them(chats, counted):
    mask = np.concatenate([chats.loss_mask(k) for k in range(len(chats))])
    blocks = [at for at in range(0, len(mask) - 8, 8) if mask[at + 1 : at + 9].any()]
    loader_of(chats, None)
    counted.clear()
    dataset = pickle.loads(pickle.dumps(mmbpe.BlockDataset(chats, 8)))
    expected = [chats.tokens[at : at + 8].tolist() for at in blocks]
    assert [inputs.tolist() for inputs, _ in dataset] == expected and not counted
    stored(chats.path)[0].unlink()
    close_segments()
    assert [inputs.tolist() for inputs, _ in dataset] == expected
    assert len(counted) == len(set(counted))


@both
def test_damage_is_mended(chats, kind, counted):
    expected, (path,) = epoch(chats, kind, shuffle=False), stored(chats.path)
    sound = path.read_bytes()
    places = [0, 16, 23, 24, 32, 39, 40, 48, len(sound) - 6]
    flipped = [sound[:at] + bytes([sound[at] ^ 1]) + sound[at + 1 :] for at in places]
    for damaged in [b"", sound[:50], sound[:-3], *flipped]:
        path.write_bytes(damaged)
        assert epoch(chats, kind, shuffle=False) == expected and path.read_bytes() == sound


@both
def test_a_stopped_count_goes_on(chats, kind, counted, monkeypatch):
    expected, windows = epoch(chats, kind), len(counted)
    stored(chats.path)[0].unlink()
    counted.clear()

    def stop(_):
        if len(counted) == 4:
            raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(row_counts, "advance", stop)
        loader_of(chats, kind)
    assert not row_counts.copy_counts(chats, chats.path.parent)
    assert epoch(chats, kind) == expected and counted == [0, 1, 2, 3, *range(3, windows)]


def test_ranks_that_start_together_count_once(chats, counted):
    together = threading.Barrier(6)

    def start(rank):
        together.wait()
        return loader_of(chats, "documents", rank=rank, world_size=6).blocks_per_epoch

    with ThreadPoolExecutor(6) as pool:
        assert len(set(pool.map(start, range(6)))) == 1
    assert counted == list(range(8))


@both
def test_counts_of_a_read_only_cache_are_listed_and_pruned(chats, kind, counted, monkeypatch):
    read_only(monkeypatch, chats.path)
    expected = epoch(chats, kind)
    counted.clear()
    assert epoch(chats, kind) == expected and not counted and not stored(chats.path)
    (path,) = stored(cache_folder(None))
    (entry,) = json.loads(CliRunner().invoke(commands, ["cache", "list", "--json"]).stdout)
    assert (entry["path"], entry["kind"]) == (str(path), "counts")
    for arguments, stays in [([], True), (["--older-than", "1d"], True), ([str(path)], False)]:
        assert CliRunner().invoke(commands, ["cache", "prune", *arguments]).exit_code == 0
        assert path.exists() == stays


@both
def test_with_nowhere_to_write_it_counts_and_says_so(chats, kind, counted, monkeypatch, caplog):
    expected = epoch(chats, kind)
    stored(chats.path)[0].unlink()
    read_only(monkeypatch, *row_counts.folders_of_counts(chats))
    monkeypatch.setattr(logging.getLogger("mmbpe"), "propagate", True)
    assert epoch(chats, kind) == expected and "MMBPE_HOME" in caplog.text


def test_pruning_a_cache_takes_its_counts(chats, root, counted):
    loader_of(chats, "documents")
    CliRunner().invoke(commands, ["cache", "prune", "--all", "--cache-dir", str(root)])
    assert counted and not chats.path.exists()


def test_an_export_carries_the_counts(chats, counted, tmp_path, monkeypatch):
    view, out = view_of([chats], np.arange(1, len(chats), 2)), tmp_path / "out"
    for cache in (chats, view):
        expected = [epoch(cache, None)]
        read_only(monkeypatch, cache.path)
        expected.append(epoch(cache, "documents"))
        counted.clear()
        arguments = ["export", str(cache.path), "--format", "mmbpe", "-o", str(out)]
        assert CliRunner().invoke(commands, arguments).exit_code == 0
        assert len(stored(out)) == 2
        assert [epoch(out, kind) for kind in (None, "documents")] == expected and not counted


@both
@pytest.mark.parametrize("is_carried", [True, False])
def test_a_remote_cache_has_its_counts_or_counts_once(
    chats, kind, is_carried, counted, web, tmp_path
):
    expected = epoch(chats, kind)
    if not is_carried:
        stored(chats.path)[0].unlink()
    remote = uploaded(chats, web, tmp_path)
    for must_count in (not is_carried, False):
        counted.clear()
        loader = loader_of(remote, kind)
        assert bool(counted) == must_count
    batch = np.array(next(loader))
    assert batch.tolist() == np.array(expected)[:, :64].tolist()
