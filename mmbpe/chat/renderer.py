"""From a record to its text, and the stretches of it that are learned. It runs in `process.py`."""

import json
from collections.abc import Sequence
from functools import cached_property, lru_cache
from typing import Any, TypeAlias

from mmbpe.chat import faults
from mmbpe.chat.check import THINK_END, Check
from mmbpe.chat.conversation import Conversation, ConversationParser
from mmbpe.chat.forms import BLANK, Form, SealedTemplate
from mmbpe.chat.marks import Bounds
from mmbpe.chat.shapes import ASSISTANT
from mmbpe.chat.special_tokens import ESCAPE, TypedTokens, pattern_of
from mmbpe.chat.template import ChatTemplate
from mmbpe.chat.turns import TurnFinder
from mmbpe.corpus.account import Unusable
from mmbpe.errors import Error
from mmbpe.runtime.integrity import Json

_LONGEST_FORM = 64  # messages

_Written: TypeAlias = tuple[str, list[Bounds], tuple[str, ...]]  # as in `Rendered`


class Renderer:
    """Making one refuses a template that gives no mask."""

    def __init__(self, settings: Json, special: list[str], barred: list[str]) -> None:
        """`settings` are those of `ChatSettings`. In a record, `barred` tokens stay text."""
        self._settings, self._special = settings, pattern_of(special)
        self._typed, self._allows_special = TypedTokens(barred), len(barred) < len(special)
        self._parser = ConversationParser(settings["column"])
        self._writer = lru_cache(maxsize=16)(self._new_writer)
        self._is_revised = False
        self.sample = self._writer(False, "{}").template.sample()

    def __call__(self, record: str) -> tuple[tuple[Any, ...], int, bool]:
        """The fields of a `Rendered` or of an `Unusable`, how many characters were replaced, and
        whether 0.2.0 made something else of the record."""
        parser = self._parser
        parser.replaced, parser.is_revised, self._is_revised = 0, False, False
        outcome: tuple[Any, ...]
        try:
            outcome = self._render(parser.parse(record))
            self._is_revised |= parser.is_revised
        except Unusable as fault:
            outcome = str(fault), fault.reason
            self._is_revised |= parser.is_revised or fault.reason in faults.OF_THE_CHECK
        return outcome, parser.replaced, self._is_revised

    def _render(self, conversation: Conversation) -> tuple[Any, ...]:
        messages, variables, unlearned, shape, is_plain, _ = conversation
        # A record's switches, such as enable_thinking, may change how a turn begins.
        switches = variables and {key: own for key, own in variables.items() if type(own) is bool}
        writer = self._writer("tools" in variables, json.dumps(switches) if switches else "{}")
        answers = [at for at, message in enumerate(messages) if message["role"] == ASSISTANT]
        wanted = tuple([at for at in answers if at not in unlearned] if unlearned else answers)
        if not wanted and not writer.learns_all:
            if answers and answers[-1] == len(messages) - 1:
                raise Unusable("each of its answers is marked not to be learned", faults.UNWANTED)
            raise Unusable("it has no message of the assistant to learn", faults.NO_ANSWER)
        wanted = wanted[-1:] if self._settings["train_on"] == "last" else wanted
        filled = self._by_form(writer, messages, wanted) if is_plain else None
        text, learned, left_out = filled or self._by_template(writer, conversation, wanted)
        self._is_revised |= writer.is_revised()
        may_hold = self._allows_special or (not filled and ESCAPE in text)
        typed = json.dumps(conversation[:2], ensure_ascii=False) if may_hold else ""
        return text, learned, left_out, typed, shape

    def _by_form(
        self, writer: "_Writer", messages: list[Json], wanted: tuple[int, ...]
    ) -> _Written | None:
        if form := writer.form(tuple([message["role"] for message in messages]), wanted):
            texts = [message["content"] for message in messages]
            whole = "\0".join(texts)
            is_odd = THINK_END in whole or not all(texts) or any(map(str.isspace, texts))
            if not (is_odd or self._typed.first_in(whole)):
                return *form.filled(texts), ()
        return None

    def _by_template(
        self, writer: "_Writer", conversation: Conversation, wanted: tuple[int, ...]
    ) -> _Written:
        messages, variables, *_, as_given = conversation
        try:
            text, learned, left_out = self._checked(writer, messages, variables, wanted)
        except Unusable as fault:
            if (filled := _filled_in(messages)) == messages:
                raise
            try:
                text, learned, left_out = self._checked(writer, filled, variables, wanted)
            except Unusable as later:
                raise (later if fault.reason == faults.REJECTED else fault) from None
            self._is_revised = True
        if not self._is_revised and (as_given or any("tool_calls" in each for each in messages)):
            former = writer.unspelled(*as_given or (messages, variables))
            self._is_revised = former != text.replace(ESCAPE, "")
        return text, learned, left_out

    def _checked(
        self, writer: "_Writer", messages: list[Json], variables: Json, wanted: tuple[int, ...]
    ) -> _Written:
        for message in messages:
            if type(message["content"]) is list:
                self._typed.refuse_if_joined(message["content"])
        typed = self._typed.first_in_messages(messages) or self._typed.first_in(variables or None)
        if typed:
            as_typed, _ = writer.render(messages, variables, wanted)
            messages, variables = self._typed.escaped([messages, variables])
        text, learned = writer.render(messages, variables, wanted)
        if typed and text.replace(ESCAPE, "") != as_typed:
            raise Unusable(
                f"it holds the special token {typed}, on which the chat template acts "
                "(--allow-special lets it)"
            )
        left_out = writer.check(messages, variables, wanted, text, learned)
        writer.require_stops(text, learned)
        return text, learned, tuple(left_out)

    def _new_writer(self, has_tools: bool, switches: str) -> "_Writer":
        settings = self._settings
        source = settings["tools_template" if has_tools else "template"]
        variables = {**settings["roles"], **settings["options"], **json.loads(switches)}
        template = ChatTemplate(source, variables, settings["date"])
        learns_all = settings["train_on"] == "all"
        try:
            return _Writer(template, TurnFinder(template, self._special), learns_all)
        except Error:
            if not learns_all:
                raise
        return _Writer(ChatTemplate(source, variables, settings["date"]), None, learns_all)


