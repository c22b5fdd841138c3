"""Small stand-ins for a web server, the Hub and Google Cloud Storage, over dicts of files."""

import gzip
import hashlib
import json
import re
import threading
import zlib
from collections import Counter
from urllib.parse import parse_qs, parse_qsl, quote, unquote, urlencode, urlsplit

from servers import Answer

PAGE = 2  # entries of a listing


def tag_of(data):
    return hashlib.sha1(data).hexdigest()


def as_json(value, status=200, **headers):
    headers = {"Content-Type": "application/json", **headers}
    return Answer(status, headers, json.dumps(value).encode())


def file_answer(request, data, *, has_ranges=True):
    headers = {"ETag": f'"{tag_of(data)}"'}
    wanted = re.fullmatch(r"bytes=(\d+)-(\d*)", request.headers.get("range", ""))
    if not wanted or not has_ranges:
        return Answer(200, headers, data)
    first, last = int(wanted[1]), min(int(wanted[2] or len(data)), len(data) - 1)
    if first >= len(data):
        return Answer(416, {"Content-Range": f"bytes */{len(data)}"})
    headers["Content-Range"] = f"bytes {first}-{last}/{len(data)}"
    return Answer(206, headers, data[first : last + 1])


def entries_below(files, prefix):
    """The names directly below a prefix. A folder's ends with a slash."""
    rests = (path[len(prefix) :] for path in files if path.startswith(prefix))
    return sorted({"".join(rest.partition("/")[:2]) for rest in rests})


class Site:
    """A link that the Hub has signed lapses by the clock `now`, which only a test moves."""

    def __init__(self):
        self.files, self.has_ranges, self.now = {}, True, 0

    def __call__(self, request):
        if signed := re.search(r"Expires=(\d+)&Signature=signed-by-the-hub", request.path):
            if "authorization" in request.headers:
                return Answer(400, {}, b"Only one auth mechanism allowed")
            if int(signed[1]) < self.now:
                return Answer(403)
        path = unquote(urlsplit(request.path).path[1:])
        if path in self.files:
            return file_answer(request, self.files[path], has_ranges=self.has_ranges)
        if path[-1:] not in ("", "/") and entries_below(self.files, f"{path}/"):
            return Answer(301, {"Location": f"/{quote(path)}/"})
        if not (entries := entries_below(self.files, path)):
            return Answer(404)
        links = ["../", "?C=M;O=A", *map(quote, entries)]
        page = "".join(f'<a href="{link}">link</a>' for link in links)
        return Answer(200, {"Content-Type": "text/html"}, page.encode())


