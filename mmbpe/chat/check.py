"""Proves that a template wrote all of a conversation, and that only the answers are learned.

A search of the output finds what a template cuts from a text. It cannot tell whose "yes" it has
found, so the conversation is also rendered with a marker in place of each text. Conversations of
one outline share that finding.
"""

import json
import re
from collections.abc import Callable, Iterator, Sequence
from functools import lru_cache
from typing import Any, NamedTuple, TypeAlias

from mmbpe.chat.faults import EMPTY_ANSWER, LOST, NO_MASK
from mmbpe.chat.marks import Bounds
from mmbpe.chat.shapes import ASSISTANT
from mmbpe.chat.template import trial_call, trial_tool
from mmbpe.corpus.account import Unusable
from mmbpe.runtime.integrity import Json

EARLIER_REASONING = "the reasoning of earlier turns"

_ARGUMENTS = "call's arguments"
_THINK, THINK_END = "<think>", "</think>"
_ACTED_ON = re.compile(r"""(?:split|replace)\(\s*(['"])([^'"\\\s]{3,})\1""")

Render: TypeAlias = Callable[[list[Json], Json, Sequence[int]], tuple[str, list[Bounds]]]


class _Outline(NamedTuple):
    """What a message has."""

    role: str
    text: bool = True
    inline_reasoning: bool = False
    reasoning: bool = False
    calls: int = 0
    ids: bool = False


class Check:
    def __init__(self, source: str, render: Render, *, has_mask: bool) -> None:
        """`render` gives the text and the stretches to learn, for the answers at some places."""
        self._render, self._has_mask = render, has_mask
        tags = {_THINK, THINK_END, *(match[1] for match in _ACTED_ON.findall(source))}
        # A template may take out what it looks for, such as /no_think.
        self._gaps = re.compile("|".join([*map(re.escape, sorted(tags, reverse=True)), r"\s+"]))
        self._reads_arguments = "arguments" in source
        self._by_markers = lru_cache(maxsize=1024)(self._outlined)

    def __call__(
        self,
        messages: list[Json],
        variables: Json,
        wanted: tuple[int, ...],
        text: str,
        learned: list[Bounds],
    ) -> frozenset[str]:
        """Raises `Unusable`. Returns what the template leaves out and a model can do without."""
        outlines = tuple(map(_outline_of, messages))
        lists = variables and [name for name in ("tools", "documents") if variables.get(name)]
        if isinstance(found := self._by_markers(outlines, tuple(lists), wanted), Unusable):
            raise Unusable(str(found), found.reason)
        return found | self._search(messages, wanted, text, learned)

    def _search(
        self, messages: list[Json], wanted: Sequence[int], text: str, learned: list[Bounds]
    ) -> set[str]:
        said = "\n".join([text[start:end] for start, end in learned])
        left_out, position = set(), 0
        for at, message in enumerate(messages):
            is_wanted, content = at in wanted, message["content"]
            is_plain = len(message) == 2 and type(content) is str and THINK_END not in content
            own = content.strip() if is_plain else ""
            if own and (found := text.find(own, position)) >= 0:  # as most texts come out
                position = found + len(own)
                if not is_wanted or own in said:
                    continue
            where = said if is_wanted else text
            is_empty = True
            for what, own in _texts_of(message):
                if self._is_in(own, where):
                    is_empty = False
                elif what == "reasoning" and not (is_wanted and _is_latest(messages, at)):
                    left_out.add(EARLIER_REASONING)
                elif is_wanted and self._is_in(own, text):
                    raise Unusable(f"the {what} of message {at + 1} would not be learned", NO_MASK)
                elif what == _ARGUMENTS and not self._reads_arguments:
                    left_out.add("the arguments of calls")  # the model's format has none
                else:
                    fault = f"the chat template leaves out the {what} of message {at + 1}"
                    raise Unusable(f"{fault}, which another --chat-template may write", LOST)
            if is_wanted and is_empty:
                raise Unusable(f"the answer in message {at + 1} is empty", EMPTY_ANSWER)
        return left_out

    def _is_in(self, own: str, text: str) -> bool:
        """Word for word, in order. A template may change white space, or quote the text."""
        if own in text:
            return True
        for spelling in (own, json.dumps(own, ensure_ascii=False), json.dumps(own), repr(own)):
            at = 0
            for word in self._gaps.split(spelling if spelling is own else spelling[1:-1]):
                if (at := text.find(word, at)) < 0:
                    break
                at += len(word)
            else:
                return True
        return False

    def _outlined(
        self, outlines: tuple[Any, ...], lists: tuple[str, ...], wanted: tuple[int, ...]
    ) -> frozenset[str] | Unusable:
        messages = _with_markers([_Outline(*outline) for outline in outlines])
        stand_ins = {
            "tools": trial_tool("Zq7tools"),
            "documents": {"title": "A", "text": "Zq7documents"},
        }
        try:
            text, learned = self._render(messages, {key: [stand_ins[key]] for key in lists}, wanted)
            left_out = self._search(messages, wanted, text, learned)
        except Unusable as fault:
            return fault.with_traceback(None)
        said = "\n".join(text[start:end] for start, end in learned) * self._has_mask
        for at in map(int, re.findall(r"Zq7m(\d+)", said)):
            if at not in wanted:
                return Unusable(f"message {at + 1} would be learned with an answer", NO_MASK)
        return frozenset(left_out | {f"the {key}" for key in lists if f"Zq7{key}" not in text})


