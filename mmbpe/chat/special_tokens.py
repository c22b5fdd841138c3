"""Keeps a special token that stands in a record apart from those that the template writes."""

import re
from collections.abc import Iterable
from itertools import groupby
from typing import Any

from mmbpe.corpus.account import Unusable
from mmbpe.runtime.integrity import Json

# Noncharacters. Put inside a token, they hide it; the splitter takes them out after its search.
ESCAPE = "\ufdd0\ufdef"


def pattern_of(tokens: Iterable[str]) -> re.Pattern[str]:
    """Matches the longest of `tokens`. Some tokenizers have thousands, so it is a shallow trie."""

    def branches(texts: list[str], depth: int) -> str:
        if not depth or len(texts) == 1:
            return "|".join(map(re.escape, sorted(texts, key=len, reverse=True)))
        groups = groupby(sorted(texts, reverse=True), lambda text: text[:1])
        return "|".join(
            f"{re.escape(first)}(?:{branches([text[1:] for text in group], depth - 1)})"
            for first, group in groups
        )

    return re.compile(branches(list(tokens), 3) or "(?!)")


class TypedTokens:
    def __init__(self, special: Iterable[str]) -> None:
        self._pattern = pattern_of(special)
        self._starts = re.compile(f"(?=({self._pattern.pattern}))")  # of those that overlap too

    def first_in_messages(self, messages: list[Json]) -> str | None:
        """As `first_in`, with one search where the messages hold only strings."""
        try:
            return self.first_in("\0".join([text for each in messages for text in each.values()]))
        except TypeError:
            return self.first_in(messages)

    def first_in(self, value: Any) -> str | None:
        """A special token in any string of plain data."""
        if type(value) is str:
            if ESCAPE in value:
                raise Unusable(f"it holds the noncharacters {ESCAPE!a}, which are reserved")
            match = self._pattern.search(value)
            return match and match[0]
        if type(value) is dict:
            value = [*value, *value.values()]
        return next(filter(None, map(self.first_in, value)), None) if type(value) is list else None

    def refuse_if_joined(self, parts: list[Any]) -> None:
        """Each part is escaped alone, and a template may write one right after the other."""
        texts = (part.get("text") for part in parts if type(part) is dict)
        apart = "".join(self.escaped(text.strip()) for text in texts if type(text) is str)
        if token := self.first_in(apart.replace(ESCAPE, "\0")):
            raise Unusable(f"its parts join into the special token {token}")

    def escaped(self, value: Any) -> Any:
        if type(value) is dict:
            return {self.escaped(key): self.escaped(item) for key, item in value.items()}
        if type(value) is list:
            return list(map(self.escaped, value))
        if type(value) is not str or not self._pattern.search(value):
            return value
        cuts = [0]
        for match in self._starts.finditer(value):
            if len(match[1]) == 1:
                raise Unusable(f"the special token {match[1]} cannot be kept as text")
            cuts.append(match.start() + 1)
        return ESCAPE.join(map(value.__getitem__, map(slice, cuts, [*cuts[1:], None])))
