"""The Hugging Face Hub: a repository at one commit, or a bucket.

A path is `TYPE/OWNER/NAME/COMMIT/FILE`. huggingface_hub gives the endpoint and the token. Its own
requests have no time limit, and other certificates and retries than those that bring the files.
"""

import re
import threading
from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple
from urllib.parse import quote, unquote, urlsplit

import requests
from huggingface_hub import constants
from huggingface_hub.utils import build_hf_headers  # type: ignore[attr-defined]

from mmbpe.corpus.sources.remote.addresses import shown
from mmbpe.corpus.sources.remote.client import ANY_VERSION, FOLDER, Client, Fault, NotFound, Stat
from mmbpe.corpus.sources.remote.hub_listings import Listings, is_within
from mmbpe.corpus.sources.remote.web import WebClient, size_in
from mmbpe.errors import Error, UsageError

_ADDRESS = re.compile(
    r"hf://(?:(dataset|space|model|bucket)s/)?([^/@]+/[^/@]+)"
    r"(?:@(refs/convert/\w+|refs/pr/\d+|[^/]+))?(?:/(.*))?",
    re.DOTALL | re.IGNORECASE,
)
_BUCKET = "bucket"


class _Repository(NamedTuple):
    kind: str
    name: str
    commit: str  # a bucket has none

    def route(self, action: str) -> str:
        return f"{self.kind}s/{self.name}/{action}" + f"/{self.commit}" * (self.kind != _BUCKET)


class HubClient(WebClient):
    how_to_log_in = (
        "If the name is right, it is private or gated: run `hf auth login` or set HF_TOKEN, and "
        "accept its terms on its page"
    )
    _reads_netrc = False

    def __init__(self, address: str, options: Mapping[str, Any]) -> None:
        super().__init__(address, options)
        self._endpoint = (options.get("endpoint") or constants.ENDPOINT).rstrip("/")
        headers = build_hf_headers(token=options.get("token"), library_name="mmbpe")
        self._session.headers.update(headers)
        if "Authorization" not in self._session.headers:
            self.how_to_wait_less = " The quota is higher after `hf auth login`, or with HF_TOKEN."
        self._commits: dict[_Repository, str] = {}
        self._listings: dict[_Repository, Listings] = defaultdict(Listings)
        self._listing = threading.Lock()

    def locate(self, address: str) -> tuple[str, str]:
        match = _ADDRESS.fullmatch(address)
        if not match or (match[1] == _BUCKET and match[3]):
            raise UsageError(
                f"{shown(address)} is not of the form hf://datasets/OWNER/NAME[@REVISION], or "
                "hf://buckets/OWNER/NAME."
            )
        if constants.HF_HUB_OFFLINE:
            raise Error(f"{shown(address)} cannot be read while HF_HUB_OFFLINE is set. Unset it.")
        kind, name, file = match[1] or "model", match[2], match[4] or ""
        revision = unquote(match[3] or "main")
        branch = _Repository(kind, name, quote(revision, safe=""))
        if kind != _BUCKET and branch not in self._commits:
            self._commits[branch] = self._api(branch.route("revision"), "expand=sha").json()["sha"]
        root = f"hf://{kind}s/{name}" + f"@{revision}" * (revision != "main")
        return f"{root}/{file}", f"{kind}/{name}/{self._commits.get(branch, '-')}/{file}"

    def below(self, path: str, entry: str) -> str:
        return Client.below(self, path, entry)

    def stat(self, path: str) -> Stat:
        repository, file = _parts_of(path)
        if not file:
            return FOLDER
        if listings := self._listings_with(repository, file, file.rpartition("/")[0]):
            found = listings.stat(file)
        elif repository.kind == _BUCKET:  # its listing of a file's path gives that file
            entries = self._listed(repository, file)
            found = next((stat if at == file else FOLDER for at, stat in entries), None)
        else:
            answer = self._api(repository.route("paths-info"), form={"paths": file})
            found = next(map(_stat_of, answer.json()), None)
        if not found:
            raise Fault(404)
        return found

    def entries(self, path: str, name: str) -> Iterator[tuple[str, Stat]]:
        repository, folder = _parts_of(path)
        if listings := self._listings_with(repository, folder, folder):
            yield from listings.entries(folder)
            return
        for at, stat in self._listed(repository, folder):
            if at != folder:
                yield at.rpartition("/")[2], stat

    def _listings_with(self, repository: _Repository, path: str, folder: str) -> Listings | None:
        """Those with all that is in `folder`. None if the Hub is to be asked about `path` alone."""
        with self._listing:
            listings = self._listings[repository]
            is_new = not listings.covers(path, folder)
            if is_new and (tree := listings.tree_worth_listing(path)) is not None:
                with suppress(NotFound):  # the look at the path itself will say what is missing
                    listings.keep(tree, self._listed(repository, tree, recursive=True))
            return listings if listings.covers(path, folder) else None

    def _listed(
        self, repository: _Repository, folder: str, *, recursive: bool = False
    ) -> Iterator[tuple[str, Stat]]:
        def page(query: str) -> tuple[list[Any], str]:
            answer = self._api(f"{repository.route('tree')}/{quote(folder, '')}".rstrip("/"), query)
            # A mirror's link may lead to the Hub itself, where its token must not go.
            return answer.json(), urlsplit(answer.links.get("next", {}).get("url", "")).query

        name = f"hf://{repository.kind}s/{repository.name}/{folder}"
        query = f"recursive={str(recursive).lower()}"
        while query:
            entries, query = self.retrying(name, partial(page, query))
            for about in entries:  # for `logs`, a bucket gives `logs_old` too
                if is_within(about["path"], folder):
                    yield about["path"], _stat_of(about)

    def _api(
        self, route: str, query: str = "", form: dict[str, str] | None = None
    ) -> requests.Response:
        url = f"{self._endpoint}/api/{route}" + f"?{query}" * bool(query)
        return self._get(url, {"Accept-Encoding": "gzip"}, form=form)

    def _url_of(self, path: str) -> str:
        repository, file = _parts_of(path)
        route = repository.route("resolve").removeprefix("models/")
        return f"{self._endpoint}/{route}/{quote(file)}"

    def _has_changed(self, path: str, answer: requests.Response, stat: Stat) -> bool:
        """A commit never does, but a proxy may. In a bucket, the redirect names the content."""
        may_change = _parts_of(path)[0].kind == _BUCKET and stat.tag != ANY_VERSION
        steps = [*answer.history, answer] if may_change else []
        is_other = any(step.headers.get("X-Xet-Hash", stat.tag) != stat.tag for step in steps)
        return is_other or size_in(answer) not in (stat.size, None)


def _parts_of(path: str) -> tuple[_Repository, str]:
    kind, owner, name, commit, *file = path.rstrip("/").split("/")
    return _Repository(kind, f"{owner}/{name}", commit), "/".join(file)


def _stat_of(about: Mapping[str, Any]) -> Stat:
    if about["type"] != "file":
        return FOLDER
    return Stat(False, about["size"], about.get("oid") or about["xetHash"])
