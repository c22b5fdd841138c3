"""From a conversation to its text, and the stretches of it that are learned."""

import json
import re
from functools import lru_cache
from typing import Any, NamedTuple

from mmbpe.chat.conversation import ASSISTANT, Conversation
from mmbpe.chat.limits import OverLimit
from mmbpe.chat.marks import Bounds, Marked
from mmbpe.chat.settings import ChatSettings
from mmbpe.chat.special_tokens import ESCAPE, TypedTokens, pattern_of
from mmbpe.chat.template import TOOL_CALLS, TOOLS, ChatTemplate, in_parts
from mmbpe.chat.turns import TurnFinder
from mmbpe.corpus.account import Unusable
from mmbpe.errors import Error, warn
from mmbpe.runtime.integrity import Json
from mmbpe.tokenizer.encoder import AllowSpecial
from mmbpe.tokenizer.model import Model

_TEXT_PARTS = ("text", "input_text", "output_text")
_LOOKS_SPECIAL = re.compile(r"<[|｜][^<>\s]+>|<(?:start|end)_of_turn>")


class Rendered(NamedTuple):
    text: str  # with `ESCAPE` inside each special token that is to stay text
    learned: list[Bounds]  # in order
    left_out: list[str]  # what the conversation has and the template never writes


class Renderer:
    """For one thread. Making one refuses a template that gives no mask."""

    def __init__(self, settings: ChatSettings, model: Model, allow_special: AllowSpecial) -> None:
        self._settings, self._model = settings, model
        self._special = pattern_of(model.special_ids)
        allowed = model.special_ids if allow_special is True else allow_special or ()
        self._typed = TypedTokens(token for token in model.special_ids if token not in allowed)
        self._template = lru_cache(maxsize=16)(self._new_template)
        try:
            self._sample = self._template(False, "{}")[0].sample()
        except OverLimit as excess:
            raise Error(
                f"The chat template {excess} on a trial of two messages. Mend it."
            ) from None

    def warn_of_missing_tokens(self) -> None:
        written = dict.fromkeys(_LOOKS_SPECIAL.findall(self._sample))
        if missing := [token for token in written if token not in self._model.ids]:
            warn(
                f"The chat template writes {', '.join(missing)}, for which the tokenizer has no "
                "token, so each is spelled out as text. Check that the two belong together."
            )

    def render(self, conversation: Conversation, size: int) -> Rendered:
        """Raises `Unusable` for a bad record, and `OverLimit`. `size` is the record's."""
        messages, variables, unlearned = conversation
        has_tools = "tools" in variables
        # A record's switches, such as enable_thinking, may change how a turn begins.
        switches = {name: value for name, value in variables.items() if type(value) is bool}
        template, turns = self._template(has_tools, json.dumps(switches) if switches else "{}")
        messages = [
            self._with_text(message, template) if type(message.get("content")) is list else message
            for message in messages
        ]
        if template.takes_only_parts:
            messages = list(map(in_parts, messages))
        if typed := self._typed.first_in_messages(messages) or self._typed.first_in(variables):
            as_typed = template.render(messages, variables, size)
            messages, variables = self._typed.escaped([messages, variables])
            marked = template.render(messages, variables, size)
            if marked.text.replace(ESCAPE, "") != as_typed.text:
                raise Unusable(
                    f"it holds the special token {typed}, on which the chat template acts "
                    "(--allow-special lets it)"
                )
        else:
            marked = template.render(messages, variables, size)
        learned = self._learned(turns, marked, messages, unlearned)
        held = {message["role"] for message in messages} - {"user", ASSISTANT}
        held.update([TOOL_CALLS] * any(message.get("tool_calls") for message in messages))
        held.update([TOOLS] * bool(variables.get("tools")))
        return Rendered(marked.text, learned, [*filter(template.leaves_out, held)])

    def _learned(
        self,
        turns: TurnFinder | None,
        marked: Marked,
        messages: list[Json],
        unlearned: frozenset[int],
    ) -> list[Bounds]:
        if not marked.text:
            raise Unusable("the chat template writes nothing for it")
        if turns is None:
            return [(0, len(marked.text))]
        answers = (at for at, message in enumerate(messages) if message["role"] == ASSISTANT)
        wanted = [at for at in answers if at not in unlearned]
        if not wanted:
            raise Unusable("it has no message of the assistant to learn")
        wanted = wanted[-1:] if self._settings.train_on == "last" else wanted
        if learned := turns.learned(marked, messages, wanted):
            return learned
        raise Unusable("the chat template writes nothing to learn for it")

    def _with_text(self, message: Json, template: ChatTemplate) -> Json:
        """A message with content parts, in a form of which the template loses nothing."""
        texts = list(map(_text_of, message["content"]))
        joined = "".join(filter(None, texts))
        if not template.takes_parts(message["role"]):
            if None not in texts:
                return {**message, "content": joined}
            if message["role"] != "tool":  # whose result may be any list
                raise Unusable("it has a part that is not text, and the chat template takes none")
            return message
        apart = "".join(self._typed.escaped(text.strip()) for text in filter(None, texts))
        if token := self._typed.first_in(apart.replace(ESCAPE, "\0")):
            raise Unusable(f"its parts join into the special token {token}")
        parts = [
            part if text is None or _is_usual(part) else {"type": "text", "text": text}
            for part, text in zip(message["content"], texts, strict=True)
        ]
        return {**message, "content": parts}

    def _new_template(
        self, has_tools: bool, switches: str
    ) -> tuple[ChatTemplate, TurnFinder | None]:
        settings = self._settings
        source = settings.tools_template if has_tools else settings.template
        variables = {**settings.roles, **settings.options, **json.loads(switches)}
        template = ChatTemplate(source, variables, settings.date)
        return template, None if settings.train_on == "all" else TurnFinder(template, self._special)


def left_out_warning(what: str, name: str) -> str:
    what = what if what in (TOOLS, TOOL_CALLS) else f'messages of the role "{what[:40]}"'
    return f"{name} has {what}, which the chat template leaves out. Another one may write them."


def _text_of(part: Any) -> str | None:
    if isinstance(part, dict) and part.get("type", "text") in _TEXT_PARTS:
        part = part.get("text")
    return part if isinstance(part, str) else None


def _is_usual(part: Any) -> bool:
    return isinstance(part, dict) and part.get("type") == "text"
