"""What travels with a tokenizer beside its vocabulary and its rules.

That is its roles, its chat templates and its post-processor, which puts tokens around a text.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from typing import Any

import numpy as np

from mmbpe.errors import Error, UsageError
from mmbpe.runtime.arrays import Int32s
from mmbpe.runtime.files import StrPath, explained_os_errors, user_path
from mmbpe.runtime.integrity import Json

DEFAULT_TEMPLATE = "default"

CHATML_NAME = "chatml"
CHATML_TOKENS = ("<|im_start|>", "<|im_end|>")
# What ChatML has no place for is refused, where leaving it out would pass in silence.
CHATML = r"""
{%- if tools %}{{ raise_exception('ChatML has no place for tools.') }}{% endif %}
{%- for message in messages %}
    {%- if message['tool_calls'] %}
        {{- raise_exception('ChatML has no place for tool calls.') }}
    {%- endif %}
    {%- set turn = namespace(text=message['content'] or '') %}
    {%- if turn.text is not string %}
        {%- if turn.text | rejectattr('type', 'equalto', 'text') | list %}
            {{- raise_exception('ChatML has no place for content other than text.') }}
        {%- endif %}
        {%- set turn.text = turn.text | map(attribute='text') | join %}
    {%- endif %}
    {{- '<|im_start|>' + message['role'] + '\n' }}
    {%- if message['role'] == 'assistant' %}
        {%- generation %}{{ turn.text + '<|im_end|>' }}{% endgeneration %}
    {%- else %}
        {{- turn.text + '<|im_end|>' }}
    {%- endif %}
    {{- '\n' }}
{%- endfor %}
{%- if add_generation_prompt %}{{ '<|im_start|>assistant\n' }}{% endif %}
""".strip()

FIRST, SECOND = "$A", "$B"


@dataclass(frozen=True)
class Conventions:
    """How a model uses its tokenizer. None of it changes the ids of a text, or the fingerprint.

    Tokens stand here by their text, so all of it still holds for another vocabulary.
    """

    # Such as {"eos_token": "</s>", "image_token": "<image>"}. See also `Model.roles`.
    roles: Mapping[str, str] = field(default_factory=dict)
    extra_special_tokens: tuple[str, ...] = ()  # transformers lists these, with no role
    chat_templates: Mapping[str, str] = field(default_factory=dict)  # Jinja, by name
    post_processor: Json | None = None  # as in tokenizer.json, whatever ids it states
    settings: Json = field(default_factory=dict)  # such as model_max_length and padding_side

    def chat_template(self, *, with_tools: bool = False) -> str | None:
        """The template that transformers would choose."""
        name = "tool_use" if with_tools and "tool_use" in self.chat_templates else DEFAULT_TEMPLATE
        return self.chat_templates.get(name)

    def to_json(self) -> Json:
        return asdict(self) | {"extra_special_tokens": list(self.extra_special_tokens)}

    @classmethod
    def from_json(cls, record: Json) -> "Conventions":
        return replace(cls(**record), extra_special_tokens=tuple(record["extra_special_tokens"]))

    def with_roles(self, roles: Mapping[str, str]) -> "Conventions":
        return replace(self, roles={**self.roles, **roles})


def read_chat_template(source: StrPath) -> str:
    """What `--chat-template` names: the built-in ChatML, or a file of Jinja."""
    if source == CHATML_NAME:
        return CHATML
    if isinstance(source, str) and ("{%" in source or "{{" in source):
        raise UsageError("--chat-template takes a file or chatml. Save the template in a file.")
    path = user_path(source)
    try:
        with explained_os_errors(path):
            template = path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError:
        raise Error(f"{path} is not UTF-8. Save the chat template in that encoding.") from None
    if "messages" not in template or template.lstrip().startswith(('{"', "{\n")):
        raise Error(
            f"{path} is not a chat template. Give a file of Jinja that renders `messages`, such "
            "as a model's chat_template.jinja."
        )
    return template


def template_processor(single: Sequence[str], pair: Sequence[str] | None = None) -> Json:
    """A TemplateProcessing of tokens and `$A`, such as `["<s>", "$A"]`.

    Without `pair`, the second text is framed as the first and has the type id 1.
    """
    second = [SECOND if piece == FIRST else piece for piece in single] if pair is None else []
    first = single if pair is None else pair
    tokens = dict.fromkeys(piece for piece in (*single, *first) if piece not in (FIRST, SECOND))
    return {
        "type": "TemplateProcessing",
        "single": _pieces(single, 0),
        "pair": _pieces(first, 0) + _pieces(second, 1),
        "special_tokens": {name: {"id": name, "ids": [0], "tokens": [name]} for name in tokens},
    }


def _pieces(pieces: Sequence[str], type_id: int) -> list[Json]:
    return [
        {"Sequence": {"id": piece[1], "type_id": type_id}}
        if piece in (FIRST, SECOND)
        else {"SpecialToken": {"id": piece, "type_id": type_id}}
        for piece in pieces
    ]


def frame(processor: Json | None) -> tuple[list[str], list[str]]:
    """The tokens that go before one text, and those that go after it."""
    match processor:
        case None | {"type": "ByteLevel"}:
            return [], []
        case {"cls": [str(first), _], "sep": [str(last), _]}:  # BERT's and RoBERTa's
            return [first], [last]
        case {"processors": list(members)}:
            frames = list(map(frame, members))
            before = [name for names, _ in reversed(frames) for name in names]
            return before, [name for _, names in frames for name in names]
        case {"single": list(pieces), "special_tokens": dict(tokens)}:
            sides: list[list[str]] = [[]]
            for piece in pieces:
                if "Sequence" in piece:
                    sides.append([])
                else:
                    sides[-1] += tokens[piece["SpecialToken"]["id"]]["tokens"]
            if len(sides) == 2:
                return sides[0], sides[1]
    raise Error(
        "The tokenizer's post-processor does more than put tokens around a text, so mmbpe cannot "
        "apply it. Use to_transformers(), or add the tokens yourself."
    )


def frame_ids(processor: Json | None, ids: Mapping[str, int]) -> tuple[list[int], list[int]]:
    """`frame` as ids. A token that the vocabulary lacks has the id that the processor states."""
    stated = dict(named_ids(with_current_ids(processor, ids)))
    before, after = frame(processor)
    return [stated[name] for name in before], [stated[name] for name in after]


def framed(
    ids: Int32s, offsets: Int32s, before: list[int], after: list[int]
) -> tuple[Int32s, Int32s]:
    """The texts `ids[offsets[i]:offsets[i + 1]]`, each with these ids around it."""
    added = np.array(before + after, np.int32)
    places = np.column_stack([offsets[:-1], offsets[1:]]).repeat([len(before), len(after)], axis=1)
    grown = np.insert(ids, places.ravel(), np.tile(added, len(places)))
    return grown, offsets + np.arange(len(offsets), dtype=np.int32) * len(added)


def named_ids(part: Any) -> Iterator[tuple[str, int]]:
    """Each token that a post-processor names, with the id that it states."""
    match part:
        case [str(name), int(id_)]:
            yield name, id_
        case {"ids": list(ids), "tokens": list(names)}:
            yield from zip(names, ids, strict=False)
        case dict() | list():
            for member in part.values() if isinstance(part, dict) else part:
                yield from named_ids(member)


def with_current_ids(part: Any, ids: Mapping[str, int]) -> Any:
    """A post-processor for a vocabulary in which its tokens may have moved."""
    match part:
        case [str(name), int()] if name in ids:
            return [name, ids[name]]
        case {"ids": list(), "tokens": list(names)} if all(str(name) in ids for name in names):
            return {**part, "ids": [ids[str(name)] for name in names]}
        case dict():
            return {key: with_current_ids(value, ids) for key, value in part.items()}
        case list():
            return [with_current_ids(member, ids) for member in part]
    return part
