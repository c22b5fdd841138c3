"""The Hugging Face Hub. Its client lists a repository at one commit, and HTTP brings the files.

A path is `TYPE/OWNER/NAME/COMMIT/FILE`.
"""

import re
from collections.abc import Iterator, Mapping
from functools import cached_property
from typing import Any
from urllib.parse import unquote

import huggingface_hub
import requests
from huggingface_hub.utils import build_hf_headers  # type: ignore[attr-defined]

from mmbpe.corpus.sources.remote.addresses import shown
from mmbpe.corpus.sources.remote.client import FOLDER, Client, Fault, Stat
from mmbpe.corpus.sources.remote.web import WebClient, size_in
from mmbpe.errors import UsageError

_ADDRESS = re.compile(
    r"hf://(?:(dataset|space|model)s/)?([^/@]+/[^/@]+)"
    r"(?:@(refs/convert/\w+|refs/pr/\d+|[^/]+))?(?:/(.*))?",
    re.DOTALL | re.IGNORECASE,
)


class HubClient(WebClient):
    how_to_log_in = (
        "If the name is right, it is private or gated: run `hf auth login` or set HF_TOKEN, and "
        "accept its terms on its page"
    )

    def __init__(self, address: str, options: Mapping[str, Any]) -> None:
        super().__init__(address, options)
        self._endpoint, self._token = options.get("endpoint"), options.get("token")
        self._session.headers.update(build_hf_headers(token=self._token, library_name="mmbpe"))
        self._commits: dict[tuple[str, str, str], str] = {}

    @cached_property
    def _api(self) -> Any:
        return huggingface_hub.HfApi(endpoint=self._endpoint, token=self._token)

    def locate(self, address: str) -> tuple[str, str]:
        if not (match := _ADDRESS.fullmatch(address)):
            raise UsageError(
                f"{shown(address)} is not of the form hf://datasets/OWNER/NAME[@REVISION]."
            )
        kind, repository, file = match[1] or "model", match[2], match[4] or ""
        revision = unquote(match[3] or "main")
        if (key := (kind, repository, revision)) not in self._commits:
            about = self._api.repo_info(
                repository, repo_type=kind, revision=revision, expand=["sha"], timeout=30
            )
            self._commits[key] = about.sha
        root = f"hf://{kind}s/{repository}" + f"@{revision}" * (revision != "main")
        return f"{root}/{file}", f"{kind}/{repository}/{self._commits[key]}/{file}"

    def below(self, path: str, entry: str) -> str:
        return Client.below(self, path, entry)

    def stat(self, path: str) -> Stat:
        repository, file, place = _parts_of(path)
        if not file:
            return FOLDER
        for found in self._api.get_paths_info(repository, [file], **place):
            return _stat_of(found)
        raise Fault(404)

    def entries(self, path: str, name: str) -> Iterator[tuple[str, Stat]]:
        repository, folder, place = _parts_of(path)

        def listed() -> list[tuple[str, Stat]]:  # the Hub allows a folder 10,000 entries
            found = self._api.list_repo_tree(repository, folder, **place)
            return [(each.path.rpartition("/")[2], _stat_of(each)) for each in found]

        yield from self.retrying(name, listed)

    def fault_of(self, error: Exception) -> Fault | None:
        if (answer := getattr(error, "response", None)) is not None:
            reason = answer.headers.get("X-Error-Code", "")
            return Fault(answer.status_code, reason, answer.headers.get("Retry-After", ""))
        # Which HTTP library the client brings depends on its release.
        if any(kind.__name__ == "TransportError" for kind in type(error).__mro__):
            return Fault(None, type(error).__name__)
        return super().fault_of(error)

    def _url_of(self, path: str) -> str:
        repository, file, place = _parts_of(path)
        return huggingface_hub.hf_hub_url(repository, file, endpoint=self._endpoint, **place)

    def _has_changed(self, answer: requests.Response, stat: Stat) -> bool:
        return size_in(answer) not in (stat.size, None)  # a commit never does, but a proxy may


def _parts_of(path: str) -> tuple[str, str, dict[str, Any]]:
    kind, owner, name, commit, *file = path.rstrip("/").split("/")
    return f"{owner}/{name}", "/".join(file), {"repo_type": kind, "revision": commit}


def _stat_of(found: Any) -> Stat:
    return Stat(False, found.size, found.blob_id) if hasattr(found, "blob_id") else FOLDER
