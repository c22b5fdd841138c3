"""All that decides how a conversation is written out, and which part of it is learned."""

import datetime
import json
from collections.abc import Mapping
from dataclasses import dataclass

from mmbpe.chat.conversation import GIVEN_BY_MMBPE
from mmbpe.errors import UsageError
from mmbpe.runtime.files import StrPath
from mmbpe.runtime.integrity import Json, json_checksum
from mmbpe.tokenizer.conventions import read_chat_template
from mmbpe.tokenizer.model import Model

TRAIN_ON = ("assistant", "last", "all")

_RULES_VERSION = 1  # part of every name. A cache whose ids change is renamed by `migration.revised`


@dataclass(frozen=True, kw_only=True)
class ChatSettings:
    template: str
    tools_template: str  # for conversations with tools; few tokenizers have a second one
    train_on: str
    roles: Json  # such as bos_token
    options: Json  # the user's variables for the template
    column: str | None  # the field that holds the messages, if it has no usual name
    today: str  # no part of the checksum, or a cache would last a day

    @classmethod
    def of(
        cls,
        model: Model,
        template: StrPath | None,
        train_on: str | None,
        options: Mapping[str, object] | None,
        column: str | None = None,
    ) -> "ChatSettings":
        if train_on is not None and train_on not in TRAIN_ON:
            raise UsageError(f"--train-on must be one of {', '.join(TRAIN_ON)}, not {train_on!r}.")
        if template is None:
            default = model.conventions.chat_template()
            for_tools = model.conventions.chat_template(with_tools=True)
        else:
            default = for_tools = read_chat_template(template)
        if default is None or for_tools is None:
            raise UsageError(
                "The tokenizer has no default chat template. Pass --chat-template FILE or chatml."
            )
        return cls(
            template=default,
            tools_template=for_tools,
            train_on=train_on or TRAIN_ON[0],
            roles=model.roles,
            options=_checked(options or {}),
            column=column,
            today=datetime.date.today().isoformat(),
        )

    @property
    def date(self) -> str:
        """What the template is told that today is."""
        return str(self.options.get("date", self.today))

    @property
    def checksum(self) -> str:
        settings = {**vars(self), "today": None, "options": json.dumps(self.options)}
        return json_checksum([_RULES_VERSION, settings])

    def to_json(self) -> Json:
        """For a manifest."""
        return {
            "template_checksum": json_checksum([self.template, self.tools_template]),
            "train_on": self.train_on,
            "options": self.options,
            "date": self.date if "strftime_now" in self.template + self.tools_template else None,
        }


def _checked(options: Mapping[str, object]) -> Json:
    try:
        plain: Json = json.loads(json.dumps(dict(sorted(options.items())), allow_nan=False))
    except (TypeError, ValueError, AttributeError):
        raise UsageError("chat_options must map names to values that JSON can hold.") from None
    if taken := GIVEN_BY_MMBPE.intersection(plain):
        raise UsageError(f"--chat-option cannot set {min(taken)}. Leave it out.")
    try:
        datetime.date.fromisoformat(str(plain.get("date", datetime.date.min)))
    except ValueError:
        raise UsageError(f"--chat-option date={plain['date']} is not a YYYY-MM-DD.") from None
    return plain
