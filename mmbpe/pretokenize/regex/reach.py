"""Bounds on how much of the text one attempt to match a regex can look at.

The `regex` package cannot tell: its partial matching misses some reads at the end of the text.
"""

from mmbpe.pretokenize.regex.syntax import (
    Atomic,
    Backreference,
    Capture,
    Chain,
    Choice,
    Look,
    Node,
    OneOf,
    Repeat,
    chain,
    choice,
    walk,
    widths,
)
from mmbpe.pretokenize.unicode import EVERYTHING

_EMPTY = chain()
_NEVER = Look(_EMPTY, negated=True)


def reach_behind(tree: Node) -> float:
    """No attempt looks at more characters before its start than this. It may be infinite."""
    return sum(
        widths(node.body)[1] for node in walk(tree) if isinstance(node, Look) and node.behind
    )


def reading_ahead(tree: Node) -> Node:
    """A tree that matches nothing but reads all that `tree` might, and suits an automaton."""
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
