"""A remote file arrives whole and as itself, or the job fails."""

import io
import re
import zipfile
from itertools import count
from urllib.parse import urlsplit

import pytest
from corpus_support import read
from servers import Answer
from stand_ins import file_answer

import mmbpe
from mmbpe.corpus.corpus import Corpus
from mmbpe.corpus.options import ReadOptions
from mmbpe.errors import Error

TEXT = "".join(f"line {number}\n" for number in range(9000))
HTML = {"Content-Type": "text/html; charset=utf-8"}
LOGIN = Answer(200, HTML, b'<!DOCTYPE html><title>Sign in</title><a href="reset/">Forgot?</a>')
SIGNATURES = [
    "X-Amz-Algorithm=A&X-Amz-Credential={0}&X-Amz-Date={0}&X-Amz-Signature={0}",
    "AWSAccessKeyId={0}&Signature={0}&x-amz-security-token={0}&Expires={0}",
    "X-Goog-Credential={0}&X-Goog-Date={0}&X-Goog-Expires={0}&X-Goog-Signature={0}",
    "GoogleAccessId={0}&Expires={0}&Signature={0}",
    "Policy={0}&Signature={0}&Key-Pair-Id={0}",
    "st={0}&se={0}&sp=r&sv={0}&sr=b&skoid={0}&sktid={0}&skt={0}&ske={0}&sks=b&skv={0}&sig={0}",
]


def locations_of(*links, **options):
    corpus = Corpus(links, None, ReadOptions(), storage_options=options)
    return [source.location for source in corpus.sources]


@pytest.mark.parametrize("signature", SIGNATURES)
def test_links_that_differ_only_in_their_signature_are_one_file(web, signature):
    web.put("get.txt", b"text")
    file, first, second = f"{web.address}/get.txt", signature.format(1), signature.format(2)
    assert locations_of(f"{file}?{first}", f"{file}?{second}") == [file]
    links = [f"{file}?id=1&{first}", f"{file}?{second}&id=1", f"{file}?id=1&skip=2&{first}"]
    one, _ = locations_of(*links)
    assert one == f"{file}#e3f9a3f14ad8fc81"  # as the stores and caches of 0.2.0 have it


def test_any_other_difference_makes_another_file(web):
    web.put("get.txt", b"text")
    keys = ["skip", "sku", "pageToken", "token", "policy", "st", "sig", "Expires", "x-amz-meta"]
    queries = [f"{key}={value}" for key in keys for value in "12"]
    queries += ["id=%E8", "id=%E9", "id=a&id=b", "id=b&id=a"]
    assert len(locations_of(*(f"{web.address}/get.txt?{q}" for q in queries))) == len(queries)
    with pytest.raises(Error, match="two logins"):
        read([f"{web.address}/get.txt".replace("//", f"//{user}:pw@") for user in "ab"])


def test_a_query_counts_in_other_file_systems_too(web, gcs):
    def archive(request, _):
        with zipfile.ZipFile(data := io.BytesIO(), "w") as zipped:
            zipped.writestr(zipfile.ZipInfo("a.txt"), urlsplit(request.path).query)
        return file_answer(request, data.getvalue())

    web.server.meddle = archive
    assert read([f"zip://a.txt::{web.address}/get?id={n}" for n in "12"]) == ["id=1", "id=2"]
    gcs.put("a.txt", b"text")
    links = [f"{gcs.address}/a.txt?generation={number}" for number in "12"]
    assert len(locations_of(*links, **gcs.options)) == 2


def test_a_link_that_a_store_may_hold_without_its_query_is_not_counted_again(web, tmp_path):
    web.put("a.txt", b"text")
    mmbpe.ingest(f"{web.address}/a.txt", tmp_path / "store")  # as 0.2.0 stored the link below
    with pytest.raises(Error, match="may already hold"):
        mmbpe.ingest(f"{web.address}/a.txt?token=1", tmp_path / "store")


