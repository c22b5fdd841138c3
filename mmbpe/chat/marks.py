"""Rewrites a template so that its output says which message each stretch was written for.

A template loops over the messages. Marks go around each loop and at the start of each pass, so
they hold however the template trims, splits or drops a content. They are set off by a lone
surrogate, which no text can hold.
"""

from typing import Any, NamedTuple

from jinja2 import nodes
from jinja2.ext import Extension
from jinja2.parser import Parser
from jinja2.visitor import NodeTransformer

from mmbpe.chat.faults import NO_MASK
from mmbpe.chat.shapes import ASSISTANT
from mmbpe.corpus.account import Unusable

_EDGE = "\ud800"
_LOOP, _LOOP_END, _GENERATION, _GENERATION_END = "()[]"
_PASS, _SET = "ps"  # then, for a message: + and its `id` if it is the assistant's, and else -
_NO_MESSAGE, _OTHER_MESSAGE = (f"{_EDGE}{_PASS}{sign}{_EDGE}" for sign in ("", "-"))

_BUFFERS = (nodes.Macro, nodes.CallBlock, nodes.AssignBlock, nodes.FilterBlock, nodes.Block)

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


def is_buffer(node: nodes.Node) -> bool:
    return isinstance(node, _BUFFERS) or (isinstance(node, nodes.For) and node.recursive)


def _on_pass(value: Any) -> str:
    if type(value) is not dict or "role" not in value:
        return _NO_MESSAGE
    if value["role"] != ASSISTANT:
        return _OTHER_MESSAGE
    return f"{_EDGE}{_PASS}+{id(value)}{_EDGE}"


def _on_set(value: Any) -> str:
    return _on_pass(value).replace(_PASS, _SET) if type(value) is dict else ""


# What the rewritten template calls. No template can spell these names.
FILTERS = {" on_pass": _on_pass, " on_set": _on_set}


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
        raise Unusable("the chat template cuts up its own output", NO_MASK) from None
    text = "".join(parts[::2])
    # A loop that only looks through the messages may leave its white space behind.
    turns = [turn for turn in turns if not text[turn.start : turn.end].isspace()]
    return Marked(text, turns, generations, insertions)


def _mark(kind: str) -> nodes.Output:
    return nodes.Output([nodes.TemplateData(f"{_EDGE}{kind}{_EDGE}")])


def _call(name: str, variable: str) -> nodes.Output:
    value = nodes.Name(variable, "load")
    return nodes.Output([nodes.Filter(value, f" {name}", [], [], None, None)])


class _Rewriter(NodeTransformer):
    def __init__(self, marks_buffers: bool) -> None:
        self._marks_buffers = marks_buffers
        self._is_marking = True
        self._in_loop = False

    def visit(self, node: Any, *_args: Any, **_kwargs: Any) -> Any:
        before = self._is_marking, self._in_loop
        if is_buffer(node):
            self._is_marking = self._marks_buffers
        self._in_loop |= isinstance(node, nodes.For)
        rewritten = self._rewritten(self.generic_visit(node))
        self._is_marking, self._in_loop = before
        return rewritten

    def _rewritten(self, node: Any) -> Any:
        if not self._is_marking:
            return node
        if isinstance(node, nodes.For):
            target: Any = node.target
            while isinstance(target, nodes.Tuple):
                target = target.items[-1]
            node.body.insert(0, _call("on_pass", target.name))
            return [_mark(_LOOP), node, _mark(_LOOP_END)]
        is_named = isinstance(node, nodes.Assign) and isinstance(node.target, nodes.Name)
        if is_named and self._in_loop and isinstance(node.node, nodes.Getitem):
            return [node, _call("on_set", node.target.name)]
        return node
