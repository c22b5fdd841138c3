"""A loader on a service gives what it gives on the disk, and fetches little else."""

import copy
import logging
import re
import signal
import subprocess
import sys
import threading
from itertools import count, islice

import numpy as np
import pytest
from corpus.sources.remote.conftest import confined, moto, s3, web
from remote_support import documents, uploaded
from servers import Answer
from torch.utils.data import DataLoader

import mmbpe

__all__ = ["confined", "moto", "s3", "web"]

pytestmark = pytest.mark.filterwarnings("ignore::mmbpe.DataWarning")
SIZES = {"batch_size": 3, "block_size": 64}


def batches(loader, most=None):
    return [[(each.dtype, each.tolist()) for each in batch] for batch in islice(loader, most)]


def threads_end():
    for thread in threading.enumerate():
        if thread.name == "mmbpe-call":
            thread.join()


@pytest.fixture
def pair(web, encode, tmp_path):
    local = encode(texts=documents(40))
    return uploaded(local, web, tmp_path), local


@pytest.mark.parametrize("packing", [None, "documents"])
def test_batches_and_states_are_those_of_the_local_caches(
    packing, web, encode, masked, monkeypatch, tmp_path
):
    for name, value in {"_WINDOW_DOCUMENTS": 16, "_WINDOW_ROWS": 1, "_STRIPE_DOCUMENTS": 2}.items():
        monkeypatch.setattr(f"mmbpe.loader.packing.{name}", value)
    a, b, c = (encode(texts=documents(40, 30, seed), compress=seed == 1) for seed in range(3))
    far_a, far_b = uploaded(a, web, tmp_path, "a"), uploaded(b, web, tmp_path, "b")

    def made(a, b):
        schedule = {64 * 50: {b: 1, c: 2, a: 1}}
        options = {"rank": 1, "world_size": 2, "boundaries": True, "epochs": 1, "split": "train"}
        return mmbpe.Loader({a: 3, b: 1}, schedule=schedule, packing=packing, **options, **SIZES)

    remote, local = made(str(far_a.path), str(far_b.path)), made(a, b)
    assert batches(remote, 5) == batches(local, 5)
    state = local.state_dict()
    assert remote.state_dict() == state
    assert [[k for _, k in row] for row in remote.explain(9)] == [
        [k for _, k in row] for row in local.explain(9)
    ]
    assert batches(copy.copy(remote), 1) == batches(copy.copy(local), 1)
    rest = batches(local)
    assert batches(remote) == rest
    remote.load_state_dict(state)
    assert batches(remote, 2) == rest[:2]


def test_counts_that_came_with_the_export_are_used(web, encode, masked, monkeypatch, tmp_path):
    monkeypatch.setattr("mmbpe.cache.row_counts._LEAST_DOCUMENTS", 1)
    local = mmbpe.Loader(cache := encode(texts=documents(40)), batch_size=8, block_size=1)
    remote = uploaded(cache, web, tmp_path)
    web.server.forget()
    loader = mmbpe.Loader(remote, batch_size=8, block_size=1)
    assert loader.blocks_per_epoch < len(cache.tokens) - 1
    assert not any(".segment" in request.path for request in web.server.requests)
    assert batches(loader, 3) == batches(local, 3)


@pytest.mark.parametrize(
    ("options", "most_requests"),
    [({}, 2), ({"boundaries": True}, 5), ({"packing": "documents"}, 8)],
)
def test_a_rank_fetches_at_most_twice_what_it_uses(options, most_requests, web, encode, tmp_path):
    remote = uploaded(encode(texts=documents(900, 1200)), web, tmp_path)
    loader = mmbpe.Loader(remote, batch_size=4, block_size=4096, rank=2, world_size=4, **options)
    web.server.forget()
    rows = sum(len(batch[0]) for batch in islice(loader, 15))
    threads_end()
    assert len(remote.tokens) > 6 * rows * 4096  # so that fetching all would show
    assert web.server.bytes_sent <= 2 * rows * 4096 * remote.dtype.itemsize
    assert len(web.server.requests) <= most_requests * rows


def test_rows_are_fetched_together_and_ahead_but_not_far(pair, web, monkeypatch):
    monkeypatch.setattr("mmbpe.loader.read_ahead._MOST_ROWS", 9)
    together, turns = threading.Barrier(3, timeout=20), count()  # the first goes alone
    web.server.meddle = lambda _, answer: (0 < next(turns) < 4 and together.wait(), answer)[1]
    rows, read = [], mmbpe.loader.rows.BlockRows.read
    monkeypatch.setattr(
        "mmbpe.loader.rows.BlockRows.read", lambda *given: (rows.append(0), read(*given))[1]
    )
    assert len(batches(mmbpe.Loader(pair[0], **SIZES), 1)) == 1 and not together.broken
    threads_end()
    rows.clear()
    batches(loader := mmbpe.Loader(pair[0], **SIZES), 30)
    threads_end()
    assert len(rows) == loader.state_dict()["position"] + 9