class _Writer:
    """One template with its switches."""

    def __init__(self, template: ChatTemplate, turns: TurnFinder | None, learns_all: bool) -> None:
        self.template, self._turns, self.learns_all = template, turns, learns_all
        self.check = Check(template.source, self.render, has_mask=not learns_all)
        self.form = lru_cache(maxsize=256)(self._new_form)

    def render(
        self, messages: list[Json], variables: Json, wanted: Sequence[int]
    ) -> tuple[str, list[Bounds]]:
        spelled = list(map(self.template.spelled, messages))
        marked, turns = self.template.render(spelled, variables), self._turns
        if not (text := marked.text):
            raise Unusable("the chat template writes nothing for it", faults.REJECTED)
        if self.learns_all:
            wanted = [at for at, message in enumerate(messages) if message["role"] == ASSISTANT]
        learned = turns.learned(marked, spelled, wanted) if turns else []
        if turns and learned and wanted and wanted[-1] == len(messages) - 1:
            text = turns.with_stop(text, learned, messages[-1])
        return text, [(0, len(text))] if self.learns_all else learned

    def _new_form(self, roles: tuple[str, ...], wanted: tuple[int, ...]) -> Form | None:
        """If the template only writes the texts, one check holds for all that have these roles."""
        messages = [{"role": role, "content": f"Zq7m{at}t"} for at, role in enumerate(roles)]
        if len(roles) > _LONGEST_FORM or (sealed := self._sealed.render(messages)) is None:
            return None
        try:
            text, learned = self.render(messages, {}, wanted)
            self.check(messages, {}, wanted, text, learned)
            self.require_stops(text, learned)
            marked = self.template.render(messages, {})
        except Unusable:
            return None
        is_unsure = self._turns and self._turns.may_take_for_header(marked, BLANK)
        return None if is_unsure or sealed.lower() != text.lower() else Form(sealed, learned)

    @cached_property
    def _sealed(self) -> SealedTemplate:
        return SealedTemplate(self.template.source, self.template.variables, self.template.date)

    def require_stops(self, text: str, learned: list[Bounds]) -> None:
        for _, end in () if self.learns_all else learned:
            if self._turns and not self._turns.stops(text, end):
                raise Unusable(
                    "the chat template ends an answer with no special token, so a model would not "
                    "learn to stop (write one there in a copy for --chat-template)",
                    faults.NO_STOP,
                )

    def is_revised(self) -> bool:
        return self._turns is not None and self._turns.is_revised

    def unspelled(self, messages: list[Json], variables: Json) -> str | None:
        """The text with calls and tools as the record gives them, which is what 0.2.0 stored."""
        try:
            messages = [self.template.spelled(each, with_calls=False) for each in messages]
            return self.template.render(messages, variables).text
        except Unusable:
            return None


def _filled_in(messages: list[Json]) -> list[Json]:
    """For a template that insists on more than a record need have: calls with ids of nine
    characters, results as text with their call's id and name, and no role of developer."""
    filled: list[Json] = []
    calls: list[tuple[Any, Json]] = []  # that have no result yet, each after its own id
    for at, message in enumerate(messages):
        message = dict(message)
        if message["role"] == "developer":
            message["role"] = "system"
        elif given := message.get("tool_calls"):
            renamed = [{**call, "id": f"c{at:05}{n:03}"} for n, call in enumerate(given)]
            calls = [(call.get("id"), new) for call, new in zip(given, renamed, strict=True)]
            message["tool_calls"] = renamed
        elif message["role"] == "tool" and calls:
            own = message.get("tool_call_id")
            _, call = calls.pop(next((n for n, each in enumerate(calls) if each[0] == own), 0))
            message = {"name": call["function"]["name"], **message, "tool_call_id": call["id"]}
            if not isinstance(message["content"], str):
                message["content"] = json.dumps(message["content"], ensure_ascii=False)
        filled.append(message)
    return filled
