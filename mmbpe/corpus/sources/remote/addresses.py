"""Tells an address from a path, and keeps its secrets out of all that is shown or stored."""

import re
from collections.abc import Iterable, Iterator, Mapping
from typing import Any
from urllib.parse import parse_qsl

from mmbpe.errors import UsageError

_ADDRESS = re.compile(r"(?:\w+::)*([a-zA-Z][\w+.-]+)://")
# In abfs:// and its kin, what stands before the @ is a container. AWS's secrets may hold a slash.
_USER = re.compile(
    r"(?<=://)(?:[^/\s]*:[^/\s]*@|(?-i:[A-Z\d]{16,}):[^@\s]*@)"
    r"|(?:(?<=http://)|(?<=https://))[^/\s]*@",
    re.IGNORECASE,
)
_WEB_QUERY = re.compile(r"(https?://[^?#]*)[?#].*", re.IGNORECASE | re.DOTALL)
_QUERY = re.compile(r"\?[\w.%-]+=[^\s'\"]*")
# By the keys that show a link to be signed, those that change when it is signed again. Locations
# are stored, so a key that a signer leaves alone, such as Azure's `si`, must not be added.
_SIGNATURES = {
    ("X-Amz-Signature",): r"(?i)x-amz-.*",  # S3, and the Hub's storage
    ("X-Goog-Signature",): r"(?i)x-goog-.*",
    ("x-goog-signature",): r"(?i)x-goog-.*",
    # CloudFront, the Hub's CDN, and the older scheme of S3, its likes and Cloud Storage
    ("Signature",): r"Signature|Expires|Policy|Key-Pair-Id|GoogleAccessId|\w*AccessKeyId"
    r"|x-amz-security-token",
    ("sig", "sv"): r"sig|s[eprtv]|spr|sip|sk([estv]|oid|tid|dutid)",  # Azure
}
_IGNORED_BY_0_2 = re.compile(
    r"x-(amz|goog)-.*|.*(signature|token|accesskeyid|accessid)|expires|policy|key-pair-id"
    r"|sig|s[eprtv]|spr|sip|sk\w+",
    re.IGNORECASE,
)
_SECRET_KEY = re.compile("key|secret|token|pass|auth|cookie|credential|connection", re.IGNORECASE)


class Remote:
    """What stands for an address in place of a `Path`. See paths.py, which is slower to import."""


def is_remote(path: object) -> bool:
    return isinstance(path, Remote)


def is_address(name: object) -> bool:
    return is_remote(name) or (isinstance(name, str) and bool(protocol_of(name)))


def protocol_of(name: str) -> str | None:
    """`protocol_of("S3://bucket/a")` gives `s3`, and a path gives None."""
    match = _ADDRESS.match(name)
    return match[1].lower() if match else None


def shown(name: str) -> str:
    """`shown("https://me:pw@host/a.txt?sig=1")` gives `https://host/a.txt`. A path stays."""
    if not protocol_of(name):
        return name
    return _QUERY.sub("", _WEB_QUERY.sub(r"\1", _USER.sub("", name)))


def user_of(address: str) -> str:
    """`user_of("ftp://me:pw@host/a")` gives `me`."""
    match = _USER.search(address)
    return match[0][:-1].partition(":")[0] if match else ""


def selecting_query(query: str) -> list[tuple[str, str]]:
    """The part of a query that may say which object is meant: all but a service's signature."""
    pairs = parse_qsl(query, keep_blank_values=True, errors="surrogateescape")
    keys = {key for key, _ in pairs}
    for marks, signing in _SIGNATURES.items():
        if keys.issuperset(marks):
            pairs = [pair for pair in pairs if not re.fullmatch(signing, pair[0])]
    return sorted(pairs, key=lambda pair: pair[0])  # the order of one key's values may matter


def is_signed(url: str) -> bool:
    query = url.partition("?")[2]
    return len(selecting_query(query)) < len(parse_qsl(query, keep_blank_values=True))


def former_query(query: str) -> list[tuple[str, str]]:
    """What 0.2.0 took for the `selecting_query`, and so what its stores know a link by."""
    pairs = parse_qsl(query, keep_blank_values=True)
    return sorted(pair for pair in pairs if not _IGNORED_BY_0_2.fullmatch(pair[0]))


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