def test_no_credential_in_an_address_is_shown(web, s3):
    web.put("a.txt", b"text")
    assert "hunter2" not in str(locations_of(f"simplecache::{web.address}/a.txt?token=hunter2"))
    keyed = ["s3://me:hunter2@corpus/a", f"s3://{'A' * 20}:hunter2/x@corpus/a"]
    for address in [*keyed, f"{s3.address}/a?sig=hunter2", "hf://a?t=hunter2"]:
        with pytest.raises(Error) as raised:
            locations_of(address, s3=s3.options)
        assert "hunter2" not in str(raised.value)


@pytest.mark.parametrize("login", ["/login?next=hunter2", "/hunter2/login/"])
@pytest.mark.parametrize("path", ["a.txt", "a.html", "get", "in/", "in/*.txt"])
def test_a_redirect_to_a_login_is_an_error(web, login, path):
    moved = Answer(302, {"Location": login})
    web.server.meddle = lambda request, _: LOGIN if "login" in request.path else moved
    with pytest.raises(Error, match=r"redirects to 127.0.0.1, which gives a.* page") as raised:
        web.read(path)
    assert "hunter2" not in str(raised.value)


def test_a_page_in_place_of_the_data_is_an_error(web, hub):
    hub.put("a.txt", b"short")
    web.server.meddle = lambda *_: Answer(200, HTML, b'\n<html><input type="password">')
    for place, path in [(web, "a.txt"), (web, "get"), (web, ""), (hub, "a.txt")]:
        with pytest.raises(Error, match="html=true"):
            place.read(path)
    with pytest.raises(Error, match="gives a web page"):
        read(f"simplecache::{web.address}/a.txt")
    web.server.meddle = lambda *_: Answer(200, HTML, b'<a href="a?id=1"></a><a href="a?id=2">')
    with pytest.raises(Error, match="differ only in their queries"):
        web.read()


def test_pages_and_redirects_that_are_meant_are_read(web):
    for name, data in {"v2/a.html": b"<p>a", "v2/b.txt": b"b", "page": b"<p>c"}.items():
        web.put(name, data)

    def meddle(request, answer):
        if "latest" in request.path:
            return Answer(302, {"Location": request.path.replace("latest", "v2")})
        return answer._replace(headers=answer.headers | HTML)

    web.server.meddle = meddle
    assert web.read("latest/") == ["<p>a", "b"]
    web.options["html"] = True
    assert web.read("page") == ["<p>c"]


@pytest.mark.parametrize("is_dropped", [True, False])
@pytest.mark.parametrize("hidden", [{}, {"Content-Length": ""}])
def test_ranges_of_an_unknown_total_give_every_byte(web, tmp_path, is_dropped, hidden):
    web.put("a.txt", data := TEXT.encode())

    def meddle(request, answer):
        start = int(re.search(r"\d+", request.headers["range"])[0])
        if answer.status == 416:
            return Answer(416)
        body = answer.body if is_dropped else answer.body[:20_000]
        stretch = {"Content-Range": f"bytes {start}-{start + len(body) - 1}/*"}
        return Answer(206, answer.headers | stretch | hidden, body, 20_000 if is_dropped else None)

    web.server.meddle = meddle
    assert web.read("a.txt") == [TEXT]
    assert web.server.bytes_sent < len(data) + 10


@pytest.mark.parametrize("hidden", [["Content-Length"], ["ETag"], ["Content-Length", "ETag"]])
def test_a_drop_is_noticed_with_no_length_or_version(web, tmp_path, hidden):
    web.stand_in.has_ranges, cuts = False, iter([0, 50_000, 30_000, 70_000])
    web.put("a.txt", TEXT.encode())
    web.server.meddle = lambda _, answer: answer._replace(
        headers=answer.headers | dict.fromkeys(hidden, ""), cut_after=next(cuts, None)
    )
    assert web.read("a.txt") == [TEXT]


def test_two_answers_with_no_version_are_not_spliced(web, tmp_path):
    numbers = count()
    web.server.meddle = lambda *_: Answer(200, {}, b"%d" % (n := next(numbers)) * 90, 40 * n)
    with pytest.raises(Error, match=r"a\.txt changed"):
        web.read("a.txt")


def test_a_server_that_refuses_ranges_has_no_empty_files(web):
    web.put("a.txt", b"text")
    web.server.meddle = lambda request, answer: (
        Answer(416) if "range" in request.headers else answer
    )
    assert web.read("a.txt") == ["text"]
