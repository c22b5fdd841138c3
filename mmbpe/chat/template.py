"""A chat template, with what trial conversations show of the messages that it takes."""

import re
from contextlib import suppress
from functools import cached_property
from typing import Any

from mmbpe.chat import marks
from mmbpe.chat.conversation import ASSISTANT
from mmbpe.chat.marks import Marked
from mmbpe.chat.sandbox import Sandbox
from mmbpe.corpus.account import Unusable
from mmbpe.runtime.integrity import Json

SAID, HEARD = "Zq7said", "Zq7heard"  # in a trial, by the assistant and by anyone else
QUESTION: Json = {"role": "user", "content": HEARD}
ANSWER: Json = {"role": ASSISTANT, "content": SAID}
TOOLS, TOOL_CALLS = "tools", "tool calls"

_SOUGHT, _FUNCTION = "Zq7sought", "Zq7function"
_PRINTED_PART = re.compile(f"""text['"]: ?['"]{_SOUGHT}""")
_CALL_ID = "call12345"  # Mistral's templates want nine characters


class ChatTemplate:
    def __init__(self, source: str, variables: Json, date: str) -> None:
        self._source, self._date = source, date
        self.variables = {"tools": None, "documents": None, **variables}
        self._sandbox = Sandbox(source, date)
        self.has_generation_tags = self._sandbox.has_generation_tags
        self._unmarked: Sandbox | None = None  # to check the text, if marks could change it
        self._takes_parts: dict[str, bool] = {}
        self._leaves_out: dict[str, bool] = {}
        self.takes_only_parts = False  # as the templates of models that see images do
        self._opening: list[Json] = []  # a system message, if the template insists on one
        for opening in ([], [{"role": "system", "content": HEARD}]):
            for only_parts in (False, True):
                self._opening, self.takes_only_parts = opening, only_parts
                if SAID in self.sample():
                    return
        self._opening, self.takes_only_parts = [], False

    def mark_buffers(self) -> None:
        """Follow the loops in macros and blocks too, at the price of rendering all twice."""
        self._unmarked = self._sandbox
        self._sandbox = Sandbox(self._source, self._date, marks_buffers=True)

    def render(self, messages: list[Json], variables: Json, size: int = 0) -> Marked:
        """`size` is that of the record, by which the limits go."""
        given = {"add_generation_prompt": False, **self.variables, **variables}
        given["messages"] = messages
        marked = marks.read(self._sandbox.render(given, size))
        if self._unmarked and marks.read(self._unmarked.render(given, size)).text != marked.text:
            raise Unusable("the assistant's turns cannot be found for certain")
        return marked

    def trial(self, messages: list[Json], **variables: Any) -> Marked:
        messages = messages if messages[0]["role"] == "system" else self._opening + messages
        copies = [in_parts(each) if self.takes_only_parts else dict(each) for each in messages]
        return self.render(copies, variables)

    def sample(self) -> str:
        """A short conversation as the template writes it, if it takes one."""
        return self._text_of([QUESTION, ANSWER]) or ""

    def takes_parts(self, role: str) -> bool:
        """Whether a list of parts comes out as its text. Many templates drop it, or print it."""
        if role not in self._takes_parts:
            text = self._text_of(self._around(in_parts({"role": role, "content": _SOUGHT}))) or ""
            self._takes_parts[role] = _SOUGHT in text and not _PRINTED_PART.search(text)
        return self._takes_parts[role]

    def leaves_out(self, what: str) -> bool:
        """Whether `TOOLS`, `TOOL_CALLS` or the messages of a role are accepted and not written."""
        if what not in self._leaves_out:
            if what == TOOLS:
                parameters = {"type": "object", "properties": {}}
                function = {"name": _FUNCTION, "description": "", "parameters": parameters}
                tools = [{"type": "function", "function": function}]
                text = self._text_of([QUESTION, ANSWER], tools=tools)
            elif what == TOOL_CALLS:
                text = self._text_of(self.tool_call[:2]) if self.tool_call else None
            else:
                text = self._text_of(self._around({"role": what, "content": _SOUGHT}))
            sought = _FUNCTION if what in (TOOLS, TOOL_CALLS) else _SOUGHT
            self._leaves_out[what] = text is not None and sought not in text
        return self._leaves_out[what]

    @cached_property
    def tool_call(self) -> list[Json]:
        """A question, a call and its result, spelled as the template takes them, if it does."""
        result = {"role": "tool", "name": _FUNCTION, "tool_call_id": _CALL_ID, "content": HEARD}
        for arguments in ({"x": 1}, '{"x": 1}'):
            function = {"name": _FUNCTION, "arguments": arguments}
            calls = [{"id": _CALL_ID, "type": "function", "function": function}]
            messages: list[Json] = [
                QUESTION,
                {**ANSWER, "content": "", "tool_calls": calls},
                result,
            ]
            if self._text_of(messages) is not None:
                return messages
        return []

    def _around(self, message: Json) -> list[Json]:
        """A conversation in which `message` has its usual place."""
        if message["role"] in ("system", "developer"):
            return [message, QUESTION, ANSWER]
        if message["role"] == "tool" and self.tool_call:
            question, call, result = self.tool_call
            return [question, call, result | message]
        return [message] if message["role"] == "user" else [QUESTION, message]

    def _text_of(self, messages: list[Json], **variables: Any) -> str | None:
        with suppress(Unusable):
            return self.trial(messages, **variables).text
        return None


def in_parts(message: Json) -> Json:
    if not isinstance(message.get("content"), str):
        return dict(message)
    return {**message, "content": [{"type": "text", "text": message["content"]}]}
