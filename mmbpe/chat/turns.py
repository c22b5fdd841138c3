"""Finds what the assistant says, and the token that ends its turn, in a template's output.

The marks tell which text was written for a message. Trial conversations tell which part of that
is the turn's header, and what follows its end token.
"""

import re
from bisect import bisect_left
from collections.abc import Sequence
from contextlib import suppress

from mmbpe.chat.faults import NO_MASK
from mmbpe.chat.marks import Bounds, Marked, Turn
from mmbpe.chat.shapes import ASSISTANT
from mmbpe.chat.template import ANSWER, CALL, HEARD, QUESTION, RESULT, SAID, ChatTemplate
from mmbpe.corpus.account import Unusable
from mmbpe.errors import Error
from mmbpe.runtime.integrity import Json

_HEADER_PIECE = re.compile(r"<[^<>]*>|\[[^\[\]]*\]|\w+|.", re.DOTALL)
_LONGEST_ENDING = 64  # characters
_MOST_WORDS_AFTER = 8  # that a template writes after an answer, as its own
_CLOSING = re.compile(r"(?!user|human)\w*", re.IGNORECASE)


class TurnFinder:
    def __init__(self, template: ChatTemplate, special: re.Pattern[str]) -> None:
        """Refuses a template whose turns cannot be found. `special` matches the special tokens."""
        self._template, self._special = template, special
        self._stop = re.compile(rf"(?:{special.pattern})\s*\Z")
        self._headers: list[str] = []  # what a turn may begin with unlearned, longest first
        self._trailers: list[str] = []  # and end with
        self._is_ended_by_next = False
        self._usual_ending: tuple[str, ...] = ()
        self._openers: set[str] = set()  # the special tokens that only begin a turn
        self.is_revised = False  # whether it has found anything otherwise than 0.2.0 did
        try:
            if template.has_generation_tags:
                self._study_blocks()
            elif not self._study():
                template.mark_buffers()
                if not self._study():
                    raise Unusable("it does not write each of them in one pass of a loop")
        except Unusable as fault:
            raise Error(
                "The assistant's turns cannot be found for certain in a trial of the chat "
                f"template: {fault}. Put {{% generation %}} and {{% endgeneration %}} around them "
                "in a copy for --chat-template, or pass --train-on all."
            ) from None
        was_revised = self.is_revised
        self._endings = [
            self._missing_after(*each) for each in ((ANSWER, QUESTION), (CALL, RESULT))
        ]
        self.is_revised = was_revised

    def learned(self, marked: Marked, messages: list[Json], wanted: Sequence[int]) -> list[Bounds]:
        """The stretches to learn, for the assistant's messages at the places `wanted`."""
        answers = [at for at, message in enumerate(messages) if message["role"] == ASSISTANT]
        turns, blocks = marked.turns, sorted(marked.generations)
        if len(wanted) < len(answers):
            turns = turns or [Turn(*block, 0) for block in blocks]
            chosen = [*map(set(wanted).__contains__, _places_of(turns, messages, answers))]
            # A block goes with the latest turn to begin, since an end token may follow the loop.
            starts = [turn.start for turn in turns]
            blocks = [each for each in blocks if chosen[max(bisect_left(starts, each[1]) - 1, 0)]]
            turns = [turn for turn, is_chosen in zip(turns, chosen, strict=True) if is_chosen]
        return self._stretches(marked, turns, blocks)

    def with_stop(self, text: str, learned: list[Bounds], last: Json) -> str:
        """`text` and `learned` get the stop token that the template omits after `last`, if any."""
        start, end = learned[-1]
        has_calls = "tool_calls" in last
        ending, is_always_missing = self._endings[has_calls]
        if text[end:].strip() or (self.stops(text, end) and not is_always_missing):
            return text
        text = text[:start] + text[start:end].rstrip() + ending
        learned[-1], self.is_revised = (start, len(text)), True
        return text

    def may_take_for_header(self, marked: Marked, text_start: re.Pattern[str]) -> bool:
        """Whether the start of an answer could be part of a header, as a <think> can."""
        leads = [text_start.split(marked.text[start:end])[0] for start, end, _ in marked.turns]
        return any(
            each != lead and each.startswith(lead) for each in self._headers for lead in leads
        )

    def stops(self, text: str, end: int) -> bool:
        """Whether a stretch that goes up to `end` ends in a stop token."""
        if text.endswith(self._usual_ending, 0, end):
            return True
        found = self._stop.search(text, max(end - _LONGEST_ENDING, 0), end)
        if found is None or found[0].rstrip() in self._openers:
            return False
        self._usual_ending = (found[0],)
        return True

    def _stretches(self, marked: Marked, turns: list[Turn], blocks: list[Bounds]) -> list[Bounds]:
        text = marked.text
        tagged = self._template.has_generation_tags
        stretches: list[Bounds] = []
        for turn in [Turn(*block, 0) for block in blocks] if tagged else turns:
            start, end = self._said_in(marked, turn)
            if stretches and not text[stretches[-1][1] : start] and start >= stretches[-1][0]:
                start, end = stretches[-1][0], max(end, stretches.pop()[1])
            if start < end:
                stretches.append((start, end))
        for at, (start, end) in enumerate(stretches):
            # The end token may be written outside the turn, as after the loop.
            if not self.stops(text, end) and (token := self._token_after(text, end)):
                stretches[at], self.is_revised = (start, token.end()), True
        return stretches

    def _said_in(self, marked: Marked, turn: Turn) -> Bounds:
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
        if is_open and turn.message and (token := self._token_after(text, end)):
            end = token.end()
        return start, end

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
        if not headers[0].startswith(respaced := _as_spaced_in(before, headers[0])):
            headers.append(respaced)
            self.is_revised = True
        with suppress(Unusable):
            headers.append(self._prompt_after([QUESTION, CALL, RESULT]))
        self._headers = _starts_of(headers)
        self._trailers = sorted(map(self._trailer_in, (after, after_last)), key=len, reverse=True)
        self._is_ended_by_next = not after.strip()
        said = " ".join(self._learned_in(whole))
        self._openers = set(self._special.findall(before)) - set(self._special.findall(said))
        has_prompt_after = len(after.split()) > _MOST_WORDS_AFTER
        return (
            HEARD not in said
            and not has_prompt_after
            and said.count(SAID) == whole.text.count(SAID)
        )

    def _study_blocks(self) -> None:
        """Some have the turn's header inside, which a model is given and never writes."""
        with suppress(Unusable):
            asked = self._template.trial([QUESTION]).text
            prompted = self._template.trial([QUESTION], add_generation_prompt=True).text
            block = "".join(self._learned_in(self._template.trial([QUESTION, ANSWER])))
            header = _as_spaced_in(block.partition(SAID)[0], prompted.removeprefix(asked))
            if ASSISTANT in header.lower():
                self._headers, self.is_revised = _starts_of([header]), True

    def _learned_in(self, marked: Marked) -> list[str]:
        stretches = self._stretches(marked, marked.turns, sorted(marked.generations))
        return [marked.text[start:end] for start, end in stretches]

    def _missing_after(self, answer: Json, following: Json) -> tuple[str, bool]:
        """What ends a turn if the conversation goes on, or else the tokenizer's end token.

        And whether a last turn lacks it even though it ends in a special token, as a call may.
        """
        end_token = self._template.variables.get("eos_token") or ""
        with suppress(Unusable):
            last, inner = (
                "".join(self._learned_in(self._template.trial(each))).rpartition(SAID)[2].rstrip()
                for each in ([QUESTION, answer], [QUESTION, answer, following])
            )
            missing = inner.removeprefix(last)
            is_header = any(header.lstrip().startswith(missing.strip()) for header in self._headers)
            if inner.startswith(last) and self._stop.search(missing) and not is_header:
                return missing, answer is CALL or not self._stop.search(last)
        return end_token, False

    def _prompt_after(self, messages: list[Json]) -> str:
        """The part of the generation prompt that, in a finished turn, is the turn's own."""
        prompted = self._template.trial(messages, add_generation_prompt=True).text
        text, turns, *_ = self._template.trial([*messages, ANSWER])
        start = next((start for start, end, _ in turns[::-1] if SAID in text[start:end]), len(text))
        return prompted[start:] if prompted[:start] == text[:start] else ""

    def _trailer_in(self, after_content: str) -> str:
        """What follows the tokens that end a turn, such as a line feed."""
        if (token := self._special.search(after_content)) is None:
            return after_content[len(after_content.rstrip()) :] if after_content.strip() else ""
        # Some close a turn in steps, as in <|close|>message<|sep|><|end|>.
        for following in self._special.finditer(after_content, token.end()):
            between = after_content[token.end() : following.start()]
            if following[0] == self._template.variables.get("bos_token") or not _CLOSING.fullmatch(
                between
            ):
                break
            token, self.is_revised = following, self.is_revised or bool(between)
        return after_content[token.end() :]


