"""Which credentials go with a web request, and which certificates it trusts."""

import ssl
from functools import cache
from typing import Any

import requests
from requests.auth import HTTPBasicAuth
from requests.utils import DEFAULT_CA_BUNDLE_PATH, get_auth_from_url, get_netrc_auth

from mmbpe.corpus.sources.remote.addresses import is_signed
from mmbpe.runtime.threads import MOST_THREADS


class WebSession(requests.Session):
    """By itself, requests puts ~/.netrc in place of the credentials that it was given."""

    def __init__(self, *, reads_netrc: bool) -> None:
        super().__init__()
        self._reads_netrc = reads_netrc
        self.auth = self._authorize
        for scheme in ("http://", "https://"):
            self.mount(scheme, _Adapter(pool_maxsize=MOST_THREADS))

    def rebuild_auth(self, prepared_request: Any, response: Any) -> None:
        if self.should_strip_auth(response.request.url, prepared_request.url):
            prepared_request.headers.pop("Authorization", None)
        self._authorize(prepared_request)

    def withheld(self, url: str, link: str) -> dict[str, None]:
        """The headers that a redirect from `url` to `link` would not have taken along."""
        is_foreign = self.should_strip_auth(url, link)
        return dict.fromkeys(("Authorization", "Cookie") if is_foreign else ())

    def _authorize(self, request: Any) -> Any:
        login: Any = get_auth_from_url(request.url)
        if not any(login):
            has_its_own = "Authorization" in request.headers or is_signed(request.url)
            login = self._reads_netrc and not has_its_own and get_netrc_auth(request.url)
        return HTTPBasicAuth(*login)(request) if login else request


class _Adapter(requests.adapters.HTTPAdapter):
    def cert_verify(self, conn: Any, url: str, verify: Any, cert: Any) -> None:
        if verify is True and not cert and url.lower().startswith("https"):
            conn.conn_kw["ssl_context"] = _usual_certificates()
        else:
            super().cert_verify(conn, url, verify, cert)


@cache
def _usual_certificates() -> ssl.SSLContext:
    """Those of the system or of SSL_CERT_FILE, which other clients trust, besides requests' own."""
    context = ssl.create_default_context()
    context.load_verify_locations(DEFAULT_CA_BUNDLE_PATH)
    return context
