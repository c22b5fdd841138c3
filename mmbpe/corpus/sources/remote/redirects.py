"""Where redirects led. The Hub counts each against a quota, and a next may go to another mirror."""

import threading
from collections.abc import Hashable
from functools import lru_cache

_MOST_KEPT = 1024


class Redirect:
    def __init__(self) -> None:
        self.link: str | None = None  # empty once it has failed
        self.asking = threading.Lock()  # so that of several threads, only one asks for it

    def forget(self, link: str) -> None:
        if self.link == link:  # else another thread has renewed it
            self.link = ""


class Redirects:
    def __init__(self) -> None:
        self._kept = lru_cache(_MOST_KEPT)(lambda _key: Redirect())
        self._lock = threading.Lock()

    def of(self, *key: Hashable) -> Redirect:
        with self._lock:
            return self._kept(key)
