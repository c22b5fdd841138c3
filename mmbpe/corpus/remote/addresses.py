"""Tells an address from a path, and keeps its secrets out of all that is shown or stored."""

import re
from collections.abc import Iterable, Iterator, Mapping
from typing import Any
from urllib.parse import parse_qsl

from mmbpe.errors import UsageError

_ADDRESS = re.compile(r"(?:\w+::)*([a-zA-Z][\w+.-]+)://")
# In abfs:// and its kin, what stands before the @ is a container.
_USER = re.compile(r"(?<=://)(?:[^/\s]*:[^/\s]*@)|(?:(?<=http://)|(?<=https://))[^/\s]*@", re.I)
_WEB_QUERY = re.compile(r"(https?://[^?#]*)[?#].*", re.IGNORECASE | re.DOTALL)
_QUERY = re.compile(r"\?[\w.%-]+=[^\s'\"]*")
# The parameters that differ between two signed links to one object: S3, GCS, CloudFront and Azure.
_SIGNING = re.compile(
    r"x-(amz|goog)-.*|.*(signature|token|accesskeyid|accessid)|expires|policy|key-pair-id"
    r"|sig|s[eprtv]|spr|sip|sk\w+",
    re.IGNORECASE,
)
_SECRET_KEY = re.compile("key|secret|token|pass|auth|cookie|credential|connection", re.IGNORECASE)


def protocol_of(name: str) -> str | None:
    """`protocol_of("S3://bucket/a")` gives `s3`, and a path gives None."""
    match = _ADDRESS.match(name)
    return match[1].lower() if match else None


def shown(name: str) -> str:
    """`shown("https://me:pw@host/a.txt?sig=1")` gives `https://host/a.txt`. A path stays."""
    if not protocol_of(name):
        return name
    return _QUERY.sub("", _WEB_QUERY.sub(r"\1", _USER.sub("", name)))


def selecting_query(address: str) -> list[tuple[str, str]]:
    """The part of a query that may say which object is meant, as opposed to who may read it."""
    pairs = parse_qsl(address.partition("?")[2], keep_blank_values=True)
    return sorted(pair for pair in pairs if not _SIGNING.fullmatch(pair[0]))


def without_secrets(text: str, options: Mapping[str, Any]) -> str:
    """What a client or a server said, which may quote the request."""
    for secret in _secrets_in(options, is_secret=False):
        text = text.replace(secret, "***")
    return _QUERY.sub("", _USER.sub("", text))


def _secrets_in(value: object, *, is_secret: bool) -> Iterator[str]:
    if isinstance(value, Mapping):
        for key, inner in value.items():
            is_telling = key == "headers" or bool(_SECRET_KEY.search(str(key)))
            yield from _secrets_in(inner, is_secret=is_secret or is_telling)
    elif is_secret and isinstance(value, str):
        yield from (word for word in value.split() if len(word) > 3)


def parse_storage_options(pairs: Iterable[str]) -> dict[str, Any]:
    """`["anon=true", "headers.Accept=x"]` gives `{"anon": True, "headers": {"Accept": "x"}}`."""
    import json

    options: dict[str, Any] = {}
    for pair in pairs:
        path, equals, text = pair.partition("=")
        *outer, key = path.split(".")
        if not equals or not key:  # it is not quoted, since it may be a secret without its name
            raise UsageError("--storage-option takes KEY=VALUE, such as anon=true.")
        is_number = re.fullmatch(r"(0|[1-9]\d*)(\.\d+)?", text) and not _SECRET_KEY.search(key)
        value: Any = {"true": True, "false": False}.get(text.lower(), text)
        place = options
        try:
            for name in outer:
                place = place.setdefault(name, {})
            place[key] = json.loads(text) if is_number or text.startswith("{") else value
        except (ValueError, TypeError, AttributeError):
            raise UsageError(
                f"--storage-option {path} is not valid JSON, or clashes with another."
            ) from None
    return options
