"""The Replace normalizer with a regex, on the same Unicode table as every pattern."""

from collections.abc import Callable
from functools import lru_cache, partial

from mmbpe.pretokenize.regex.allowance import WorkAllowance
from mmbpe.pretokenize.regex.backtracking import Backtracker
from mmbpe.pretokenize.regex.parser import parse
from mmbpe.pretokenize.regex.pattern import compiled
from mmbpe.pretokenize.regex.syntax import widths


class RegexReplacer:
    """A scanner only finds where pieces end. Replacing must also tell matches from gaps."""

    def __init__(self, source: str) -> None:
        tree, _ = parse(source, oniguruma=True)
        self._backtracker = Backtracker(source, tree, compiled(source).classes)
        self.can_match_nothing = widths(tree)[0] == 0

    def for_batch(self, new: str) -> Callable[[str], str]:
        """Replaces each match in a text by `new`. The texts share one allowance of work."""
        return partial(self._replace, new, WorkAllowance())

    def spans(self, text: str) -> list[tuple[int, int]]:
        return list(self._backtracker.match_spans(text, WorkAllowance()))

    def _replace(self, new: str, allowance: WorkAllowance, text: str) -> str:
        spans = self._backtracker.match_spans(text, allowance)
        edges = [0, *(edge for span in spans for edge in span)]
        gaps = zip(edges[::2], [*edges[1::2], len(text)], strict=True)
        return new.join(text[start:end] for start, end in gaps)


@lru_cache(maxsize=32)
def replacer(source: str) -> RegexReplacer:
    return RegexReplacer(source)
