"""What travels with a tokenizer beside its vocabulary and its rules."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass, field, replace

from mmbpe.runtime.integrity import Json

DEFAULT_TEMPLATE = "default"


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
