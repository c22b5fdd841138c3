"""The Replace normalizer with a regex, on the same Unicode table as every pattern."""

from functools import lru_cache

from mmbpe.pretokenize.backtracking import Backtracker
from mmbpe.pretokenize.parser import parse
from mmbpe.pretokenize.pattern import compiled
from mmbpe.pretokenize.syntax import widths


class RegexReplacer(Backtracker):
    """A scanner only finds where pieces end. Replacing must also tell matches from gaps."""

    def __init__(self, source: str) -> None:
        tree, _ = parse(source, oniguruma=True)
        super().__init__(tree, compiled(source).classes)
        self.can_match_nothing = widths(tree)[0] == 0

    def replace(self, new: str, text: str) -> str:
        recoded, _ = self._recode(text.encode())
        edges = [0, *(edge for match in self._regex.finditer(recoded) for edge in match.span())]
        gaps = zip(edges[::2], [*edges[1::2], len(text)], strict=True)
        return new.join(text[start:end] for start, end in gaps)


@lru_cache(maxsize=32)
def replacer(source: str) -> RegexReplacer:
    return RegexReplacer(source)
