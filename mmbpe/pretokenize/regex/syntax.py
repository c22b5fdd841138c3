"""The tree that a regex is parsed to, and bounds on what it matches and looks at.

Anchors are lookarounds; flags are already applied.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import TypeAlias

from mmbpe.pretokenize.unicode import EVERYTHING, CharacterSet

_PARTS_OF_A_TEST = 100


@dataclass(frozen=True)
class OneOf:
    characters: CharacterSet


@dataclass(frozen=True)
class Chain:
    parts: tuple["Node", ...]


@dataclass(frozen=True)
class Choice:
    parts: tuple["Node", ...]  # the first that matches wins


@dataclass(frozen=True)
class Repeat:
    body: "Node"
    least: int
    most: int | None
    lazy: bool = False


@dataclass(frozen=True)
class Atomic:
    body: "Node"


@dataclass(frozen=True)
class Look:
    body: "Node"
    behind: bool = False
    negated: bool = False


@dataclass(frozen=True)
class Capture:
    body: "Node"
    number: int


@dataclass(frozen=True)
class Backreference:
    number: int
    ignore_case: bool


Node: TypeAlias = OneOf | Chain | Choice | Repeat | Atomic | Look | Capture | Backreference


def chain(*parts: Node) -> Node:
    return parts[0] if len(parts) == 1 else Chain(parts)


def choice(*parts: Node) -> Node:
    return parts[0] if len(parts) == 1 else Choice(parts)


def walk(node: Node) -> Iterator[Node]:
    yield node
    if isinstance(node, Chain | Choice):
        for part in node.parts:
            yield from walk(part)
    elif not isinstance(node, OneOf | Backreference):
        yield from walk(node.body)


def required_rounds(node: Node) -> int:
    """The most copies of any one part if the required rounds of each repeat are written out."""
    if isinstance(node, OneOf | Backreference):
        return 1
    if isinstance(node, Chain | Choice):
        return max(map(required_rounds, node.parts), default=1)
    return required_rounds(node.body) * (max(node.least, 1) if isinstance(node, Repeat) else 1)


def parts_of(node: Node) -> int:
    """The size of the tree with its required rounds written out, as the `regex` package does."""
    match node:
        case OneOf() | Backreference():
            return 1
        case Chain(parts) | Choice(parts):
            return 1 + sum(map(parts_of, parts))
        case Repeat(body, least, most):
            # Such a round comes with a test of whether it took anything.
            test = _PARTS_OF_A_TEST if least > 1 and not widths(body)[0] else 0
            return 1 + (parts_of(body) + test) * max(least + (most != least), 1)
    return 1 + parts_of(node.body)


def widths(node: Node) -> tuple[int, float]:
    """The fewest and the most characters that a match can have; the most may be infinite."""
    match node:
        case OneOf():
            return 1, 1
        case Look():
            return 0, 0
        case Backreference():
            return 0, float("inf")
        case Chain(parts):
            each = [widths(part) for part in parts]
            return sum(fewest for fewest, _ in each), sum(most for _, most in each)
        case Choice(parts):
            each = [widths(part) for part in parts]
            return min(fewest for fewest, _ in each), max(most for _, most in each)
        case Repeat(body, least, most):
            shortest, longest = widths(body)
            times = float("inf") if most is None else most
            return shortest * least, longest * times if longest and times else 0
        case Atomic(body) | Capture(body):
            return widths(body)


_EMPTY = chain()
_NEVER = Look(_EMPTY, negated=True)


def reach_behind(tree: Node) -> float:
    """No attempt looks at more characters before its start than this. It may be infinite."""
    return sum(
        widths(node.body)[1] for node in walk(tree) if isinstance(node, Look) and node.behind
    )


def reading_ahead(tree: Node) -> Node:
    """A tree that matches nothing but reads all that `tree` might, and suits an automaton.

    The `regex` package cannot tell: its partial matching misses some reads at the end of the text.
    """
    groups = {node.number: node.body for node in walk(tree) if isinstance(node, Capture)}

    def loosened(node: Node) -> Node:
        match node:
            case Chain(parts) | Choice(parts):
                return type(node)(tuple(map(loosened, parts)))
            case Repeat(body, least, most):
                return Repeat(loosened(body), least, most)
            case Atomic(body) | Capture(body):
                return loosened(body)
            case Look(body, behind=False):
                return choice(chain(loosened(body), _NEVER), _EMPTY)
            case Look(body):
                inner = [part for part in walk(body) if isinstance(part, Look) and not part.behind]
                ahead = sum(widths(look.body)[1] for look in inner)
                return choice(chain(_anything(ahead), _NEVER), _EMPTY)
            case Backreference(number, ignore_case):
                body = groups[number]
                if ignore_case or any(isinstance(part, Backreference) for part in walk(body)):
                    return _anything(widths(body)[1])
                return loosened(body)
        return node

    return chain(loosened(tree), _NEVER)


def _anything(most: float) -> Node:
    return Repeat(OneOf(EVERYTHING), 0, None if most == float("inf") else int(most))
