"""A chat template, with what trial conversations show of how it writes a turn."""

import re
from collections.abc import Sequence
from contextlib import suppress
from functools import cached_property
from typing import Any

from mmbpe.chat import marks
from mmbpe.chat.conversation import ASSISTANT
from mmbpe.chat.marks import Bounds, Marked, Turn
from mmbpe.chat.sandbox import Sandbox
from mmbpe.corpus.reading.columns import Unusable
from mmbpe.errors import Error
from mmbpe.runtime.integrity import Json

_SAID, _HEARD = "Zq7said", "Zq7heard"  # by the assistant, and by anyone else
_USER, _ANSWER = {"role": "user", "content": _HEARD}, {"role": ASSISTANT, "content": _SAID}
_PART = "Zq7part"
_PRINTED_PART = re.compile(f"""text['"]: ?['"]{_PART}""")
_HEADER_PIECE = re.compile(r"<[^<>]*>|\[[^\[\]]*\]|\w+|.", re.DOTALL)
_CALL_ID = "call12345"  # Mistral's templates want nine characters


class ChatTemplate:
    """`special` matches the tokenizer's special tokens."""

    def __init__(self, source: str, variables: Json, date: str, special: re.Pattern[str]) -> None:
        self._source, self._date, self._special = source, date, special
        self._variables = {"tools": None, "documents": None, **variables}
        self._sandbox = Sandbox(source, date)
        self._unmarked: Sandbox | None = None  # to check the text, if marks could change it
        self._takes_parts: dict[str, bool] = {}
        self._headers: list[str] = []  # what a turn may begin with unlearned, longest first
        self._trailers: list[str] = []  # and end with
        self._is_ended_by_next = self._learns_tool_results = False

    def render(self, messages: list[Json], variables: Json, size: int = 0) -> Marked:
        """`size` is that of the record, by which the limits go."""
        given = {"add_generation_prompt": False, **self._variables, **variables}
        given["messages"] = messages
        marked = marks.read(self._sandbox.render(given, size))
        if self._unmarked and marks.read(self._unmarked.render(given, size)).text != marked.text:
            raise Unusable("the assistant's turns cannot be found for certain")
        return marked

    def sample(self) -> str:
        """A short conversation as the template writes it, if it takes one."""
        with suppress(Unusable):
            return self._trial([_USER, _ANSWER]).text
        return ""

    def takes_parts(self, role: str) -> bool:
        """Whether a list of parts comes out as its text. Many templates drop it, or print it."""
        if role not in self._takes_parts:
            message: Json = {"role": role, "content": [{"type": "text", "text": _PART}]}
            before = {"user": [], "tool": self._tool_call()[:2]}.get(role, [_USER])
            messages = [message, _USER] if role == "system" else [*self._opening, *before, message]
            self._takes_parts[role] = False
            with suppress(Unusable):
                text = self.render(messages, {}).text
                self._takes_parts[role] = _PART in text and not _PRINTED_PART.search(text)
        return self._takes_parts[role]

    def study(self) -> None:
        """Learn what belongs to a turn and is not said in it, or refuse the template."""
        if self._sandbox.has_generation_tags:
            return
        try:
            if not self._study():
                self._unmarked = self._sandbox
                self._sandbox = Sandbox(self._source, self._date, marks_buffers=True)
                if not self._study():
                    raise Unusable("it does not write each of them in one pass of a loop")
        except Unusable as fault:
            raise Error(
                f"The assistant's turns cannot be found for certain in a trial of the chat "
                f"template: {fault}. Put {{% generation %}} and {{% endgeneration %}} around them "
                "in a copy for --chat-template, or pass --train-on all."
            ) from None

    def learned(self, marked: Marked, messages: list[Json], wanted: Sequence[int]) -> list[Bounds]:
        """The stretches to learn, for the assistant's messages at the places `wanted`."""
        turns = marked.turns
        if self._learns_tool_results and any(each["role"] == "tool" for each in messages):
            raise Unusable("the chat template writes a tool's result into the assistant's turn")
        takes_all = len(wanted) == sum(message["role"] == ASSISTANT for message in messages)
        if not takes_all:
            turns = _turns_of(wanted, messages, turns or [Turn(*each, 0) for each in marked[2]])
        if not self._sandbox.has_generation_tags:
            return [said for turn in turns if (said := self._said_in(marked.text, turn))]
        blocks = sorted(block for block in marked.generations if block[0] < block[1])
        if takes_all:
            return blocks
        # A block belongs to the latest turn to begin, since an end token may follow the loop.
        unwanted = {*(marked.turns or [Turn(*each, 0) for each in blocks])} - {*turns}
        starts = sorted((turn.start, turn not in unwanted) for turn in {*turns, *unwanted})
        return [
            block
            for block in blocks
            if next((is_wanted for start, is_wanted in starts[::-1] if start < block[1]), False)
        ]

    def _said_in(self, text: str, turn: Turn) -> Bounds | None:
        start, end, _ = turn
        if text[start].isspace() and text[start:end].isspace():
            return None
        for header in self._headers:
            if text.startswith(header, start, end):
                start += len(header)
                break
        for trailer in self._trailers:
            if text.endswith(trailer, start, end):
                end -= len(trailer)
                break
        if self._is_ended_by_next and (token := self._token_after(text, end)):
            end = token.end()
        return (start, end) if start < end else None

    def _token_after(self, text: str, at: int) -> re.Match[str] | None:
        while text[at : at + 1].isspace():
            at += 1
        return self._special.match(text, at)

    def _study(self) -> bool:
        """False if the mask of a trial comes out wrong."""
        messages = [_USER, dict(_ANSWER), _USER, dict(_ANSWER)]
        whole = self._trial(messages)
        turns = [turn for turn in whole.turns if _SAID in whole.text[turn.start : turn.end]]
        if len(turns) != 2:
            return False
        befores, afters = zip(*(whole.text[a:b].split(_SAID, 1) for a, b, _ in turns), strict=True)
        # Without a generation prompt, all is header but a space, which goes with the first word.
        headers = [self._prompt_after([_USER]) or befores[0].rstrip(" ")]
        call = self._tool_call()
        with suppress(Unusable):
            headers.append(self._prompt_after(call) if call else "")
        # Only the last turn may begin with all of a generation prompt, such as its <think>.
        ends = ((each, piece.end()) for each in headers for piece in _HEADER_PIECE.finditer(each))
        self._headers = sorted({each[:end] for each, end in ends}, key=len, reverse=True)
        self._trailers = sorted(filter(None, map(self._trailer_of, afters)), key=len, reverse=True)
        self._is_ended_by_next = not afters[0].strip()
        if call:
            with suppress(Unusable):
                self._learns_tool_results = _HEARD in self._said(self._trial([*call, _ANSWER]))
        said = self._said(whole)
        return _HEARD not in said and said.count(_SAID) == whole.text.count(_SAID)

    def _said(self, marked: Marked) -> str:
        stretches = (self._said_in(marked.text, turn) for turn in marked.turns)
        return " ".join(marked.text[start:end] for start, end in filter(None, stretches))

    def _prompt_after(self, messages: list[Json]) -> str:
        """The part of the generation prompt that, in a finished turn, is the turn's own."""
        prompted = self._trial(messages, add_generation_prompt=True).text
        answered = self._trial([*messages, answer := dict(_ANSWER)])
        starts = (turn.start for turn in answered.turns if turn.message == id(answer))
        start = next(starts, answered.turns[-1].start if answered.turns else 0)
        return prompted[start:] if prompted[:start] == answered.text[:start] else ""

    def _trailer_of(self, after_content: str) -> str:
        """What follows the tokens that end a turn, such as a line feed."""
        if (token := self._special.search(after_content)) is None:
            return after_content[len(after_content.rstrip()) :] if after_content.strip() else ""
        while (following := self._special.match(after_content, token.end())) and (
            following[0] != self._variables.get("bos_token")
        ):
            token = following
        return after_content[token.end() :]

    def _tool_call(self) -> list[Json]:
        """A question, a call and its result, spelled as the template takes them, if it does."""
        arguments: Any
        for arguments in ({"x": 1}, '{"x": 1}'):
            function = {"name": "f", "arguments": arguments}
            calls = [{"id": _CALL_ID, "type": "function", "function": function}]
            result = {"role": "tool", "name": "f", "tool_call_id": _CALL_ID, "content": _HEARD}
            messages: list[Json] = [_USER, {**_ANSWER, "content": "", "tool_calls": calls}, result]
            with suppress(Unusable):
                self._trial(messages)
                return messages
        return []

    def _trial(self, messages: list[Json], **variables: Any) -> Marked:
        return self.render(self._opening + messages, variables)

    @cached_property
    def _opening(self) -> list[Json]:
        """A system message, for a template that insists on one."""
        with suppress(Unusable):
            self.render([_USER, _ANSWER], {})
            return []
        return [{"role": "system", "content": _HEARD}]


def _turns_of(wanted: Sequence[int], messages: list[Json], turns: list[Turn]) -> list[Turn]:
    """A template may loop over copies of the messages. Its turns then go by their order."""
    answers = [at for at, message in enumerate(messages) if message["role"] == ASSISTANT]
    places = {id(messages[at]): at for at in answers}
    if all(turn.message in places for turn in turns):
        answers = [places[turn.message] for turn in turns]
    elif len(turns) != len(answers):
        raise Unusable("the chat template joins or divides turns, so only all can be learned")
    chosen = set(wanted)
    return [turn for turn, at in zip(turns, answers, strict=True) if at in chosen]
