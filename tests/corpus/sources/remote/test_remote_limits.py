"""Quotas and throttling. No wait is real: each moves the stand-in's clock."""

import logging
import os
import random
from itertools import count
from types import SimpleNamespace

import pytest
from corpus_support import as_jsonl, as_parquet
from servers import Answer
from stand_ins import as_json

import mmbpe
from mmbpe.corpus.corpus import Corpus
from mmbpe.corpus.formats import format
from mmbpe.corpus.options import ReadOptions
from mmbpe.corpus.piece import PieceReader
from mmbpe.corpus.sources.remote import client

SLOW_DOWN = Answer(503, {}, b"<Error><Code>SlowDown</Code><Message>Reduce.</Message></Error>")
# Too large to be fetched whole, so that its start, its footer and each group are asked for.
ROWS = [{"text": random.Random(seed).randbytes(2000).hex(), "n": 1} for seed in range(200)]


@pytest.fixture
def pauses(monkeypatch, web, confined):
    taken, site = [], web.stand_in

    def sleep(seconds):
        taken.append(seconds)
        site.now = max(site.now, site.now // 300 * 300 + seconds)  # threads wait side by side

    clock = SimpleNamespace(sleep=sleep, monotonic=lambda: sum(taken), time=lambda: 0)
    monkeypatch.setattr(client, "time", clock)
    monkeypatch.setattr(client, "FIRST_PAUSE", 0.25)
    monkeypatch.setattr(client, "_LONGEST_OWN_PAUSE", 32)
    return taken


@pytest.fixture
def anonymous(hub, monkeypatch):
    monkeypatch.setattr("mmbpe.store.ingest._BYTES_WORTH_A_WORKER", 1)
    hub.stand_in.token, hub.options["token"], hub.stand_in.page = None, False, 1000
    return hub


def ingest(place, path, **options):
    return mmbpe.ingest(place.address, path, storage_options=place.options, **options)


def test_2000_parquet_files_fit_in_one_window_of_an_anonymous_user(anonymous, tmp_path):
    hub, table = anonymous.stand_in, as_parquet([{"text": "two words"}])
    hub.commit({f"data/{n // 5}/train/{n}.parquet": table for n in range(2000)})
    assert ingest(anonymous, tmp_path / "store", workers=2).documents == 2000
    assert (hub.calls.count("resolvers"), hub.refused) == (2000, [])
    assert hub.calls.count("api") < 25  # for 801 folders


def test_workers_share_the_link_of_a_file_that_is_divided(anonymous, tmp_path, monkeypatch):
    monkeypatch.setattr(format, "PIECE_BYTES", 100_000)
    monkeypatch.setattr("mmbpe.corpus.plan.MOST_PIECES", 1)
    files = {"a.parquet": as_parquet(ROWS, row_group_size=10), "b.jsonl": as_jsonl(ROWS)}
    anonymous.stand_in.commit(files)
    assert ingest(anonymous, tmp_path / "store", workers=2).documents == 400
    assert anonymous.stand_in.calls.count("resolvers") == 2
    assert len(anonymous.server.requests) > 15


@pytest.mark.parametrize("place", ["hub", "hub_bucket"], indirect=True)
def test_a_walk_costs_few_calls_however_the_files_are_named(place):
    hub, names = place.stand_in, [f"d/{n:02}/{s}/a.txt" for n in range(60) for s in "xy"]
    hub.commit({name: name.encode() for name in [*names, "d_old/00/x/a.txt"]})
    hub.page = 100
    assert place.read("d/*/x/*.txt") == names[::2]
    assert len(hub.calls) - hub.calls.count("resolvers") < 25
    hub.calls.clear()
    addresses = [f"{place.address}/{name}" for name in names]
    assert (
        len(list(Corpus(addresses, None, ReadOptions(), storage_options=place.options).sources))
        == 120
    )
    assert len(hub.calls) < 25
    with pytest.raises(mmbpe.Error, match=r"gone\.txt: no such file"):
        Corpus(
            [*addresses, f"{place.address}/d/gone.txt"],
            None,
            ReadOptions(),
            storage_options=place.options,
        ).survey()


def test_a_proxy_that_lists_no_trees_loses_no_file(hub):
    names, server = [f"d/{n:02}/x/a.txt" for n in range(20)], hub.stand_in.server
    hub.stand_in.commit({name: name.encode() for name in names})
    server.answer = lambda r: hub.stand_in(r._replace(path=r.path.replace("=true", "=false")))
    assert hub.read("d/*/x/*.txt") == hub.read() == names


def test_a_few_files_of_a_large_repository_need_no_listing_of_it(hub):
    hub.stand_in.commit({"a.txt": b"a"} | {f"d/{n}/b.txt": b"b" for n in range(100)})
    assert hub.read("*.txt") == ["a"]
    assert len(hub.stand_in.calls) <= 3


@pytest.mark.parametrize("quota", [{"api": 2}, {"resolvers": 3}], ids=str)
def test_a_spent_quota_is_waited_out_with_a_word(anonymous, pauses, caplog, quota):
    hub, names = anonymous.stand_in, [f"d/{n}.txt" for n in range(8)]
    hub.commit({name: name.encode() for name in names})
    hub.quotas, hub.page = hub.quotas | quota, 2
    with caplog.at_level(logging.WARNING):
        assert anonymous.read("d") == names
    assert set(hub.refused) == set(quota)
    assert len(pauses) == len(hub.refused) and min(pauses) > 290
    assert "the rate limit is reached (HTTP 429). Waiting 30" in caplog.text
    assert "as the server asks. The quota is higher after `hf auth login`" in caplog.text


def test_workers_wait_too_and_say_so(anonymous, tmp_path, capfd, monkeypatch):
    """A worker's clock is its own, so `sitecustomize` takes the long sleeps out of it."""
    (tmp_path / "sitecustomize.py").write_text(
        "import time\nsleep = time.sleep\ntime.sleep = lambda s: s > 100 or sleep(s)"
    )
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)
    monkeypatch.setattr("mmbpe.corpus.plan.MOST_PIECES", 1)
    hub, refusals = anonymous.stand_in, iter([Answer(429, {"RateLimit": '"resolvers";r=0;t=200'})])
    hub.commit({f"{n}.txt": b"text" for n in range(4)})
    hub.server.meddle = lambda request, answer: (
        next(refusals, answer) if "/resolve/" in request.path else answer
    )
    assert ingest(anonymous, tmp_path / "store", workers=2).documents == 4
    assert ".txt: the rate limit is reached (HTTP 429). Waiting 201 s" in capfd.readouterr().err


