"""Where the services differ from a plain server of files."""

import datetime
import gzip
import ipaddress
import ssl
import threading
from contextlib import ExitStack
from dataclasses import replace
from itertools import count, cycle

import fsspec
import pytest
import zstandard
from corpus_support import as_jsonl, as_parquet, read, shrink
from servers import Answer, serving
from stand_ins import as_json, file_answer

from mmbpe.corpus.sources.remote import redirects, web_session
from mmbpe.errors import Error

TEXTS = [f"document {number} of many words" for number in range(40)]
LINES = as_jsonl({"text": text} for text in TEXTS)
ENCODED = {
    "a.jsonl": gzip.compress(LINES),
    "b.jsonl.gz": gzip.compress(LINES),
    "c.jsonl.gz": gzip.compress(gzip.compress(LINES)),
    "d.jsonl.zst": gzip.compress(zstandard.compress(LINES)),
    "e.parquet": gzip.compress(as_parquet([{"text": text} for text in TEXTS])),
}


def test_objects_stored_with_gzip_are_read_from_the_bucket_and_by_their_links(gcs, monkeypatch):
    shrink(monkeypatch, block=512, piece=50)
    for name, data in ENCODED.items():
        gcs.put(name, data)
        gcs.stand_in.encodings[f"data/{name}"] = "gzip"
        assert gcs.read(name) == read(f"{gcs.server.url}/bucket/data/{name}") == TEXTS, name


@pytest.mark.parametrize("service", ["s3", "web", "gcs"])
def test_a_stored_encoding_is_undone_or_named(request, service):
    place, encoding = request.getfixturevalue(service), {"Content-Encoding": "gzip"}
    place.put("a.jsonl", ENCODED["a.jsonl"])
    place.server.meddle = lambda request, answer: answer._replace(
        headers=answer.headers | (encoding if "range" in request.headers else {})
    )
    assert place.read("a.jsonl") == TEXTS
    encoding["Content-Encoding"] = "br"
    with pytest.raises(Error, match=r"a\.jsonl is stored with Content-Encoding: br"):
        place.read("a.jsonl")


def test_the_default_class_of_gcsfs_reads_ordinary_and_zonal_buckets(gcs):
    """At a plain HTTP endpoint it makes no gRPC call, so the stand-in sees all that it asks."""
    gcsfs = pytest.importorskip("gcsfs.extended_gcsfs", reason="earlier releases have one class")
    assert fsspec.get_filesystem_class("gs") is gcsfs.ExtendedGcsFileSystem
    gcs.put("a.jsonl", LINES)
    assert gcs.read("a.jsonl") == TEXTS
    assert len(gcs.server.requests) == 2
    gcs.stand_in.storage_class = "RAPID"
    assert gcs.read() == TEXTS


def test_cloud_storage_says_what_is_wrong_and_needs_no_right_to_list(gcs):
    gcs.put("a.txt", b"text")
    denied = as_json({"error": {"code": 403, "message": "No storage.objects.list access."}}, 403)
    gcs.server.meddle = lambda request, answer: denied if "prefix=" in request.path else answer
    assert gcs.read("a.txt") == ["text"]
    with pytest.raises(Error, match="no such file"):
        gcs.read("b.txt")
    with pytest.raises(Error, match=r"denied \(HTTP 403, No storage.objects.list"):
        gcs.read()


def test_an_empty_page_does_not_end_a_listing_of_s3(s3):
    s3.put("in/a.txt", b"text")
    passed_on = s3.server.answer
    empty = (
        b"<R><IsTruncated>true</IsTruncated><NextContinuationToken>t</NextContinuationToken></R>"
    )

    def meddle(request, answer):
        if "list-type" not in request.path:
            return answer
        first = request._replace(path=request.path.replace("&continuation-token=t", ""))
        return Answer(200, {}, empty) if first == request else passed_on(first)

    s3.server.meddle = meddle
    assert s3.read("in") == s3.read("in/") == s3.read("*/a.txt") == ["text"]


@pytest.mark.parametrize("service", ["s3", "gcs"])
def test_a_listing_that_is_cut_short_is_asked_for_again(request, service):
    place, numbers = request.getfixturevalue(service), count()
    place.put("a.txt", b"text")
    place.server.meddle = lambda request, answer: answer._replace(
        cut_after=10 if "prefix=" in request.path and next(numbers) % 3 == 0 else None
    )
    assert place.read() == ["text"]


@pytest.mark.parametrize("action", ["revision", "paths-info", "tree"])
def test_a_silent_or_broken_call_to_the_hub_is_made_again(hub, action):
    hub.put("d/a.txt", b"text")
    hub.options["timeout"], is_over, numbers = 0.2, threading.Event(), count()

    def meddle(request, answer):
        if f"/{action}/" in request.path and (number := next(numbers)) < 2:
            is_over.wait(60 * number)
            return answer._replace(cut_after=3)
        return answer

    hub.stand_in.server.meddle = meddle
    assert hub.read("d") == ["text"]
    assert next(numbers) > 2
    is_over.set()


def test_the_hub_is_not_asked_offline_and_names_a_spent_allowance(hub, monkeypatch):
    hub.put("a.txt", b"text")
    hub.server.meddle = lambda *_: Answer(402, {"X-Error-Code": "EgressLimitReached"})
    with pytest.raises(Error, match=r"may download no more \(HTTP 402, EgressLimitReached"):
        hub.read()
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    with pytest.raises(Error, match="HF_HUB_OFFLINE"):
        hub.read()


