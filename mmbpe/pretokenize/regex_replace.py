"""The Replace normalizer with a regex, on the same Unicode table as every pattern."""

from functools import lru_cache

from mmbpe.pretokenize.regex.backtracking import Backtracker
from mmbpe.pretokenize.regex.parser import parse
from mmbpe.pretokenize.regex.pattern import compiled
from mmbpe.pretokenize.regex.syntax import widths


class RegexReplacer:
    """A scanner only finds where pieces end. Replacing must also tell matches from gaps."""

    def __init__(self, source: str) -> None:
        tree, _ = parse(source, oniguruma=True)
        self._backtracker = Backtracker(tree, compiled(source).classes)
        self.can_match_nothing = widths(tree)[0] == 0

    def replace(self, new: str, text: str) -> str:
        edges = [0, *(edge for span in self._backtracker.match_spans(text) for edge in span)]
        gaps = zip(edges[::2], [*edges[1::2], len(text)], strict=True)
        return new.join(text[start:end] for start, end in gaps)


@lru_cache(maxsize=32)
def replacer(source: str) -> RegexReplacer:
    return RegexReplacer(source)
