"""The shapes that the records of chat datasets have, and their names for things."""

from typing import NamedTuple

ASSISTANT = "assistant"


class Shape(NamedTuple):
    """A question and its answer, each in a field of its own."""

    name: str
    question: str
    answer: str
    details: tuple[str, ...] = ("input", "context")  # each follows the question on a new line


# A record is a list of messages, in one of these fields, or else has the first shape that fits.
MESSAGE_FIELDS = ("messages", "conversations", "conversation")
SHAPES = (
    Shape("prompt and completion", "prompt", "completion", ()),
    Shape("Alpaca", "instruction", "output"),
    Shape("Dolly", "instruction", "response"),
    Shape("prompt and response", "prompt", "response", ()),
    Shape("query and response", "query", "response"),
    Shape("question and response", "question", "response"),
    Shape("question and answer", "question", "answer"),
    Shape("input and output", "input", "output", ("context",)),
)

SYSTEM_FIELDS = ("system", "system_prompt")
LABEL_FIELDS = ("label", "kto_tag")  # false for an answer that is not to be learned
VARIABLE_FIELDS = {"tools": list, "documents": list, "chat_template_kwargs": dict}

# These are part of a cache's name, so a new field goes among the others.
NAMED_FIELDS = (*MESSAGE_FIELDS, "prompt", "completion", "system", *VARIABLE_FIELDS)
OTHER_FIELDS = tuple(
    sorted(
        {
            field for shape in SHAPES for field in (shape.question, shape.answer, *shape.details)
        }.union(SYSTEM_FIELDS, LABEL_FIELDS, ("history", "functions", "chosen")).difference(
            NAMED_FIELDS
        )
    )
)

# Of a message:
ROLES = {
    **dict.fromkeys(("assistant", "gpt", "chatgpt", "bot", "model"), ASSISTANT),
    **dict.fromkeys(("user", "human"), "user"),
    **dict.fromkeys(("tool", "observation", "function", "tool_response"), "tool"),
    "system": "system",
}
CALL_ROLES = ("function_call", "tool_call")  # whose content is a call
REASONING_FIELDS = ("reasoning_content", "thinking", "reasoning")
WEIGHT_FIELDS = ("weight", "loss", "loss_weight", "loss_scale", "train")  # 0 or false: not learned
TEXT_PARTS = ("text", "input_text", "output_text")