def _starts_of(headers: list[str]) -> list[str]:
    """A turn may begin with only part of a generation prompt, such as all but its <think>."""
    starts = {each[: piece.end()] for each in headers for piece in _HEADER_PIECE.finditer(each)}
    return sorted(starts, key=len, reverse=True)


def _as_spaced_in(turn: str, prompt: str) -> str:
    """The start of `turn` that is the generation `prompt`, whatever white space each has."""
    wanted, end, at = _HEADER_PIECE.findall(prompt), 0, 0
    for piece in _HEADER_PIECE.finditer(turn):
        while at < len(wanted) and wanted[at].isspace() and not piece[0].isspace():
            at += 1
        if wanted[at : at + 1] == [piece[0]]:
            at, end = at + 1, piece.end()
        elif not piece[0].isspace():
            break
    return turn[:end]


def _places_of(turns: list[Turn], messages: list[Json], answers: list[int]) -> list[int]:
    """The message of each turn. If a template loops over copies of them, the order tells."""
    places = {id(messages[at]): at for at in answers}
    if turns and all(turn.message in places for turn in turns):
        return [places[turn.message] for turn in turns]
    if len(turns) != len(answers):
        fault = "the chat template joins or divides turns, so only all can be learned"
        raise Unusable(fault, NO_MASK)
    return answers
