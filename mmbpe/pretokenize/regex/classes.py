"""Groups the code points into the few classes that a regex can tell apart."""

from collections.abc import Iterable

import numpy as np
from numpy.typing import NDArray

from mmbpe.pretokenize.limits import MOST_REGEX_PARTS, require_within
from mmbpe.pretokenize.regex.syntax import Node, OneOf, walk
from mmbpe.pretokenize.unicode import CODE_POINTS, CharacterSet

MOST_CLASSES = 256  # the kernels keep a class in a byte
_CELLS_IN_A_PART = 100


class Classes:
    """Two code points share a class if each of the given sets holds both or neither."""

    def __init__(self, sets: Iterable[CharacterSet]) -> None:
        edges = {characters: np.array(characters, np.int32) for characters in sets}
        is_edge = {0, CODE_POINTS}.union(*edges)
        # Run r is the code points from run_bounds[r] up to run_bounds[r + 1].
        self.run_bounds = np.array(sorted(is_edge), np.int32)
        cells = len(self.run_bounds) * len(edges)
        require_within(MOST_REGEX_PARTS, cells // _CELLS_IN_A_PART, "A regex has {} parts")
        inside = np.zeros((len(self.run_bounds) - 1, len(edges) + 1), np.uint8)
        for column, own_edges in enumerate(edges.values()):
            inside[:, column] = np.searchsorted(own_edges, self.run_bounds[:-1], "right") % 2
        # Numbered as they first appear, so the classes of ASCII come first.
        numbers: dict[bytes, int] = {}
        rows = inside.view(f"V{inside.shape[1]}").ravel().tolist()
        self.run_classes = np.array([numbers.setdefault(row, len(numbers)) for row in rows])
        self.count = len(numbers)
        by_class = np.frombuffer(b"".join(numbers), np.uint8).reshape(self.count, -1)
        require_within(MOST_REGEX_PARTS, int(by_class.sum()), "A regex has {} parts")
        self.members = {
            characters: frozenset(np.flatnonzero(by_class[:, column]).tolist())
            for column, characters in enumerate(edges)
        }

    @classmethod
    def for_tree(cls, tree: Node) -> "Classes":
        return cls(node.characters for node in walk(tree) if isinstance(node, OneOf))

    def of(self, character: str) -> int:
        return int(self.run_classes[self.run_bounds.searchsorted(ord(character), "right") - 1])

    def examples(self) -> list[str]:
        """A character of each class."""
        first_runs = np.unique(self.run_classes, return_index=True)[1]
        return list(map(chr, self.run_bounds[first_runs].tolist()))

    def by_code_point(self) -> NDArray[np.uint8]:
        """The class of every code point, if there are at most MOST_CLASSES."""
        return np.repeat(self.run_classes.astype(np.uint8), np.diff(self.run_bounds))