def test_a_link_is_used_until_it_lapses(hub, monkeypatch):
    monkeypatch.setattr(format, "PIECE_BYTES", 100_000)
    hub.put("a.jsonl", as_jsonl(ROWS))
    corpus = Corpus(hub.address, None, ReadOptions(), storage_options=hub.options)
    pieces, documents = list(corpus.pieces(None, None)), 0
    monkeypatch.setattr("mmbpe.corpus.sources.remote.downloads._downloads", [])
    assert len(pieces) > 4 and hub.stand_in.calls.count("resolvers") == 1
    hub.stand_in.storage.now += 3601
    documents = sum(batch.size for batch in PieceReader(pieces, None))
    assert (documents, hub.stand_in.calls.count("resolvers")) == (200, 2)
    assert not any("authorization" in request.headers for request in hub.server.requests)


@pytest.mark.parametrize(
    ("headers", "seconds"),
    [
        ({"Retry-After": "7"}, 7),
        (
            {
                "Retry-After": "Mon, 01 Jan 2024 00:01:30 GMT",
                "Date": "Mon, 01 Jan 2024 00:00:00 GMT",
            },
            90,
        ),
        ({"Retry-After": "86400"}, 301),
        ({"RateLimit": '"api";r=0;t=55'}, 56),
        ({"RateLimit": '"api";r=10;t=55', "Retry-After": "soon"}, 0),
    ],
)
def test_a_server_is_given_the_pause_that_it_asks_for(web, pauses, headers, seconds):
    web.put("a.txt", b"text")
    faults = [Answer(429, headers)]
    web.server.meddle = lambda _, answer: faults.pop() if faults else answer
    assert web.read("a.txt") == ["text"]
    assert pauses == [pytest.approx(seconds + 0.25, abs=0.1)]


@pytest.mark.parametrize(
    ("service", "refusal"),
    [("s3", SLOW_DOWN), ("gcs", as_json({"error": {"message": "Rate exceeded."}}, 429))],
    ids=["s3", "gcs"],
)
def test_throttling_is_borne_for_longer_than_a_failure(request, pauses, caplog, service, refusal):
    place, numbers = request.getfixturevalue(service), count()
    place.put("a.txt", b"text")
    place.server.meddle = lambda request, answer: (
        refusal if "range" in request.headers and next(numbers) < 10 else answer
    )
    assert place.read("a.txt") == ["text"]
    assert len(pauses) == 10 and "a.txt: the rate limit is reached" in caplog.text


def test_throttling_that_never_ends_is_an_error(web, pauses):
    web.server.meddle = lambda *_: Answer(429)
    with pytest.raises(mmbpe.Error, match="still over the rate limit after 20 attempts"):
        web.read("a.txt")
    assert 300 < sum(pauses) < 600
