"""A chat template, with what trial conversations show of how it wants its messages spelled."""

import json
import re
from contextlib import suppress
from functools import cached_property
from itertools import product
from typing import Any

from mmbpe.chat import marks
from mmbpe.chat.faults import LOST, NO_MASK
from mmbpe.chat.marks import Marked
from mmbpe.chat.sandbox import Sandbox
from mmbpe.chat.shapes import ASSISTANT
from mmbpe.corpus.account import Unusable
from mmbpe.runtime.integrity import Json

SAID, HEARD = "Zq7said", "Zq7heard"  # in a trial, by the assistant and by anyone else
QUESTION: Json = {"role": "user", "content": HEARD}
ANSWER: Json = {"role": ASSISTANT, "content": SAID}

_SOUGHT, _FUNCTION = "Zq7sought", "Zq7function"
_PRINTED_PART = re.compile(f"""text['"]: ?['"]{_SOUGHT}""")
_MISSPELLED_ARGUMENTS = re.compile(f"""{{'key': |\\\\"{SAID}""")  # as Python's, or encoded twice
_CALL_ID = "call12345"  # Mistral's templates want nine characters


def trial_call(name: str, value: str, id_: str | None) -> Json:
    call = {"type": "function", "function": {"name": name, "arguments": {"key": value}}}
    return {"id": id_, **call} if id_ else call


def trial_tool(name: str) -> Json:
    properties = {"key": {"type": "string", "description": "A key"}}
    parameters = {"type": "object", "properties": properties, "required": ["key"]}
    function = {"name": name, "description": "A tool", "parameters": parameters}
    return {"type": "function", "function": function}


CALL: Json = {**ANSWER, "content": "", "tool_calls": [trial_call(_FUNCTION, SAID, _CALL_ID)]}
RESULT: Json = {"role": "tool", "name": _FUNCTION, "tool_call_id": _CALL_ID, "content": HEARD}


class ChatTemplate:
    def __init__(self, source: str, variables: Json, date: str) -> None:
        self.source, self.date = source, date
        self.variables = {"tools": None, "documents": None, **variables}
        self._sandbox = Sandbox(source, date)
        self.has_generation_tags = self._sandbox.has_generation_tags
        self._unmarked: Sandbox | None = None  # to check the text, if marks could change it
        self._writes_part: dict[tuple[str, str], bool] = {}
        # What it insists on: tools, a system message, or parts, as models that see images do.
        needs: Any = product(
            ({}, {"tools": [trial_tool(_FUNCTION)]}),
            ([], [{"role": "system", "content": HEARD}]),
            (False, True),
        )
        self._trial_variables: Json
        self._opening: list[Json]
        for self._trial_variables, self._opening, self._takes_only_parts in needs:
            if SAID in self.sample():
                return
        self._trial_variables, self._opening, self._takes_only_parts = {}, [], False

    def mark_buffers(self) -> None:
        """Follow the loops in macros and blocks too, at the price of rendering all twice."""
        self._unmarked = self._sandbox
        self._sandbox = Sandbox(self.source, self.date, marks_buffers=True)

    def render(self, messages: list[Json], variables: Json) -> Marked:
        given = {"add_generation_prompt": False, **self.variables, **variables}
        given["messages"] = messages
        marked = marks.read(self._sandbox.render(given))
        if self._unmarked and marks.read(self._unmarked.render(given)).text != marked.text:
            raise Unusable("the assistant's turns cannot be found for certain", NO_MASK)
        return marked

    def spelled(self, message: Json, *, with_calls: bool = True) -> Json:
        """A canonical message, in a form of which the template loses nothing."""
        if type(content := message.get("content")) is list:
            message = {**message, "content": self._parts(content, message["role"])}
        if with_calls and "tool_calls" in message:
            message = _with_calls(message, *self._call_spelling)
        return _in_parts(message) if self._takes_only_parts else message

    def trial(self, messages: list[Json], **variables: Any) -> Marked:
        return self._trial([self.spelled(each) for each in messages], variables)

    def sample(self) -> str:
        """A short conversation as the template writes it, if it takes one."""
        return self._text_of([QUESTION, ANSWER])

    def _parts(self, parts: list[Any], role: str) -> list[Any] | str:
        kinds = {str(part.get("type")) if type(part) is dict else "" for part in parts}
        if kinds == {"text"} and all(type(part.get("text")) is str for part in parts):
            return parts if self._writes(role, "text") else "".join(p["text"] for p in parts)
        for kind in sorted(kinds) if role != "tool" else ():  # whose result may be any list
            if not (self._writes(role, "text") and self._writes(role, kind)):
                fault = "it has a part that is not text, which the chat template does not write"
                raise Unusable(fault, LOST)
        return parts

    def _writes(self, role: str, kind: str) -> bool:
        """Whether such a part comes out. Many templates drop a list of parts, or print it."""
        if (role, kind) not in self._writes_part:
            parts = [{"type": "text", "text": _SOUGHT}]
            text = self._text_of(self._around({"role": role, "content": parts}))
            if kind == "text":
                writes = _SOUGHT in text and not _PRINTED_PART.search(text)
            else:
                parts = [{"type": kind, kind: _SOUGHT}, *parts]
                other = self._text_of(self._around({"role": role, "content": parts}))
                writes = other.split() not in ([], text.split())
            self._writes_part[role, kind] = writes
        return self._writes_part[role, kind]

    @cached_property
    def _call_spelling(self) -> tuple[bool, str | None]:
        """Whether arguments are to be JSON text, and what stands for no content."""
        texts = {
            spelling: self._text_of([QUESTION, _with_calls(CALL, *spelling), RESULT])
            for spelling in product((False, True), ("", None))
        }

        def merit(spelling: tuple[bool, str | None]) -> tuple[int, ...]:
            """Some write a second, empty turn for an empty content."""
            text = texts[spelling]
            turns = text.lower().count(ASSISTANT)
            is_well_spelled = not _MISSPELLED_ARGUMENTS.search(text)
            return bool(text), _FUNCTION in text, SAID in text, is_well_spelled, -turns

        return max(texts, key=merit)

    def _around(self, message: Json) -> list[Json]:
        """A conversation in which `message` has its usual place."""
        if message["role"] in ("system", "developer"):
            return [message, QUESTION, ANSWER]
        if message["role"] == "tool":
            return [QUESTION, self.spelled(CALL), RESULT | message]
        return [message] if message["role"] == "user" else [QUESTION, message]

    def _trial(self, messages: list[Json], variables: Json) -> Marked:
        messages = messages if messages[0]["role"] == "system" else self._opening + messages
        copies = [dict(_in_parts(each) if self._takes_only_parts else each) for each in messages]
        return self.render(copies, self._trial_variables | variables)

    def _text_of(self, messages: list[Json]) -> str:
        with suppress(Unusable):
            return self._trial(messages, {}).text
        return ""


def _with_calls(message: Json, as_text: bool, no_content: str | None) -> Json:
    calls = message["tool_calls"]
    if as_text:
        texts = (json.dumps(call["function"]["arguments"], ensure_ascii=False) for call in calls)
        calls = [
            {**call, "function": {**call["function"], "arguments": text}}
            for call, text in zip(calls, texts, strict=True)
        ]
    return {**message, "content": message["content"] or no_content, "tool_calls": calls}


def _in_parts(message: Json) -> Json:
    if not isinstance(message.get("content"), str):
        return message
    return {**message, "content": [{"type": "text", "text": message["content"]}]}