def test_netrc_replaces_no_credentials_and_joins_no_signature(hub, web, tmp_path, monkeypatch):
    (tmp_path / "netrc").write_text("default login anonymous password x\n")
    monkeypatch.setenv("NETRC", str(tmp_path / "netrc"))
    hub.stand_in.commit({"large.txt": b"large", "small.txt": b"small"})
    hub.stand_in.in_git = ["small.txt"]
    assert hub.read() == ["large", "small"]
    web.put("a.txt", b"text")

    def sent(address, **options):
        web.server.forget()
        assert replace(web, address=address, options=options).read("a.txt") == ["text"]
        return {request.headers.get("authorization") for request in web.server.requests}

    assert sent(web.address) == {"Basic YW5vbnltb3VzOng="}
    assert sent(web.address, headers={"Authorization": "Bearer t"}) == {"Bearer t"}
    assert sent(web.address.replace("://", "://me:pw@")) == {"Basic bWU6cHc="}
    assert read(f"{web.address}/a.txt?X-Amz-Signature=s") == ["text"]
    assert "authorization" not in web.server.requests[-1].headers


@pytest.fixture
def certificate(tmp_path, monkeypatch):
    """The file of a certificate for loopback that nobody trusts, and a server's side of it."""
    from cryptography import x509
    from cryptography.hazmat.primitives import hashes, serialization
    from cryptography.hazmat.primitives.asymmetric import ec

    key, name = ec.generate_private_key(ec.SECP256R1()), x509.Name.from_rfc4514_string("CN=test")
    years = datetime.datetime(2020, 1, 1), datetime.datetime(2120, 1, 1)
    hosts = x509.SubjectAlternativeName([x509.IPAddress(ipaddress.ip_address("127.0.0.1"))])
    builder = x509.CertificateBuilder(name, name, key.public_key(), 1, *years)
    signed, pem = (
        builder.add_extension(hosts, False).sign(key, hashes.SHA256()),
        serialization.Encoding.PEM,
    )
    secret = key.private_bytes(pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
    (path := tmp_path / "a.pem").write_bytes(signed.public_bytes(pem) + secret)
    (context := ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)).load_cert_chain(path)
    for variable in ["REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE", "SSL_CERT_FILE"]:
        monkeypatch.delenv(variable, raising=False)
    monkeypatch.setattr(
        web_session, "_usual_certificates", web_session._usual_certificates.__wrapped__
    )
    return str(path), context


@pytest.mark.parametrize("variable", ["SSL_CERT_FILE", "REQUESTS_CA_BUNDLE"])
def test_one_set_of_certificates_and_a_dropped_handshake(hub, certificate, monkeypatch, variable):
    (path, context), server, numbers = certificate, hub.stand_in.server, count()
    accept = server.get_request

    def get_request():
        connection, address = accept()
        if next(numbers) == 1:  # as a busy load balancer does
            with connection:
                raise OSError(connection.recv(1 << 16))
        return context.wrap_socket(connection, server_side=True), address

    server.get_request, hub.options["endpoint"] = get_request, server.url.replace("http", "https")
    hub.put("a.txt", b"text")
    with pytest.raises(Error, match=r"certificate is not trusted \(self.signed.*SSL_CERT_FILE"):
        hub.read()
    monkeypatch.setenv(variable, path)
    assert hub.read() == ["text"]
    assert next(numbers) > 2


@pytest.fixture
def mirrors(web):
    """`web` sends each request to the next of two, which have ETags of their own."""
    with ExitStack() as stack:
        servers = [stack.enter_context(serving(lambda r: file_answer(r, LINES))) for _ in "ab"]
        for server in servers:
            server.own = {"ETag": server.url, "Last-Modified": "Mon, 01 Jan 2024 00:00:00 GMT"}
            server.meddle = lambda _, a, s=server: a._replace(headers=a.headers | s.own)
        turns = cycle(servers)
        web.server.meddle = lambda r, _: Answer(302, {"Location": next(turns).url + r.path})
        yield servers


def test_a_file_is_read_from_one_mirror_or_from_those_that_agree(web, mirrors, monkeypatch):
    assert web.read("a.jsonl") == TEXTS
    assert [len(each.requests) for each in [web.server, *mirrors]] == [1, 2, 0]
    monkeypatch.setattr(redirects, "_MOST_KEPT", 0)
    assert web.read("a.jsonl") == TEXTS
    assert [len(each.requests) for each in mirrors] == [3, 1]
    mirrors[0].own["Last-Modified"] = "Tue, 02 Jan 2024 00:00:00 GMT"
    mirrors[0].answer = lambda request: file_answer(request, LINES.replace(b"many", b"some"))
    assert web.read("a.jsonl") == TEXTS


def test_a_mirror_is_sent_no_credentials(web, mirrors):
    web.options["headers"] = {"Authorization": "Bearer hunter2", "Cookie": "session=hunter2"}
    mirrors[0].own |= {"Content-Type": "text/html", "ETag": "", "Last-Modified": ""}
    assert web.read("a.jsonl") == TEXTS
    assert "hunter2" not in str([each.requests for each in mirrors])


def test_a_mirror_that_fails_is_left(web, mirrors):
    answer = mirrors[0].answer
    mirrors[0].answer = lambda r: answer(r) if len(mirrors[0].requests) == 1 else Answer(503)
    assert web.read("a.jsonl") == TEXTS
