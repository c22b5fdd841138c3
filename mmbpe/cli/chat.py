"""The options for conversations, which `encode`, `show` and `peek` share."""

import json
from typing import Any

import click

from mmbpe.cli import options
from mmbpe.errors import UsageError


def require_chat(chat: bool, settings: dict[str, Any]) -> None:
    if not chat and any(settings.values()):
        raise UsageError("--chat-template, --train-on and --chat-option need --chat. Add it.")


def _variables(
    _context: click.Context, option: click.Parameter, pairs: tuple[str, ...]
) -> dict[str, object]:
    options.refuse_repeated_keys(option, pairs)
    variables: dict[str, object] = {}
    for pair in pairs:
        name, equals, value = pair.partition("=")
        if not name or not equals:
            raise click.BadParameter(f"{pair!r} is not KEY=VALUE, such as enable_thinking=false.")
        try:
            variables[name] = json.loads(value.lower() if value in ("True", "False") else value)
        except ValueError:
            variables[name] = value
    return variables


chat_options = options.together(
    click.option(
        "--chat",
        is_flag=True,
        help="Read conversations, apply the chat template, and mark the tokens to learn.",
    ),
    click.option(
        "--chat-template",
        metavar="FILE|chatml",
        help="A template in Jinja for --chat. [default: the tokenizer's]",
    ),
    click.option(
        "--train-on",
        type=click.Choice(["assistant", "last", "all"]),
        help="Learn each turn of the assistant, its last one, or all tokens. [default: assistant]",
    ),
    click.option(
        "--chat-option",
        "chat_options",
        metavar="KEY=VALUE",
        multiple=True,
        callback=_variables,
        help="A variable for the template, such as reasoning_effort=high or date=2025-01-31.",
    ),
)
