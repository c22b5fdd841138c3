"""The writing side of the services: what moto leaves out of S3, and Cloud Storage's uploads."""

import base64
import hashlib
import json
import re
from itertools import count
from urllib.parse import parse_qs, unquote, urlsplit

from servers import Answer
from stand_ins import CloudStorage, as_json

SESSION_SECRET = "secret-session"


def md5_of(data):
    return base64.b64encode(hashlib.md5(data).digest()).decode()


def s3_error(status, code):
    return Answer(status, {}, f"<Error><Code>{code}</Code><Message>m</Message></Error>".encode())


def checking_md5(moto):
    def answer(request):
        if request.method == "PUT" and request.headers.get("content-md5") != md5_of(request.body):
            return s3_error(400, "BadDigest")
        return moto(request)

    return answer


class WritableCloudStorage(CloudStorage):
    """Resumable uploads. It keeps at most `most_kept` bytes of a request, as the service may."""

    def __init__(self):
        super().__init__()
        self.sessions, self.stamps, self.most_kept, self._numbers = {}, {}, 1 << 40, count()

    def __call__(self, request):
        address = urlsplit(request.path)
        query = {key: values[0] for key, values in parse_qs(address.query).items()}
        name = unquote(address.path.partition("/b/bucket/o/")[2])
        if "upload_id" in query:
            return self._continued(request, query["upload_id"])
        if address.path == "/upload/storage/v1/b/bucket/o" and query["uploadType"] == "resumable":
            about = json.loads(request.body) | {"data": b"", "if": query.get("ifGenerationMatch")}
            self.sessions[session := f"{SESSION_SECRET}{next(self._numbers)}"] = about
            link = f"http://{request.headers['host']}{request.path}&upload_id={session}"
            return Answer(200, {"Location": link})
        if request.method == "DELETE":
            return Answer(404 if self.files.pop(name, None) is None else 204)
        answer = super().__call__(request)
        data, stamp = self.stamps.get(name, (None, None))
        if answer.status == 200 and "alt" not in query and data is self.files.get(name, 0):
            return as_json(json.loads(answer.body) | {"metadata": stamp})
        return answer

    def _continued(self, request, session):
        if not (about := self.sessions.get(session)):
            return Answer(404)
        if request.method == "DELETE":
            del self.sessions[session]
            return Answer(499)
        span = re.fullmatch(r"bytes (?:\*|(\d+)-(\d+))/(\d+)", request.headers["content-range"])
        if span[1]:
            first, stop = int(span[1]), int(span[2]) + 1
            assert first == len(about["data"]) and stop - first == len(request.body)
            assert stop == int(span[3]) or len(request.body) % (256 << 10) == 0
            about["data"] += request.body[: self.most_kept]
        if (kept := len(about["data"])) < int(span[3]):
            return Answer(308, {"Range": f"bytes=0-{kept - 1}" if kept else ""})
        if not about.get("is_done"):
            if about["md5Hash"] != md5_of(about["data"]):
                return Answer(400)
            if about["if"] == "0" and about["name"] in self.files:
                return Answer(412)
            self.files[about["name"]], about["is_done"] = about["data"], True
            self.stamps[about["name"]] = about["data"], about["metadata"]
        return as_json({"name": about["name"]})
