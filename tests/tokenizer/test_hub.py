"""Fetching from a stand-in for the Hugging Face Hub, on loopback."""

import hashlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace
from urllib.parse import unquote

import huggingface_hub.file_download
import pytest

from mmbpe import Error, Tokenizer

pytestmark = pytest.mark.filterwarnings("error::mmbpe.DataWarning")


@pytest.fixture
def hub(train_hf, tmp_path, monkeypatch):
    """Serves `files` by revision and name. A number among them is the status to answer."""
    state = SimpleNamespace(files={"main": {"tokenizer.json": json.dumps(train_hf())}}, code=None)
    state.pauses, state.refusals = [], {}  # by a part of a path, the RateLimit of each 429

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            kind, revision, name = self.path.removeprefix("/api/models").split("/", 5)[3:]
            files, name = state.files.get(unquote(revision)), unquote(name).partition("?")[0]
            content, code = (files or {}).get(name, 404), state.code
            if kind == "tree" and (paths := [path for path in files if path.startswith(name)]):
                content = json.dumps(
                    [{"type": "file", "path": p, "size": 1, "oid": ""} for p in paths]
                )
            if content == 404:
                code = "EntryNotFound" if files else "RevisionNotFound"
            limits = next(
                (v.pop() for k, v in state.refusals.items() if v and k in self.path), None
            )
            content = content if limits is None else 429
            status, body = (content, b"") if isinstance(content, int) else (200, content.encode())
            self.send_response(status)
            self.send_header("RateLimit", limits or "")
            self.send_header("X-Error-Code", code or "")
            self.send_header("X-Repo-Commit", hashlib.sha1(revision.encode()).hexdigest())
            self.send_header("ETag", hashlib.sha1(body).hexdigest())
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            self.wfile.write(body * (self.command == "GET"))

        do_HEAD = do_GET

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        endpoint = f"http://127.0.0.1:{server.server_port}"
        monkeypatch.setattr(huggingface_hub.constants, "ENDPOINT", endpoint)
        template = endpoint + "/{repo_id}/resolve/{revision}/{filename}"
        for module in (huggingface_hub.constants, huggingface_hub.file_download):  # by release
            monkeypatch.setattr(module, "HUGGINGFACE_CO_URL_TEMPLATE", template, raising=False)
        monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_DISABLE_TELEMETRY", True)
        monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
        monkeypatch.setattr("time.sleep", state.pauses.append)
        monkeypatch.setenv("NO_PROXY", "127.0.0.1")
        yield state
        server.shutdown()


def test_a_revision_and_its_templates_are_fetched_and_then_load_offline(hub, monkeypatch):
    templates = {"chat_template.jinja": "a", "additional_chat_templates/tool_use.jinja": "b"}
    hub.files["refs/pr/1.0"] = hub.files["main"] | templates
    for offline in (False, True):
        monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", offline)
        assert not Tokenizer.load("some/model")._model.conventions.chat_templates
        pinned = Tokenizer.load("some/model@refs/pr/1.0")._model.conventions
        assert pinned.chat_templates == {"default": "a", "tool_use": "b"}


@pytest.mark.parametrize("where", ["tokenizer.json", "tokenizer_config.json", "/tree/"])
def test_the_rate_limit_is_waited_out(hub, caplog, where):
    hub.files["main"] |= {"chat_template.jinja": "a", "additional_chat_templates/b.jinja": "b"}
    hub.refusals[where] = ['"api";r=0;t=200'] * 8  # more than huggingface_hub bears by itself
    assert Tokenizer.load("some/model")._model.conventions.chat_templates["b"] == "b"
    assert len(hub.pauses) >= 6 and min(hub.pauses) > 200
    assert "some/model: the rate limit is reached (HTTP 429). Waiting 201 s" in caplog.text


def test_a_missing_revision_is_named(hub):
    with pytest.raises(Error, match="no branch, tag or commit 'v2'"):
        Tokenizer.load("some/model@v2")


def test_an_outage_of_a_side_file_stops_loading_until_it_ends(hub):
    hub.files["main"]["tokenizer_config.json"] = 503
    with pytest.raises(Error, match=r"did not serve tokenizer_config.json") as refusal:
        Tokenizer.load("some/model")
    assert Tokenizer.load(str(refusal.value).split("load ")[1].split("\n")[0]).vocab_size == 900
    hub.files["main"]["tokenizer_config.json"] = json.dumps({"eos_token": "<end>"})
    tokenizer = Tokenizer.load("some/model")
    assert tokenizer.id_to_token(tokenizer.eos_id) == "<end>"


def test_a_gated_model_asks_to_log_in(hub):
    hub.files["main"]["tokenizer.json"], hub.code = 401, "GatedRepo"
    with pytest.raises(Error, match=r"gated model.*hf auth login"):
        Tokenizer.load("some/model")
