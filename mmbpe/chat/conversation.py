"""From a record of any shape to one canonical conversation, that of transformers' docs."""

import json
import re
from typing import Any, NamedTuple

from mmbpe.chat import shapes
from mmbpe.chat.faults import NO_SHAPE, UNWANTED
from mmbpe.chat.literals import as_json, without_nulls
from mmbpe.chat.shapes import ASSISTANT, MESSAGE_FIELDS, ROLES, SHAPES, Shape
from mmbpe.corpus.account import Unusable
from mmbpe.runtime.integrity import Json

GIVEN_BY_MMBPE = frozenset({"messages", "add_generation_prompt"})

_USUAL_ROLES = frozenset(ROLES.values())
_SURROGATE = re.compile("[\ud800-\udfff]")
_SURROGATE_ESCAPE = re.compile(r"\\u[dD][89a-fA-F]")
_PRINTED_MESSAGES = re.compile(r"""\[?\s*\{\s*['"].*(role|from)['"]:.*\}\s*\]?""", re.DOTALL)


class Conversation(NamedTuple):
    """Each message has a role and a content. A call's arguments are an object."""

    messages: list[Json]
    variables: Json  # the record's own, such as tools
    unlearned: frozenset[int]  # messages that are only context, whatever their role
    shape: str
    is_plain: bool  # whether it has only roles and strings
    as_given: tuple[list[Json], Json] | None  # the first two, if calls or tools were respelled