class Hub:
    """The dataset `org/data`, and the bucket `org/bucket`, which holds its branch `main`.

    Files are sent on to `storage` by links that last an hour, or if they are `in_git` to another
    path of the Hub. Quotas are an anonymous user's, in fixed windows of the storage's clock.
    """

    WINDOW = 300

    def __init__(self, storage_url, storage):
        self.commits, self.branches, self.token = {}, {}, None
        self.page, self.in_git = PAGE, ()
        self.quotas, self.calls, self.refused = {"api": 500, "resolvers": 3000}, [], []
        self._spent, self._lock = Counter(), threading.Lock()
        self._storage_url, self.storage = storage_url, storage

    def commit(self, files, branch="main"):
        self.branches[branch] = name = tag_of(repr(files).encode())
        self.commits[name] = files
        self.storage.files |= {tag_of(data): data for data in files.values()}

    def __call__(self, request):
        kind = "resolvers" if "/resolve" in request.path else "api"
        window, passed = divmod(int(self.storage.now), self.WINDOW)
        with self._lock:
            self._spent[kind, window] += 1
            left = self.quotas[kind] - self._spent[kind, window]
            (self.refused if left < 0 else self.calls).append(kind)
        limits = {
            "RateLimit": f'"{kind}";r={max(left, 0)};t={self.WINDOW - passed}',
            "RateLimit-Policy": f'"fixed window";"{kind}";q={self.quotas[kind]};w={self.WINDOW}',
        }
        answer = Answer(429) if left < 0 else self._answer(request)
        return answer._replace(headers=answer.headers | limits)

    def _answer(self, request):
        address = urlsplit(request.path)
        route = re.fullmatch(
            r"(?:/api)?/(?:datasets/org/data/(revision|tree|paths-info|resolve)/([^/]+)"
            r"|(resolve-cache)/datasets/org/data/([^/]+)|buckets/org/bucket/(tree|resolve)())/?(.*)",
            address.path,
        )
        if not route:
            return Answer(404, {"X-Error-Code": "RepoNotFound"})
        if self.token and request.headers.get("authorization") != f"Bearer {self.token}":
            return Answer(401, {"X-Error-Code": "GatedRepo"})
        action, revision, path = (unquote(part) for part in route.groups() if part is not None)
        if (commit := self.branches.get(revision or "main", revision)) not in self.commits:
            return Answer(404, {"X-Error-Code": "RevisionNotFound"})
        files = self.commits[commit]
        if action == "revision":
            return as_json({"id": "org/data", "sha": commit})
        if action == "paths-info":
            paths = parse_qs(request.body.decode())["paths"]
            there = [p for p in paths if p in files or entries_below(files, f"{p}/")]
            return as_json([self._about(files, each) for each in there])
        if action == "tree":
            return self._tree(request, files, path, is_bucket=not revision)
        if path not in files:
            return Answer(404, {"X-Error-Code": "EntryNotFound"})
        if action == "resolve-cache":
            return file_answer(request, files[path])
        if path in self.in_git:
            link = f"/api/resolve-cache/datasets/org/data/{commit}/{quote(path)}"
            return Answer(307, {"Location": link})
        tag, expires = tag_of(files[path]), int(self.storage.now) + 3600
        link = f"{self._storage_url}/{tag}?Expires={expires}&Signature=signed-by-the-hub"
        return Answer(302, {"Location": link, "X-Xet-Hash": tag})

    def _tree(self, request, files, path, is_bucket):
        address = urlsplit(request.path)
        query = dict(parse_qsl(address.query))
        prefix = path and f"{path}/"
        paths = {prefix + each.rstrip("/") for each in entries_below(files, prefix)}
        if query.get("recursive", "").lower() == "true":
            paths = {each for each in files if each.startswith(prefix)}
            if not is_bucket:
                paths |= {
                    p[:at] for p in paths for at in range(len(prefix), len(p)) if p[at] == "/"
                }
        if is_bucket:  # it matches a prefix by its letters
            paths |= {p for p in files if p.startswith(path) and not p.startswith(prefix)}
        elif not paths:
            return Answer(404, {"X-Error-Code": "EntryNotFound"})
        first = int(query.get("cursor", 0))
        page = [self._about(files, each, is_bucket) for each in sorted(paths)[first:][: self.page]]
        following = urlencode(query | {"cursor": first + self.page})
        link = f'<http://{request.headers["host"]}{address.path}?{following}>; rel="next"'
        return as_json(page, Link=link * (first + self.page < len(paths)))

    def _about(self, files, path, is_bucket=False):
        if path not in files:
            return {"type": "directory", "oid": "0" * 40, "size": 0, "path": path}
        about = {"type": "file", "size": len(files[path]), "path": path}
        return about | {"xetHash" if is_bucket else "oid": tag_of(files[path])}


class CloudStorage:
    """The JSON API and the public links of the one bucket `bucket`.

    Every other page of a listing is empty. `encodings` has the objects' Content-Encoding.
    """

    def __init__(self):
        self.files, self.encodings, self.storage_class = {}, {}, "STANDARD"

    def __call__(self, request):
        address = urlsplit(request.path)
        query = dict(parse_qsl(address.query))
        route = re.fullmatch(
            r"(?:(?:/download)?/storage/v1/b/bucket/o|(/bucket))/?(.*)", address.path
        )
        if route and not route[2]:
            return self._listing(query)
        if not route or (path := unquote(route[2])) not in self.files:
            return as_json({"error": {"code": 404, "message": "No such object"}}, 404)
        if query.get("alt") == "media" or route[1]:
            return self._media(request, path)
        return as_json(self._about(path))

    def _listing(self, query):
        prefix, number = query.get("prefix", ""), int(query.get("pageToken", 0))
        entries = [prefix + each for each in entries_below(self.files, prefix)]
        first = number // 2 * PAGE
        page = entries[first : first + PAGE] * (number % 2)
        listing = {
            "kind": "storage#objects",
            "items": [self._about(each) for each in page if each in self.files],
            "prefixes": [each for each in page if each not in self.files],
            "nextPageToken": str(number + 1) * (first + len(page) < len(entries)),
        }
        return as_json({key: value for key, value in listing.items() if value})

    def _media(self, request, path):
        data, encoding = self.files[path], self.encodings.get(path, "")
        headers = {
            "x-goog-generation": self._about(path)["generation"],
            "x-goog-stored-content-encoding": encoding or "identity",
            "x-goog-stored-content-length": str(len(data)),
        }
        if encoding == "gzip" and "gzip" not in request.headers.get("accept-encoding", ""):
            return Answer(200, headers | {"Content-Length": ""}, gzip.decompress(data))
        answer = file_answer(request, data)
        return answer._replace(headers=answer.headers | headers | {"Content-Encoding": encoding})

    def _about(self, path):
        data = self.files[path]
        about = {"kind": "storage#object", "bucket": "bucket", "name": path, "size": str(len(data))}
        about |= {"generation": str(zlib.crc32(data)), "storageClass": self.storage_class}
        return about | {"md5Hash": tag_of(data), "contentEncoding": self.encodings.get(path)}