@pytest.mark.parametrize("start", ["fork", "spawn"])
def test_dataloader_workers_after_the_parent_has_read(start, s3, encode, tmp_path):
    local = encode(texts=documents(20))
    remote = str(uploaded(local, s3, tmp_path).path)
    loaders = [
        mmbpe.Loader(cache, storage_options=s3.options, **SIZES) for cache in (remote, local)
    ]
    assert batches(loaders[0], 1) == batches(loaders[1], 1)
    workers = DataLoader(
        loaders[0].as_torch(), None, num_workers=1, multiprocessing_context=start, timeout=120
    )
    found = [batch["input_ids"].tolist() for batch in islice(workers, 2)]
    assert found == [next(loaders[1])[0].tolist() for _ in range(2)]
    assert next(loaders[0])[0].tolist() == found[0]


def test_a_dataset_of_blocks(pair):
    remote, local = (mmbpe.BlockDataset(str(cache.path), 64) for cache in pair)
    for theirs, ours in zip(
        DataLoader(remote, 9, num_workers=1), DataLoader(local, 9), strict=True
    ):
        assert np.array_equal(theirs, ours)


def test_a_signature_serves_many_ranges_until_it_is_refused(s3, encode, monkeypatch, tmp_path):
    remote = uploaded(local := encode(texts=documents(60)), s3, tmp_path)

    def signatures(*starts):
        s3.server.forget()
        for start in starts:
            assert (remote.tokens[start : start + 9] == local.tokens[start : start + 9]).all()
        return [request.headers["amz-sdk-invocation-id"] for request in s3.server.requests]

    (first,) = set(signatures(0, 2000, 4000))
    signed = re.search("SignedHeaders=([^,]*)", s3.server.requests[-1].headers["authorization"])[1]
    assert "range" not in signed and {*signed.split(";")} <= s3.server.requests[-1].headers.keys()
    s3.server.meddle = lambda request, answer: (
        Answer(403) if request.headers["amz-sdk-invocation-id"] == first else answer
    )
    refused, *later = signatures(1000, 3000)
    assert refused == first != later[0] == later[1]


def test_training_outlasts_an_outage_and_an_error_skips_nothing(pair, web, monkeypatch, caplog):
    monkeypatch.setattr("mmbpe.corpus.sources.remote.client._PAUSE_WORTH_A_WORD", 0)
    remote, local = (mmbpe.Loader(cache, **SIZES) for cache in pair)
    failures = {}

    def failing(times):
        def meddle(request, answer):
            key = request.headers["range"]
            failures[key] = failures.get(key, 0) + 1
            return Answer(503) if failures[key] <= times else answer

        return meddle

    web.server.meddle = failing(10**9)
    with pytest.raises(mmbpe.Error, match=r"\.segment: gave up after 8 attempts"):
        pair[0][0]
    with pytest.raises(mmbpe.Error, match=r"after 26 attempts .* ask for the batch again"):
        next(remote)
    threads_end()
    failures.clear()
    web.server.meddle = failing(12)
    with caplog.at_level(logging.WARNING):
        assert batches(remote, 2) == batches(local, 2)
    assert "the request failed (HTTP 503). Waiting" in caplog.text
    cuts = count()
    web.server.meddle = lambda _, answer: answer._replace(cut_after=(99, None)[next(cuts) % 2])
    assert batches(remote, 9) == batches(local, 9)


def test_a_loader_that_is_dropped_stops_asking(web, encode, tmp_path):
    remote = uploaded(encode(texts=documents(200)), web, tmp_path)
    loader, dropped = mmbpe.Loader(remote, batch_size=1, block_size=2048), threading.Event()
    next(loader), threads_end()
    web.server.forget()
    web.server.meddle = lambda *_: (dropped.wait(60), Answer(503))[1]
    next(loader), next(loader)
    del loader
    dropped.set(), threads_end()
    assert len(web.server.requests) <= 2


def test_a_failure_far_ahead_is_tried_again(web, encode, tmp_path):
    local = encode(texts=documents(200))
    remote, local = (
        mmbpe.Loader(cache, batch_size=1, block_size=2048)
        for cache in (uploaded(local, web, tmp_path), local)
    )
    next(remote), next(local), threads_end()
    web.server.meddle = lambda *_: Answer(403)
    assert batches(remote, 3) == batches(local, 3)  # fetched before
    threads_end()
    web.server.meddle = lambda _, answer: answer
    assert batches(remote, 12) == batches(local, 12)


def test_ctrl_c_and_the_exit_wait_for_no_server(pair, web):
    asked, released = threading.Event(), threading.Event()

    def hang(request, answer):
        if ".segment" in request.path:
            asked.set(), released.wait()
        return answer

    web.server.meddle = hang
    program = f"""import mmbpe
cache = mmbpe.TokenCache.open("{pair[0].path}", storage_options={{"timeout": 9999}})
try:
    next(loader := mmbpe.Loader(cache, batch_size=4, block_size=8))
except KeyboardInterrupt:
    print(loader.state_dict()["position"])
"""
    process = subprocess.Popen([sys.executable, "-c", program], stdout=subprocess.PIPE)
    try:
        assert asked.wait(60)
        process.send_signal(signal.SIGINT)
        assert process.communicate(timeout=60)[0] == b"0\n"
    finally:
        process.kill(), released.set()
