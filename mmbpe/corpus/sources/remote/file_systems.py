"""Any file system that fsspec knows."""

from collections.abc import Generator, Iterator, Mapping
from functools import partial
from typing import Any

import fsspec

from mmbpe.corpus.sources.remote.addresses import shown
from mmbpe.corpus.sources.remote.client import ANY_VERSION, FOLDER, Changed, Client, Stat
from mmbpe.corpus.sources.remote.web_pages import PAGE_NAME
from mmbpe.errors import Error
from mmbpe.runtime.sizes import MIB

_REQUEST_BYTES = 4 * MIB
# What the file systems call a file's version, the most telling first.
_TAGS = (
    *("crc32c", "md5Hash", "etag", "ETag", "xet_hash", "sha", "hex", "CRC", "generation"),
    *("mtime", "LastModified", "last_modified", "modify", "updated", "created"),
)


class FsspecClient(Client):
    def __init__(self, address: str, options: Mapping[str, Any]) -> None:
        super().__init__(address, options)
        self._files = fsspec.url_to_fs(address, **options, skip_instance_cache=True)[0]
        self._outermost = address.rpartition("::")[2] if "::" in address else ""

    def locate(self, address: str) -> tuple[str, str]:
        name = shown(address)
        if "::" not in address:
            return name, self._files._strip_protocol(address)
        path = fsspec.url_to_fs(address, **self._options)[1]
        inner = shown(path)  # the name ends as the file's does
        return name if name.endswith(inner) else f"{name}/{inner}", path

    def query_of(self, name: str, path: str) -> str:
        """As in `gs://bucket/a?generation=1`, or in `zip://a::https://host/get?id=1`."""
        query = (self._outermost or path).partition("?")[2]
        return "" if f"?{query}" in name else query

    def stat(self, path: str) -> Stat:
        self._files.invalidate_cache()
        about = self._files.info(path)
        is_page = about.get("mimetype") == "text/html" and "url" in about  # from a web server
        if is_page and not PAGE_NAME.search(shown(about["url"])):
            raise Error(f"{shown(path)} gives a web page. Name the link with nothing before it.")
        return stat_of(about)

    def entries(self, path: str, name: str) -> Iterator[tuple[str, Stat]]:
        for about in self.retrying(name, partial(self._files.ls, path, detail=True)):
            if (found := about["name"].strip("/")) != path.strip("/"):
                yield found.rpartition("/")[2], stat_of(about)
        self._files.invalidate_cache()

    def chunks(self, path: str, stat: Stat, start: int, end: int) -> Generator[bytes]:
        for position in range(start, end, _REQUEST_BYTES):
            stop = min(position + _REQUEST_BYTES, end)
            chunk = self._files.cat_file(path, start=position, end=stop)
            is_short = len(chunk) != stop - position
            # No answer says what version it is of, so the last is held until that is known.
            if (is_short or stop == end) and self._has_changed(path, stat, is_short):
                raise Changed
            if len(chunk) > stop - position:
                raise ValueError("the server does not keep to the range asked for")
            yield chunk
            if is_short:
                return

    def _has_changed(self, path: str, stat: Stat, is_short: bool) -> bool:
        if stat.tag == ANY_VERSION:
            return is_short and self.stat(path).size != stat.size
        if self.stat(path)._replace(note=stat.note) == stat:
            return False
        # Some file systems spell a version otherwise in a listing.
        folder, _, entry = path.rpartition("/")
        return (entry, stat) not in self.entries(folder, shown(folder))


def stat_of(about: Mapping[str, Any]) -> Stat:
    if about["type"] == "directory":
        return FOLDER
    tag = next((str(about[key]).strip('"') for key in _TAGS if about.get(key)), "")
    return Stat(False, about.get("size"), tag)
