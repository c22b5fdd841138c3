"""Finds what the assistant says, and the token that ends its turn, in a template's output.

The marks tell which text was written for a message. Trial conversations tell which part of that
is the turn's header, and what follows its end token.
"""

import re
from bisect import bisect_left
from collections.abc import Sequence
from contextlib import suppress

from mmbpe.chat.conversation import ASSISTANT
from mmbpe.chat.marks import Bounds, Marked, Turn
from mmbpe.chat.template import ANSWER, HEARD, QUESTION, SAID, ChatTemplate
from mmbpe.corpus.account import Unusable
from mmbpe.errors import Error
from mmbpe.runtime.integrity import Json

_HEADER_PIECE = re.compile(r"<[^<>]*>|\[[^\[\]]*\]|\w+|.", re.DOTALL)


class TurnFinder:
    def __init__(self, template: ChatTemplate, special: re.Pattern[str]) -> None:
        """Refuses a template whose turns cannot be found. `special` matches the special tokens."""
        self._template, self._special = template, special
        self._headers: list[str] = []  # what a turn may begin with unlearned, longest first
        self._trailers: list[str] = []  # and end with
        self._is_ended_by_next = self._learns_tool_results = False
        try:
            if not template.has_generation_tags and not self._study():
                template.mark_buffers()
                if not self._study():
                    raise Unusable("it does not write each of them in one pass of a loop")
        except Unusable as fault:
            raise Error(
                "The assistant's turns cannot be found for certain in a trial of the chat "
                f"template: {fault}. Put {{% generation %}} and {{% endgeneration %}} around them "
                "in a copy for --chat-template, or pass --train-on all."
            ) from None

    def learned(self, marked: Marked, messages: list[Json], wanted: Sequence[int]) -> list[Bounds]:
        """The stretches to learn, for the assistant's messages at the places `wanted`."""
        if self._learns_tool_results and any(each["role"] == "tool" for each in messages):
            raise Unusable("the chat template writes a tool's result into the assistant's turn")
        answers = [at for at, message in enumerate(messages) if message["role"] == ASSISTANT]
        turns, blocks = marked.turns, sorted(marked.generations)
        if len(wanted) < len(answers):
            turns = turns or [Turn(*block, 0) for block in blocks]
            chosen = [*map(set(wanted).__contains__, _places_of(turns, messages, answers))]
            # A block goes with the latest turn to begin, since an end token may follow the loop.
            starts = [turn.start for turn in turns]
            blocks = [each for each in blocks if chosen[max(bisect_left(starts, each[1]) - 1, 0)]]
            turns = [turn for turn, is_chosen in zip(turns, chosen, strict=True) if is_chosen]
        if self._template.has_generation_tags:
            return [block for block in blocks if block[0] < block[1]]
        return [said for turn in turns if (said := self._said_in(marked, turn))]

    def _said_in(self, marked: Marked, turn: Turn) -> Bounds | None:
        text, (start, end, _) = marked.text, turn
        for header in self._headers:
            if text.startswith(header, start, end):
                start += len(header)
                break
        for trailer in self._trailers:
            if text.endswith(trailer, start, end):
                end -= len(trailer)
                break
        is_open = self._is_ended_by_next or end in marked.insertions
        if is_open and (token := self._token_after(text, end)):
            end = token.end()
        return (start, end) if start < end else None

    def _token_after(self, text: str, at: int) -> re.Match[str] | None:
        while text[at : at + 1].isspace():
            at += 1
        return self._special.match(text, at)

    def _study(self) -> bool:
        """False if the mask of a trial comes out wrong."""
        template = self._template
        whole = template.trial([QUESTION, ANSWER, QUESTION, ANSWER])
        texts = (whole.text[start:end] for start, end, _ in whole.turns)
        around = [text.split(SAID, 1) for text in texts if SAID in text]
        if len(around) != 2:
            return False
        (before, after), (_, after_last) = around
        # Without a generation prompt, all is header but a space, which goes with the first word.
        headers = [self._prompt_after([QUESTION]) or before.rstrip(" ")]
        if template.tool_call:
            with suppress(Unusable):
                headers.append(self._prompt_after(template.tool_call))
        # A turn may begin with only part of a generation prompt, such as all but its <think>.
        starts = {each[: piece.end()] for each in headers for piece in _HEADER_PIECE.finditer(each)}
        self._headers = sorted(starts, key=len, reverse=True)
        self._trailers = sorted(map(self._trailer_in, (after, after_last)), key=len, reverse=True)
        self._is_ended_by_next = not after.strip()
        if template.tool_call:
            with suppress(Unusable):
                said = self._all_said(template.trial([*template.tool_call, ANSWER]))
                self._learns_tool_results = HEARD in said
        said = self._all_said(whole)
        return HEARD not in said and said.count(SAID) == whole.text.count(SAID)

    def _all_said(self, marked: Marked) -> str:
        stretches = (self._said_in(marked, turn) for turn in marked.turns)
        return " ".join(marked.text[start:end] for start, end in filter(None, stretches))

    def _prompt_after(self, messages: list[Json]) -> str:
        """The part of the generation prompt that, in a finished turn, is the turn's own."""
        prompted = self._template.trial(messages, add_generation_prompt=True).text
        text, turns, *_ = self._template.trial([*messages, ANSWER])
        start = next((start for start, end, _ in turns if SAID in text[start:end]), len(text))
        return prompted[start:] if prompted[:start] == text[:start] else ""

    def _trailer_in(self, after_content: str) -> str:
        """What follows the tokens that end a turn, such as a line feed."""
        if (token := self._special.search(after_content)) is None:
            return after_content[len(after_content.rstrip()) :] if after_content.strip() else ""
        while (following := self._special.match(after_content, token.end())) and (
            following[0] != self._template.variables.get("bos_token")
        ):
            token = following
        return after_content[token.end() :]


def _places_of(turns: list[Turn], messages: list[Json], answers: list[int]) -> list[int]:
    """The message of each turn. If a template loops over copies of them, the order tells."""
    places = {id(messages[at]): at for at in answers}
    if turns and all(turn.message in places for turn in turns):
        return [places[turn.message] for turn in turns]
    if len(turns) != len(answers):
        raise Unusable("the chat template joins or divides turns, so only all can be learned")
    return answers
