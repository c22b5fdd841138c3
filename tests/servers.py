"""Servers on loopback that count what they send and can be told to fail."""

import http.client
import logging
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any, NamedTuple

_LOOPBACK = "127.0.0.1"
_BLOCK = 1 << 16
DUMMY_KEYS = {"key": "dummy-key-id", "secret": "dummy-secret-key"}


class Request(NamedTuple):
    method: str
    path: str
    headers: dict[str, str]  # with names in lower case
    body: bytes


class Answer(NamedTuple):
    status: int
    headers: dict[str, str] = {}  # noqa: RUF012
    body: bytes = b""
    cut_after: int | None = None  # bytes of the body, after which the connection drops


class Server(ThreadingHTTPServer):
    """`meddle` may put another answer in place of each that `answer` gives."""

    daemon_threads = True
    request_queue_size = 128

    def __init__(self, answer: Callable[[Request], Answer]) -> None:
        super().__init__((_LOOPBACK, 0), _Handler)
        self.answer = answer
        self.meddle: Callable[[Request, Answer], Answer] = lambda _, answer: answer
        self.url = f"http://{_LOOPBACK}:{self.server_port}"
        self.requests: list[Request] = []
        self.blocks_sent: list[int] = []

    @property
    def bytes_sent(self) -> int:
        return sum(self.blocks_sent)

    def forget(self) -> None:
        self.requests, self.blocks_sent = [], []

    def handle_error(self, request: Any, client_address: Any) -> None:
        if not isinstance(sys.exception(), ConnectionError):
            super().handle_error(request, client_address)


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True
    server: Server

    def do_GET(self) -> None:
        headers = {name.lower(): value for name, value in self.headers.items()}
        body = self.rfile.read(int(headers.get("content-length", 0)))
        self.server.requests.append(request := Request(self.command, self.path, headers, body))
        answer = self.server.meddle(request, self.server.answer(request))
        self.send_response_only(answer.status)
        # An empty value leaves a header out.
        sent = {"Content-Length": str(len(answer.body))} | answer.headers
        for name in filter(sent.get, sent):
            self.send_header(name, sent[name])
        self.end_headers()
        self.close_connection = answer.cut_after is not None or not sent["Content-Length"]
        data = memoryview(answer.body)[: 0 if self.command == "HEAD" else answer.cut_after]
        for start in range(0, len(data), _BLOCK):
            self.server.blocks_sent.append(len(block := data[start : start + _BLOCK]))
            self.wfile.write(block)

    do_HEAD = do_POST = do_PUT = do_DELETE = do_GET


@contextmanager
def serving(answer: Callable[[Request], Answer]) -> Iterator[Server]:
    with Server(answer) as server:
        threading.Thread(target=server.serve_forever, args=[0.02], daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()


@contextmanager
def moto_bucket(name: str) -> Iterator[tuple[Server, Callable[[str, bytes], object]]]:
    """moto's S3 behind a `Server`, and a function that puts an object into the bucket."""
    import boto3
    from moto.server import ThreadedMotoServer

    logging.getLogger("werkzeug").setLevel(logging.ERROR)
    (moto := ThreadedMotoServer(_LOOPBACK, 0, verbose=False)).start()
    _, port = moto.get_host_and_port()

    def passed_on(request: Request) -> Answer:
        with closing(http.client.HTTPConnection(_LOOPBACK, port)) as connection:
            connection.request(request.method, request.path, request.body, request.headers)
            reply = connection.getresponse()
            headers = {name.title(): value for name, value in reply.getheaders()}
            return Answer(reply.status, headers | {"Connection": ""}, reply.read())

    try:
        client = boto3.client(
            "s3",
            endpoint_url=f"http://{_LOOPBACK}:{port}",
            region_name="us-east-1",
            aws_access_key_id=DUMMY_KEYS["key"],
            aws_secret_access_key=DUMMY_KEYS["secret"],
        )
        client.create_bucket(Bucket=name)
        with serving(passed_on) as server:
            yield server, lambda key, data: client.put_object(Bucket=name, Key=key, Body=data)
    finally:
        moto.stop()
