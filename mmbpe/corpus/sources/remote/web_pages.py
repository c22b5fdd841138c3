"""What a web page says: whether it lists a folder, and what lies in that."""

import re
from html.parser import HTMLParser
from urllib.parse import unquote, urljoin, urlsplit

from mmbpe.corpus.sources.remote.addresses import selecting_query, shown

PAGE_NAME = re.compile(r"\.[sx]?html?$", re.IGNORECASE)
MARKUP = re.compile(rb"(?:\xef\xbb\xbf)?\s*<")


class WebPage(HTMLParser):
    def __init__(self, address: str, text: str) -> None:
        super().__init__()
        self._address = address
        # By each name directly below the page, the queries of the links to it.
        self.queries: dict[str, set[tuple[tuple[str, str], ...]]] = {}
        self.asks_for_password = False
        self.is_index = False  # as servers make them: it has its path for a title, or links to ..
        self.feed(text)

    def handle_starttag(self, tag: str, attrs: list[tuple[str, str | None]]) -> None:
        self.asks_for_password |= tag == "input" and ("type", "password") in attrs
        if tag == "a" and (link := dict(attrs).get("href")):
            self.is_index |= link in ("..", "../")
            target = shown(urljoin(self._address, link))
            name = unquote(target[len(self._address) :])
            if target.startswith(self._address) and re.fullmatch("[^/]+/?", name):
                query = selecting_query(urlsplit(link).query)
                self.queries.setdefault(name, set()).add(tuple(query))

    def handle_data(self, data: str) -> None:
        if self.lasttag == "title":
            self.is_index |= (unquote(urlsplit(self._address).path).rstrip("/") or "/") in data