def _outline_of(message: Json) -> tuple[Any, ...]:
    """The fields of an `_Outline`, which is slow to make."""
    content = message["content"]
    if len(message) == 2 and type(content) is str and THINK_END not in content and content.strip():
        return (message["role"],)
    has = {what for what, _ in _texts_of({"role": message["role"], "content": content})}
    calls = message.get("tool_calls", ())
    return (
        message["role"],
        bool(has - {"reasoning"}),
        "reasoning" in has,
        bool(str(message.get("reasoning_content", "")).strip()),
        len(calls),
        "tool_call_id" in message or any("id" in call for call in calls),
    )


def _with_markers(outlines: list[_Outline]) -> list[Json]:
    messages: list[Json] = []
    unanswered: list[Json] = []
    for at, outline in enumerate(outlines):
        marker = f"Zq7m{at}"
        content = f"{_THINK}{marker}i{THINK_END}" * outline.inline_reasoning
        message: Json = {"role": outline.role, "content": content + f"{marker}t" * outline.text}
        if outline.reasoning:
            message |= dict.fromkeys(("reasoning_content", "thinking", "reasoning"), f"{marker}r")
        if outline.calls:
            message["tool_calls"] = [
                trial_call(f"Zq7f{at}n{n}f", f"{marker}a{n}a", f"{at:05}{n:04}" * outline.ids)
                for n in range(outline.calls)
            ]
            unanswered = message["tool_calls"][::-1]
        if outline.role == "tool":
            call = unanswered.pop() if unanswered else trial_call("Zq7f", "", None)
            message["name"] = call["function"]["name"]
            message |= {"tool_call_id": call.get("id", "000000000")} if outline.ids else {}
        messages.append(message)
    return messages


def _texts_of(message: Json) -> Iterator[tuple[str, str]]:
    """Each text that is not blank, after what it is."""
    role, content = message["role"], message["content"]
    found = [("reasoning", text) for text in _leaves(message.get("reasoning_content"))]
    if type(content) is list and (role != "tool" or all(map(_is_text_part, content))):
        found += [("reasoning", text) for part in content for text in _leaves(part.get("thinking"))]
        content = [part["text"] for part in content if _is_text_part(part)]
    for text in _leaves(content):
        if role == ASSISTANT:
            reasoning, _, text = text.rpartition(THINK_END)
            found.append(("reasoning", reasoning.replace(_THINK, "")))
        found.append(("result" if role == "tool" else "text", text))
    for call in message.get("tool_calls", ()):
        function = call["function"]
        found += [("call", text) for text in _leaves(function["name"])]
        found += [(_ARGUMENTS, text) for text in _leaves(function["arguments"])]
    return ((what, text.strip()) for what, text in found if text.strip())


def _is_text_part(part: Any) -> bool:
    return type(part) is dict and part.get("type") == "text"


def _leaves(value: Any) -> Iterator[str]:
    """The texts and numbers in plain data. Templates have their own words for the rest."""
    if isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _leaves(item)
    elif type(value) in (str, int, float):
        yield str(value)


def _is_latest(messages: list[Json], at: int) -> bool:
    return not any(message["role"] in ("user", ASSISTANT) for message in messages[at + 1 :])
