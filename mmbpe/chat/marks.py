"""Rewrites a template so that its output says which message each stretch was written for.

A template loops over the messages. Marks go around each loop and at the start of each pass, so
they hold however the template trims, splits or drops a content. They are set off by a lone
surrogate, which no text can hold. The same rewriting calls `RenderLimits` wherever a template can
run long or grow.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

from jinja2 import nodes
from jinja2.ext import Extension
from jinja2.parser import Parser
from jinja2.visitor import NodeTransformer

from mmbpe.chat.conversation import ASSISTANT
from mmbpe.chat.limits import RenderLimits
from mmbpe.corpus.account import Unusable

_EDGE = "\ud800"
_LOOP, _LOOP_END, _GENERATION, _GENERATION_END = "()[]"
_PASS, _SET = "ps"  # then, for a message: + and its `id` if it is the assistant's, and else -
_NO_MESSAGE, _OTHER_MESSAGE = (f"{_EDGE}{_PASS}{sign}{_EDGE}" for sign in ("", "-"))

_BUFFERS = (nodes.Macro, nodes.CallBlock, nodes.AssignBlock, nodes.FilterBlock)
_BUILDERS = (nodes.Add, nodes.Concat, nodes.List, nodes.Dict, nodes.Tuple)
_NEVER_GROW = frozenset({"length", "count", "trim", "default", "first", "last", "items", "list"})

Bounds = tuple[int, int]


class Turn(NamedTuple):
    """A stretch of the text that was written for a message of the assistant."""

    start: int
    end: int
    message: int  # its `id`


class Marked(NamedTuple):
    text: str
    turns: list[Turn]
    generations: list[Bounds]
    insertions: set[int]  # where another message is written inside a turn, as a tool's result


class GenerationTag(Extension):
    """`{% generation %}`, by which a template says itself what is learned."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> nodes.Node:
        line = next(parser.stream).lineno
        body = parser.parse_statements(("name:endgeneration",), drop_needle=True)
        return nodes.Scope([_mark(_GENERATION), *body, _mark(_GENERATION_END)]).set_lineno(line)


def add_to(template: nodes.Template, *, in_buffers: bool) -> bool:
    """Returns whether the template has generation tags.

    What a macro or a block writes comes back to the template as a string, where a mark may change
    what it does. So loops there get marks only with `in_buffers`.
    """
    tag = _mark(_GENERATION).nodes[0]
    has_tags = any(data == tag for data in template.find_all(nodes.TemplateData))
    _Rewriter(in_buffers).visit(template)
    template.set_lineno(1)
    return has_tags


def filters(limits: RenderLimits) -> dict[str, Callable[..., Any]]:
    """What the rewritten template calls. No template can spell these names."""
    tick = limits.tick

    def on_pass(value: Any) -> str:
        tick()
        if type(value) is not dict or "role" not in value:
            return _NO_MESSAGE
        if value["role"] != ASSISTANT:
            return _OTHER_MESSAGE
        return f"{_EDGE}{_PASS}+{id(value)}{_EDGE}"

    def on_set(value: Any) -> str:
        return on_pass(value).replace(_PASS, _SET) if type(value) is dict else ""

    own = (on_pass, on_set, tick, limits.written, limits.short, limits.small)
    return {f" {function.__name__}": function for function in own}


