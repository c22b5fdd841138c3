"""What a long job meets, and what it must not give away."""

import random
import sys
from itertools import count

import pytest
from corpus_support import as_jsonl, as_parquet, read, shrink
from servers import Answer

from mmbpe.corpus.corpus import Corpus
from mmbpe.corpus.options import ReadOptions
from mmbpe.corpus.piece import PieceReader
from mmbpe.corpus.sources.remote import client
from mmbpe.corpus.sources.remote.addresses import parse_storage_options, shown
from mmbpe.errors import Error, UsageError

TEXTS = [random.Random(seed).randbytes(2000).hex() for seed in range(200)]
ROWS = [{"text": text} for text in TEXTS]


@pytest.fixture(params=["s3", "web", "hub", "gcs"])
def streaming(request):
    return request.getfixturevalue(request.param)


def test_a_dropped_connection_is_taken_up_at_the_byte_reached(streaming):
    streaming.put("a.jsonl", lines := as_jsonl(ROWS))
    streaming.put("b.parquet", table := as_parquet(ROWS))
    streaming.server.meddle = lambda _, answer: answer._replace(
        cut_after=70_000 if len(answer.body) > 70_000 else None
    )
    assert streaming.read() == TEXTS * 2
    assert len(streaming.server.requests) > 2 * client.ATTEMPTS
    assert streaming.server.bytes_sent < 1.25 * len(lines + table)


def test_a_server_without_ranges_is_read_again_up_to_the_byte_reached(web):
    web.stand_in.has_ranges, cuts = False, count(100_000, 300_000)
    web.put("a.jsonl", as_jsonl(ROWS))
    web.server.meddle = lambda _, answer: answer._replace(cut_after=next(cuts))
    assert web.read("a.jsonl") == TEXTS


def test_busy_and_failing_servers_are_asked_again(streaming):
    streaming.put("in/a.jsonl", as_jsonl(ROWS))
    faults = iter([429, 500, None, 503, 502, None, 429, None, 504, None, 503])
    streaming.server.meddle = lambda _, answer: (
        Answer(status) if (status := next(faults, None)) else answer
    )
    assert streaming.read("in") == TEXTS


@pytest.mark.parametrize("fault", [Answer(503), None])
def test_the_attempts_are_bounded(streaming, fault):
    streaming.put("a.jsonl", as_jsonl(ROWS[:20]))
    failed = []

    def meddle(request, answer):
        if len(answer.body) < 10_000:
            return answer
        failed.append(request)
        return fault or answer._replace(cut_after=0)

    streaming.server.meddle = meddle
    with pytest.raises(Error, match=r"a.jsonl: gave up after 8 attempts.*run the command again"):
        streaming.read("a.jsonl")
    assert len(failed) == client.ATTEMPTS


@pytest.mark.parametrize("place", ["s3", "web", "gcs", "hub_bucket"], indirect=True)
def test_an_object_that_changes_during_a_job_is_an_error(place):
    place.put("a.txt", b"before")
    corpus = Corpus(f"{place.address}/a.txt", None, ReadOptions(), storage_options=place.options)
    (piece,) = corpus.pieces(None, None)
    place.put("a.txt", b"behind")
    with pytest.raises(Error, match=r"a\.txt changed"):
        list(PieceReader([piece], None))


def test_a_branch_is_pinned_to_its_commit(hub, monkeypatch):
    shrink(monkeypatch)
    hub.stand_in.commit({"a.txt": b"old a", "b/b.txt": b"old b"})
    hub.stand_in.commit({"a.txt": b"converted"}, "refs/convert/parquet")

    def push(_, answer):
        hub.stand_in.commit({"a.txt": b"new a", "b/b.txt": b"new b"})
        return answer

    hub.server.meddle = push
    assert hub.read() == ["old a", "old b"]
    assert hub.read() == ["new a", "new b"]
    assert not any("authorization" in request.headers for request in hub.server.requests)
    hub.address += "@refs/convert/parquet"
    assert hub.read() == ["converted"]


@pytest.mark.parametrize(
    ("status", "advice"),
    [(401, "no valid credentials"), (403, "access is denied"), (404, "Check the address")],
)
@pytest.mark.parametrize("service", ["s3", "web", "gcs"])
def test_each_refusal_has_its_advice_and_no_secret(request, service, status, advice):
    place = request.getfixturevalue(service)
    place.server.meddle = lambda *_: Answer(status)
    place.address = place.address.replace("http://", "http://me:hunter2@")
    with pytest.raises(Error, match=advice) as raised:
        place.read("a.txt" + "?X-Amz-Signature=hunter2" * (service == "web"))
    assert "hunter2" not in str(raised.value) and "dummy" not in str(raised.value)
    assert raised.value.__suppress_context__
    assert len(place.server.requests) <= 2


def test_a_gated_dataset_says_how_to_log_in(hub):
    hub.put("a.txt", b"text")
    hub.options["token"] = "hf_wrong_token"
    with pytest.raises(Error, match=r"HTTP 401, GatedRepo.*hf auth login"):
        hub.read()


@pytest.mark.parametrize(
    ("module", "address", "extra"),
    [("s3fs", "s3://a/b", "s3"), ("huggingface_hub", "hf://datasets/a/b", "hub")],
)
def test_a_missing_extra_is_named(monkeypatch, module, address, extra):
    monkeypatch.setitem(sys.modules, module, None)
    monkeypatch.delitem(sys.modules, f"mmbpe.corpus.sources.remote.{extra}", raising=False)
    with pytest.raises(Error, match=rf"pip install 'mmbpe\[{extra}\]'"):
        read(address)


def test_what_is_shown_of_an_address():
    assert shown("https://me:p@ss@host/a.txt?sig=1#x") == "https://host/a.txt"
    assert shown("sftp://me:pw@host/a?.txt") == "sftp://host/a?.txt"
    assert shown("abfs://box@account/a?sig=1") == "abfs://box@account/a"
    assert shown("odd?name=1") == "odd?name=1"


def test_storage_options():
    pairs = ["anon=True", "secret=0123", "key=123", "port=22", "a.b=x=y", 'a.c={"d": 1}']
    expected = {"anon": True, "secret": "0123", "key": "123", "port": 22}
    assert parse_storage_options(pairs) == expected | {"a": {"b": "x=y", "c": {"d": 1}}}
    with pytest.raises(UsageError, match="KEY=VALUE") as raised:
        parse_storage_options(["hunter2"])
    assert "hunter2" not in str(raised.value)
