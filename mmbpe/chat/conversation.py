"""From a record, in any of the shapes that chat datasets have, to the messages of a template."""

import ast
import json
import re
from typing import Any, NamedTuple

from mmbpe.chat.settings import GIVEN_BY_MMBPE
from mmbpe.corpus.account import Unusable
from mmbpe.corpus.columns import plain_name
from mmbpe.runtime.integrity import Json

ASSISTANT = "assistant"

_MESSAGE_FIELDS = ("messages", "conversations", "conversation")
_VARIABLE_FIELDS = {"tools": list, "documents": list, "chat_template_kwargs": dict}
FIELDS = (*_MESSAGE_FIELDS, "prompt", "completion", "system", *_VARIABLE_FIELDS)

_ROLES = {
    **dict.fromkeys(("assistant", "gpt", "chatgpt", "bot", "model"), ASSISTANT),
    **dict.fromkeys(("user", "human"), "user"),
    **dict.fromkeys(("tool", "observation"), "tool"),
    "system": "system",
}
_USUAL_ROLES = frozenset(_ROLES.values())
_REASONING_FIELDS = ("reasoning_content", "thinking", "reasoning")
_SURROGATE = re.compile("[\ud800-\udfff]")
_SURROGATE_ESCAPE = re.compile(r"\\u[dD][89a-fA-F]")


class Conversation(NamedTuple):
    messages: list[Json]
    variables: Json  # the record's own, such as tools
    unlearned: frozenset[int] = frozenset()  # messages that are only context, whatever their role


class ConversationParser:
    def __init__(self, column: str | None) -> None:
        self._message_fields = (plain_name(column),) if column else _MESSAGE_FIELDS
        self._takes_prompts = not column
        self.replaced = 0  # halves of surrogate pairs, which JSON can spell and text cannot hold

    def parse(self, text: str) -> Conversation:
        """Raises `Unusable` for a record that holds no conversation."""
        try:
            return self._conversation(self._loads(text.removeprefix("\ufeff")))
        except json.JSONDecodeError as error:
            raise Unusable(f"not valid JSON ({error.msg.removesuffix(' at').lower()})") from None
        except (ValueError, RecursionError):
            raise Unusable("a number is too long, or the nesting too deep") from None

    def _conversation(self, record: Any) -> Conversation:
        if isinstance(record, list):
            record = {self._message_fields[0]: record}
        if not isinstance(record, dict):
            raise Unusable("not an object or a list of messages")
        # An empty cell of a table is a field that the record does not have.
        record = {plain_name(key): item for key, item in record.items() if item not in (None, "")}
        given, context = self._messages_in(record)
        messages = [self._message(message, number) for number, message in enumerate(given, 1)]
        if not messages:
            raise Unusable("the conversation is empty")
        if isinstance(record.get("system"), str) and messages[0]["role"] != "system":
            messages.insert(0, {"role": "system", "content": record["system"]})
            context += 1
        unweighted = [at for at, message in enumerate(messages) if message.get("weight") == 0]
        unlearned = frozenset([*range(context), *unweighted])
        return Conversation(messages, self._variables_in(record), unlearned)

    def _messages_in(self, record: Json) -> tuple[list[Any], int]:
        """The messages, and how many of them are a prompt."""
        for field in self._message_fields:
            if field in record:
                return self._typed(record[field], list, f'"{field}"'), 0
        if not self._takes_prompts:
            raise Unusable(f'"{self._message_fields[0]}" is null or missing')
        if "prompt" not in record or "completion" not in record:
            raise Unusable(
                'no "messages", "conversations", or "prompt" with "completion" '
                "(--column names another list of messages)"
            )
        prompt = self._side(record, "prompt", "user")
        return prompt + self._side(record, "completion", ASSISTANT), len(prompt)

    def _side(self, record: Json, field: str, role: str) -> list[Any]:
        if isinstance(record[field], str):
            return [{"role": role, "content": record[field]}]
        return list(self._typed(record[field], list, f'"{field}"'))

    def _message(self, given: Any, number: int) -> Json:
        message: Json = given if type(given) is dict else self._typed(given, dict, "a message")
        role = message.get("role")
        is_plain = type(role) is str and type(message.get("content")) is str and len(message) == 2
        if is_plain and role in _USUAL_ROLES:
            return message
        # transformers does the same with nulls, and with the names of the reasoning.
        message = {key: value for key, value in message.items() if value is not None}
        if reasoning := [message[field] for field in _REASONING_FIELDS if field in message]:
            message = {"thinking": reasoning[0], **message, "reasoning_content": reasoning[0]}
        for theirs, ours in (("from", "role"), ("value", "content")):  # ShareGPT
            if theirs in message and ours not in message:
                message[ours] = message.pop(theirs)
        if not isinstance(role := message.get("role"), str):
            raise Unusable(f"message {number} has no role")
        if role == "function_call":
            role, message["tool_calls"] = ASSISTANT, self._calls_in(message.get("content"))
            message["content"] = ""
        message["role"] = _ROLES.get(plain_name(role), role)
        if "tool_calls" in message:
            message["tool_calls"] = self._objects(message["tool_calls"], '"tool_calls"')
        if "content" not in message and not (message.get("tool_calls") or reasoning):
            raise Unusable(f"message {number} has no content")
        if not isinstance(message.get("content", ""), str | list) and message["role"] != "tool":
            raise Unusable(f"the content of message {number} is neither text nor a list of parts")
        return message

    def _calls_in(self, value: Any) -> list[Json]:
        calls = self._typed(value, (dict, list), "a function call")
        calls = calls if isinstance(calls, list) else [calls]
        return [{"type": "function", "function": call} for call in calls]

    def _variables_in(self, record: Json) -> Json:
        variables: Json = {}
        for field, kind in _VARIABLE_FIELDS.items():
            if field in record and kind is dict:
                own = self._typed(record[field], dict, f'"{field}"')
                variables |= {key: own[key] for key in own if key not in GIVEN_BY_MMBPE}
            elif field in record:
                variables[field] = self._objects(record[field], f'"{field}"')
        return variables

    def _objects(self, value: Any, name: str) -> list[Json]:
        items = self._typed(value, list, name)
        return [self._typed(item, dict, f"an item of {name}") for item in items]

    def _typed(self, value: Any, kind: type | tuple[type, ...], name: str) -> Any:
        """A table holds a list or an object as text: JSON, or Python's spelling from pandas."""
        if isinstance(value, str):
            try:
                value = self._loads(value)
            except json.JSONDecodeError:
                value = self._loads(_literal_as_json(value))
        if not isinstance(value, kind):
            raise Unusable(f"{name} is not {'a list' if kind is list else 'an object'}")
        return value

    def _loads(self, text: str) -> Any:
        value = json.loads(text)
        if _SURROGATE_ESCAPE.search(text):
            mended, count = _SURROGATE.subn("\ufffd", json.dumps(value, ensure_ascii=False))
            self.replaced += count
            return json.loads(mended) if count else value
        return value


def _literal_as_json(text: str) -> str:
    try:
        return json.dumps(ast.literal_eval(text))
    except (ValueError, SyntaxError, TypeError, MemoryError):
        return "null"