def read(output: str) -> Marked:
    """The output of a rewritten template, without its marks."""
    parts = output.split(_EDGE)
    turns: list[Turn] = []
    generations: list[Bounds] = []
    insertions: set[int] = set()
    owner = outer = ""  # of the text here and of that around this loop: + and an id, -, or nothing
    is_claimed = True  # whether this pass knows its message
    loops: list[tuple[str, str, bool]] = []
    opened: list[int] = []
    at = len(parts[0])
    try:
        for mark, text in zip(parts[1::2], parts[2::2], strict=True):
            kind = mark[0]
            if kind == _PASS:
                owner, is_claimed = mark[1:] or outer, mark != _PASS
            elif kind == _LOOP:
                loops.append((owner, outer, is_claimed))
                outer = owner
            elif kind == _LOOP_END:
                owner, outer, is_claimed = loops.pop()
            elif kind == _SET:  # a loop over numbers names its message first
                if not is_claimed and mark != _SET:
                    owner, is_claimed = mark[1:], True
            elif kind == _GENERATION:
                opened.append(at)
            else:
                generations.append((opened.pop(), at))
            start, at = at, at + len(text)
            if text and len(owner) > 1:
                message = int(owner)
                if turns and turns[-1][1:] == (start, message):
                    start = turns.pop().start
                turns.append(Turn(start, at, message))
            elif text and len(outer) > 1:
                insertions.add(start)
    except (IndexError, ValueError):
        raise Unusable("the chat template cuts up its own output") from None
    text = "".join(parts[::2])
    # A loop that only looks through the messages may leave its white space behind.
    turns = [turn for turn in turns if not text[turn.start : turn.end].isspace()]
    return Marked(text, turns, generations, insertions)


def _mark(kind: str) -> nodes.Output:
    return nodes.Output([nodes.TemplateData(f"{_EDGE}{kind}{_EDGE}")])


def _through(name: str, value: nodes.Expr) -> nodes.Filter:
    return nodes.Filter(value, f" {name}", [], [], None, None)


class _Rewriter(NodeTransformer):
    def __init__(self, marks_buffers: bool) -> None:
        self._marks_buffers = marks_buffers
        self._is_marking = True
        self._in_loop = False

    def visit(self, node: Any, *_args: Any, **_kwargs: Any) -> Any:
        before = self._is_marking, self._in_loop
        if isinstance(node, _BUFFERS) or (isinstance(node, nodes.For) and node.recursive):
            self._is_marking = self._marks_buffers
        self._in_loop |= isinstance(node, nodes.For)
        rewritten = self._rewritten(self.generic_visit(node))
        self._is_marking, self._in_loop = before
        return rewritten

    def _rewritten(self, node: Any) -> Any:
        if isinstance(node, nodes.For):
            return self._loop(node)
        if isinstance(node, nodes.Output):
            node.nodes = [self._written(part) for part in node.nodes]
        elif isinstance(node, nodes.Assign) and isinstance(node.target, nodes.Name):
            if self._is_marking and self._in_loop and isinstance(node.node, nodes.Getitem):
                name = nodes.Name(node.target.name, "load")
                return [node, nodes.Output([_through("on_set", name)])]
        elif isinstance(node, _BUILDERS) and getattr(node, "ctx", "load") == "load":
            if isinstance(node, nodes.Add):  # one look at a whole sum will do
                node.left = _unchecked(node.left)
            return _through("small", node)
        elif isinstance(node, nodes.Filter) and node.name not in _NEVER_GROW:
            return _through("short", node)
        return node

    def _loop(self, loop: nodes.For) -> Any:
        if loop.test is not None:
            loop.test = _through("tick", loop.test)  # type: ignore[arg-type]
        target: Any = loop.target
        while isinstance(target, nodes.Tuple):
            target = target.items[-1]
        item = nodes.Name(target.name, "load")
        if not self._is_marking:
            loop.body.insert(0, nodes.ExprStmt(_through("tick", item)))
            return loop
        loop.body.insert(0, nodes.Output([_through("on_pass", item)]))
        return [_mark(_LOOP), loop, _mark(_LOOP_END)]

    def _written(self, part: nodes.Expr) -> nodes.Expr:
        if isinstance(part, nodes.TemplateData | nodes.Const):
            return part
        is_text = isinstance(part, nodes.Filter) and part.name == " short"
        return _through("written", part.node if is_text else part)  # type: ignore[attr-defined]


def _unchecked(value: Any) -> Any:
    is_checked = isinstance(value, nodes.Filter) and value.name == " small"
    return value.node if is_checked else value
