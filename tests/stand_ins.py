"""Small stand-ins for a web server, the Hub and Google Cloud Storage, over dicts of files."""

import hashlib
import json
import re
from urllib.parse import parse_qs, quote, unquote, urlsplit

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
    def __init__(self):
        self.files, self.has_ranges = {}, True

    def __call__(self, request):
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
    """One dataset, `org/data`. Files are sent on to `storage`, as large ones are on the Hub."""

    def __init__(self, storage_url, storage):
        self.commits, self.branches, self.token = {}, {}, None
        self._storage_url, self._storage = storage_url, storage

    def commit(self, files, branch="main"):
        self.branches[branch] = name = tag_of(repr(files).encode())
        self.commits[name] = files
        self._storage.files |= {tag_of(data): data for data in files.values()}

    def __call__(self, request):
        address = urlsplit(request.path)
        route = re.fullmatch(
            r"(?:/api)?/datasets/org/data/(revision|tree|paths-info|resolve)/([^/]+)/?(.*)",
            address.path,
        )
        if not route:
            return Answer(404, {"X-Error-Code": "RepoNotFound"})
        if self.token and request.headers.get("authorization") != f"Bearer {self.token}":
            return Answer(401, {"X-Error-Code": "GatedRepo"})
        action, revision, path = map(unquote, route.groups())
        if (commit := self.branches.get(revision, revision)) not in self.commits:
            return Answer(404, {"X-Error-Code": "RevisionNotFound"})
        files = self.commits[commit]
        if action == "revision":
            return as_json({"id": "org/data", "sha": commit})
        if action == "paths-info":
            paths = parse_qs(request.body.decode())["paths"]
            there = [p for p in paths if p in files or entries_below(files, f"{p}/")]
            return as_json([self._about(files, each) for each in there])
        if action == "resolve" and path in files:
            link = f"{self._storage_url}/{tag_of(files[path])}?Signature=signed-by-the-hub"
            return Answer(302, {"Location": link})
        prefix = path and f"{path}/"
        if not (entries := entries_below(files, prefix)):
            return Answer(404, {"X-Error-Code": "EntryNotFound"})
        first = int(parse_qs(address.query).get("cursor", [0])[0])
        following = f"http://{request.headers['host']}{address.path}?cursor={first + PAGE}"
        page = [self._about(files, prefix + each.rstrip("/")) for each in entries[first:][:PAGE]]
        return as_json(page, Link=f'<{following}>; rel="next"' * (first + PAGE < len(entries)))

    def _about(self, files, path):
        if path not in files:
            return {"type": "directory", "oid": "0" * 40, "size": 0, "path": path}
        return {"type": "file", "oid": tag_of(files[path]), "size": len(files[path]), "path": path}


class CloudStorage:
    """The JSON API, for the one bucket `bucket`."""

    def __init__(self):
        self.files = {}

    def __call__(self, request):
        address = urlsplit(request.path)
        query = {key: values[0] for key, values in parse_qs(address.query).items()}
        route = re.fullmatch(r"(?:/download)?/storage/v1/b/bucket/o/?(.*)", address.path)
        if route and not route[1]:
            prefix, first = query.get("prefix", ""), int(query.get("pageToken", 0))
            entries = [prefix + each for each in entries_below(self.files, prefix)]
            page = entries[first : first + PAGE]
            listing = {
                "kind": "storage#objects",
                "items": [self._about(each) for each in page if each in self.files],
                "prefixes": [each for each in page if each not in self.files],
            }
            more = {"nextPageToken": str(first + PAGE)} if first + PAGE < len(entries) else {}
            return as_json(listing | more)
        if not route or (path := unquote(route[1])) not in self.files:
            return as_json({"error": {"code": 404, "message": "No such object"}}, 404)
        if query.get("alt") == "media":
            return file_answer(request, self.files[path])
        return as_json(self._about(path))

    def _about(self, path):
        data = self.files[path]
        about = {"kind": "storage#object", "bucket": "bucket", "name": path, "generation": "1"}
        return about | {"size": str(len(data)), "md5Hash": tag_of(data)}
