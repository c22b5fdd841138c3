import os
import socket
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from uuid import uuid4

import pytest
from corpus_support import BeforeSpaces, batches_in, documents_in
from servers import DUMMY_KEYS, Server, moto_bucket, serving
from stand_ins import CloudStorage, Hub, Site

from mmbpe.corpus.corpus import Corpus
from mmbpe.corpus.options import ReadOptions

# No client may look for credentials, or call, anywhere but on the servers that the tests start.
CONFINED = {
    "AWS_EC2_METADATA_DISABLED": "true",  # again, since all of AWS's variables are cleared
    "AWS_CONFIG_FILE": os.devnull,
    "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "NETRC": os.devnull,
    "no_proxy": "127.0.0.1",
}


@dataclass
class Place:
    """A folder on a service."""

    address: str
    server: Server  # that sends the files
    put: object
    options: dict = field(default_factory=dict)
    stand_in: object = None

    @property
    def flags(self):
        return [f"--storage-option={key}={value}" for key, value in self.options.items()]

    def read(self, path="", **options):
        address = f"{self.address}/{path}"
        corpus = Corpus(address, None, ReadOptions(**options), storage_options=self.options)
        found = documents_in(batches_in(corpus, BeforeSpaces))
        return found


@pytest.fixture(autouse=True)
def confined(monkeypatch):
    for name in [name for name in os.environ if name.startswith("AWS_")]:
        monkeypatch.delenv(name)
    for name, value in CONFINED.items():
        monkeypatch.setenv(name, value)
    monkeypatch.setattr("mmbpe.corpus.sources.remote.client.FIRST_PAUSE", 0.001)
    monkeypatch.setattr("mmbpe.corpus.sources.remote.client._LONGEST_OWN_PAUSE", 0.01)


@pytest.fixture(scope="session")
def moto():
    with pytest.MonkeyPatch.context() as patch, ExitStack() as stack:
        for name, value in CONFINED.items():
            patch.setenv(name, value)
        started = stack.enter_context(moto_bucket("corpus"))
        patch.undo()
        yield started


@pytest.fixture
def s3(moto):
    # All of moto's servers share their objects, and other folders import these fixtures anew.
    (server, put), prefix = moto, f"test{uuid4().hex}"
    server.meddle = lambda _, answer: answer
    server.forget()
    options = {"endpoint_url": server.url, **DUMMY_KEYS}
    return Place(f"s3://corpus/{prefix}", server, lambda k, v: put(f"{prefix}/{k}", v), options)


@pytest.fixture
def web():
    with serving(site := Site()) as server:

        def put(path, data):
            site.files[f"data/{path}"] = data

        yield Place(f"{server.url}/data", server, put, stand_in=site)


@pytest.fixture
def hub(web, monkeypatch):
    with serving(stand_in := Hub(web.server.url, web.stand_in)) as server:
        # In this order, since the first import reads the variable for good.
        monkeypatch.setattr("huggingface_hub.constants.HF_HUB_DISABLE_TELEMETRY", True)
        monkeypatch.setattr("huggingface_hub.constants.ENDPOINT", server.url)
        monkeypatch.setenv("HF_ENDPOINT", server.url)

        def put(path, data):
            stand_in.commit(stand_in.commits.get(stand_in.branches.get("main"), {}) | {path: data})

        stand_in.token, stand_in.server = "hf_dummy_token", server
        options = {"endpoint": server.url, "token": stand_in.token}
        yield Place("hf://datasets/org/data", web.server, put, options, stand_in)


@pytest.fixture
def gcs(monkeypatch):
    """Google's libraries like to look around, so any other host is refused, and fails the test."""
    strays, connect, look_up = [], socket.socket.connect, socket.getaddrinfo

    def check(host):
        strays.extend({host} - {"127.0.0.1"})
        assert not strays

    monkeypatch.setattr(socket.socket, "connect", lambda s, to: check(to[0]) or connect(s, to))
    monkeypatch.setattr(socket, "getaddrinfo", lambda h, *a, **k: check(h) or look_up(h, *a, **k))
    with serving(storage := CloudStorage()) as server:

        def put(path, data):
            storage.files[f"data/{path}"] = data

        options = {"endpoint_url": server.url, "token": "anon", "project": "dummy"}
        yield Place("gs://bucket/data", server, put, options, storage)
    assert not strays


@pytest.fixture(params=["s3", "web", "hub", "hub_bucket", "gcs"])
def place(request):
    if request.param == "hub_bucket":
        return replace(request.getfixturevalue("hub"), address="hf://buckets/org/bucket")
    return request.getfixturevalue(request.param)