class ConversationParser:
    def __init__(self, column: str | None) -> None:
        self._column = column and column.strip().lower()
        self.replaced = 0  # halves of surrogate pairs, which JSON can spell and text cannot hold
        self.is_revised = False  # whether it has read anything otherwise than 0.2.0 did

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
            record = {self._column or "messages": record}
        if not isinstance(record, dict):
            raise Unusable("not an object or a list of messages")
        if len(record) == 1 and not self._column and _are_plain(record.get("messages")):
            return Conversation(record["messages"], {}, frozenset(), "messages", True, None)
        # An empty cell of a table is a field that the record does not have. pandas has NaN there.
        record = {
            key.strip().lower(): item
            for key, item in record.items()
            if item not in (None, "") and item == item
        }
        if any(str(record.get(field)).lower() == "false" for field in shapes.LABEL_FIELDS):
            self.is_revised = True
            raise Unusable("its label is false", UNWANTED)
        shape, prompt, rest = self._with_column(record) if self._column else self._by_shape(record)
        if not rest:
            raise Unusable("the conversation is empty")
        system = next((field for field in shapes.SYSTEM_FIELDS if field in record), "")
        if isinstance(record.get(system), str) and (prompt or rest)[0]["role"] != "system":
            prompt = [{"role": "system", "content": record[system]}, *prompt]
            self.is_revised |= system != "system"
        given = (prompt + rest, self._variables_in(record))
        messages = [self._canonical(each, number) for number, each in enumerate(given[0], 1)]
        variables = given[1] | {
            key: list(map(_wrapped if key == "tools" else dict, without_nulls(given[1][key])))
            for key in ("tools", "documents")
            if key in record or (key == "tools" and "functions" in record)
        }
        unweighted = [at for at, message in enumerate(messages) if self._is_unweighted(message)]
        unlearned = frozenset([*range(len(prompt)), *unweighted])
        as_given = None if (messages, variables) == given else given
        is_plain = not variables and _are_plain(messages)
        return Conversation(messages, variables, unlearned, shape, is_plain, as_given)

    def _by_shape(self, record: Json) -> tuple[str, list[Json], list[Json]]:
        """The shape's name, the messages that are only a prompt, and the others."""
        if field := next((field for field in MESSAGE_FIELDS if field in record), None):
            messages = self._messages(self._typed(record[field], list, f'"{field}"'))
            answer = next((each for each in ("completion", "response") if each in record), None)
            if not messages or messages[-1]["role"] == ASSISTANT:
                return field, [], messages
            if answer:
                self.is_revised = True
                return f"{field} and {answer}", messages, self._side(record, answer, ASSISTANT)
            if "chosen" not in record:
                return field, [], messages
            self.is_revised = True
        for shape in SHAPES if field is None else ():
            if shape.answer in record and shape.question in record:
                self.is_revised |= shape is not SHAPES[0]
                history, prompt = self._history(record), self._question(record, shape)
                answer_side = self._side(record, shape.answer, ASSISTANT)
                if history:  # whose answers are learned too
                    return shape.name, [], history + prompt + answer_side
                return shape.name, prompt, answer_side
        if "chosen" in record:
            raise Unusable("it is a preference record (pass --column chosen)", NO_SHAPE)
        raise Unusable(
            'no "messages", "conversations", or question with its answer, such as "prompt" with '
            '"completion" (--column names the messages or the answer)',
            NO_SHAPE,
        )

    def _with_column(self, record: Json) -> tuple[str, list[Json], list[Json]]:
        """The column holds a whole conversation, or else the answer to the record's prompt."""
        if (column := self._column or "") not in record:
            raise Unusable(f'"{column}" is null or missing', NO_SHAPE)
        own = self._side(record, column, ASSISTANT, may_be_whole=True)
        if not own or column in MESSAGE_FIELDS or any(each["role"] == "user" for each in own):
            return column, [], own
        self.is_revised = True
        for shape in SHAPES:
            if shape.question in record and shape.question != column:
                prompt = self._history(record) + self._question(record, shape)
                return f"{shape.question} and {column}", prompt, own
        for field in MESSAGE_FIELDS:
            prompt = self._messages(self._typed(record.get(field, []), list, f'"{field}"'))
            if prompt and prompt[-1]["role"] != ASSISTANT:
                return f"{field} and {column}", prompt, own
        raise Unusable(f'"{column}" holds only an answer, and there is no "prompt"', NO_SHAPE)

    def _question(self, record: Json, shape: Shape) -> list[Json]:
        details = [str(record[field]) for field in shape.details if field in record]
        if details and isinstance(record[shape.question], str):
            return [{"role": "user", "content": "\n".join([record[shape.question], *details])}]
        return self._side(record, shape.question, "user")

    def _history(self, record: Json) -> list[Json]:
        history = self._typed(record.get("history", []), list, '"history"')
        self.is_revised |= bool(history)
        return self._messages(history)

    def _side(self, record: Json, field: str, role: str, may_be_whole: bool = False) -> list[Json]:
        """Text, a message or a list of them. An answer may well be text that prints a dialogue."""
        value = record[field]
        if isinstance(value, str) and _PRINTED_MESSAGES.fullmatch(value):
            try:
                messages = self._messages(self._typed(value, (list, dict), field))
            except Unusable:
                if field in MESSAGE_FIELDS:
                    raise
            else:
                if may_be_whole or role == "user" or messages[0]["role"] == ASSISTANT:
                    self.is_revised |= not may_be_whole
                    return messages
        if type(value) in (str, int, float) and field not in MESSAGE_FIELDS:
            self.is_revised |= type(value) is not str
            return [{"role": role, "content": str(value)}]
        return self._messages(self._typed(value, (list, dict), f'"{field}"'))

    def _messages(self, items: list[Any] | Json) -> list[Json]:
        messages: list[Json] = []
        for item in items if isinstance(items, list) else [items]:
            if type(item) is dict and item.keys() == {"human", ASSISTANT}:
                item = [item["human"], item[ASSISTANT]]
            if type(item) is list and len(item) == 2:  # a question and its answer
                self.is_revised = True
                pair = zip(("user", ASSISTANT), item, strict=True)
                messages += [{"role": role, "content": text} for role, text in pair]
                continue
            message = self._message(self._typed(item, dict, "a message"), len(messages) + 1)
            if _is_call(item) and messages and messages[-1]["role"] == ASSISTANT:
                calls = messages[-1].get("tool_calls", []) + message["tool_calls"]  # one turn
                message, self.is_revised = message | messages.pop() | {"tool_calls": calls}, True
            messages.append(message)
        return messages

    def _message(self, given: Json, number: int) -> Json:
        # transformers does the same with nulls, and with the names of the reasoning.
        message = {key: value for key, value in given.items() if value is not None}
        for theirs, ours in (("from", "role"), ("value", "content")):  # ShareGPT
            if theirs in message and ours not in message:
                message[ours] = message.pop(theirs)
        if not isinstance(role := message.get("role"), str):
            raise Unusable(f"message {number} has no role")
        self.is_revised |= role in ("function", "tool_response", "tool_call")
        if role in shapes.CALL_ROLES:
            role, message["tool_calls"] = ASSISTANT, self._calls_in(message.get("content"))
            message["content"] = ""
        elif "function_call" in message and not message.get("tool_calls"):
            message["tool_calls"] = self._calls_in(message.pop("function_call"))
            self.is_revised = True
        message["role"] = ROLES.get(role.strip().lower(), role)
        if "tool_calls" in message:
            message["tool_calls"] = self._objects(message["tool_calls"], '"tool_calls"')
        content = message.get("content")
        if isinstance(content, list) and (message["role"] != "tool" or all(map(_is_part, content))):
            self._read_parts(message)
        if reasoning := [message[field] for field in shapes.REASONING_FIELDS if field in message]:
            message = {"thinking": reasoning[0], **message, "reasoning_content": reasoning[0]}
        return message

    def _read_parts(self, message: Json) -> None:
        """Text gets one spelling, and reasoning and calls go to their own keys."""
        parts = []
        for part in without_nulls(message["content"]):
            part = part if isinstance(part, dict) else {"text": part}
            kind, value = part.get("type", "text"), part.get("text", part.get("value"))
            self.is_revised |= "value" in part or kind in ("reasoning", "tool_call")
            if kind == "tool_call":
                message["tool_calls"] = message.get("tool_calls", []) + self._calls_in(value)
            elif kind not in (*shapes.TEXT_PARTS, "reasoning"):
                parts.append(part)
            elif not isinstance(value, str):
                raise Unusable(f'a part of the type "{kind}" has no text')
            elif kind == "reasoning":
                message["reasoning_content"] = str(message.get("reasoning_content", "")) + value
            else:
                parts.append({"type": "text", "text": value})
        message["content"] = parts or ""

    def _canonical(self, message: Json, number: int) -> Json:
        content, calls = message.get("content"), message.get("tool_calls")
        if content is None and not (calls or "reasoning_content" in message):
            raise Unusable(f"message {number} has no content")
        if not isinstance(content, str | list | None) and message["role"] != "tool":
            raise Unusable(f"the content of message {number} is neither text nor a list of parts")
        message = {**message, "content": "" if content is None else without_nulls(content)}
        message.pop("tool_calls", None)  # some templates take an empty list for a call
        if calls:
            message["tool_calls"] = [self._call(each, number) for each in without_nulls(calls)]
        return message

    def _call(self, call: Json, number: int) -> Json:
        call = _wrapped(call)
        was_revised, self.is_revised = self.is_revised, True  # if it is refused
        function = call.get("function")
        if not isinstance(function, dict) or not isinstance(function.get("name"), str):
            raise Unusable(f"a call in message {number} has no name")
        given = function.get("arguments", function.get("parameters")) or {}
        arguments = self._typed(given, dict, f'"arguments" in message {number}')
        self.is_revised = was_revised
        return {**call, "function": {**function, "arguments": arguments}}

    def _is_unweighted(self, message: Json) -> bool:
        marks = [field for field in shapes.WEIGHT_FIELDS if message.get(field) == 0]
        self.is_revised |= message["role"] == ASSISTANT and marks[:1] not in ([], ["weight"])
        return bool(marks)

    def _calls_in(self, value: Any) -> list[Json]:
        calls = self._typed(value, (dict, list), "a function call")
        calls = self._objects(calls if isinstance(calls, list) else [calls], "a function call")
        return list(map(_wrapped, calls))

    def _variables_in(self, record: Json) -> Json:
        variables: Json = {}
        if "functions" in record and "tools" not in record:
            record, self.is_revised = {**record, "tools": record["functions"]}, True
        for field, kind in shapes.VARIABLE_FIELDS.items():
            if field in record and kind is dict:
                own = without_nulls(self._typed(record[field], dict, f'"{field}"'))
                variables |= {key: own[key] for key in own if key not in GIVEN_BY_MMBPE}
            elif field in record:
                variables[field] = self._objects(record[field], f'"{field}"')
        return variables

    def _objects(self, value: Any, name: str) -> list[Json]:
        items = self._typed(value, list, name)
        return [self._typed(item, dict, f"an item of {name}") for item in items]

    def _typed(self, value: Any, kind: type | tuple[type, ...], name: str) -> Any:
        """A table may hold a list or an object as text."""
        if isinstance(value, str):
            try:
                value = self._loads(value)
            except json.JSONDecodeError:
                value = self._loads(as_json(value))
        if not isinstance(value, kind):
            raise Unusable(f"{name} is not {'an object' if kind is dict else 'a list'}")
        return value

    def _loads(self, text: str) -> Any:
        value = json.loads(text)
        if _SURROGATE_ESCAPE.search(text):
            mended, count = _SURROGATE.subn("\ufffd", json.dumps(value, ensure_ascii=False))
            self.replaced += count
            return json.loads(mended) if count else value
        return value


def _are_plain(messages: Any) -> bool:
    """Whether they are canonical already, as most are."""
    try:
        for message in messages:
            if len(message) != 2 or message["role"] not in _USUAL_ROLES:
                return False
            if type(message["content"]) is not str:
                return False
    except (TypeError, KeyError):
        return False
    return type(messages) is list and bool(messages)


def _is_call(item: Any) -> bool:
    return type(item) is dict and (item.get("role") or item.get("from")) in shapes.CALL_ROLES


def _is_part(item: Any) -> bool:
    """A tool's result may be any list."""
    return isinstance(item, dict) and item.get("type") in shapes.TEXT_PARTS


def _wrapped(item: Json) -> Json:
    """A tool or a call, which some datasets give without its wrapper."""
    if isinstance(item.get("function"), dict) or item.get("type", "function") != "function":
        return item
    own = {key: item[key] for key in item if key not in ("type", "id")}
    return {key: item[key] for key in item if key == "id"} | {"type": "function", "function": own}
