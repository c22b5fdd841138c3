"""The options of `train` that say how a model uses the tokenizer, and change no merge."""

import re
import shlex
from dataclasses import replace

from mmbpe.errors import UsageError
from mmbpe.runtime.integrity import Json
from mmbpe.tokenizer import post_processor
from mmbpe.tokenizer.conventions import DEFAULT_TEMPLATE
from mmbpe.tokenizer.model import Model
from mmbpe.training.settings import Settings

_LOOKS_SPECIAL = re.compile(r"<\|\w+\|>")


def with_chosen_conventions(model: Model, settings: Settings) -> Model:
    """The options take the place of what a template or a base gave."""
    chosen = model.conventions
    if settings.chat_template is not None:
        _require_tokens(model, settings.chat_template)
        chosen = replace(chosen, chat_templates={DEFAULT_TEMPLATE: settings.chat_template})
    if settings.max_length is not None:
        length = {"model_max_length": settings.max_length}
        chosen = replace(chosen, settings=chosen.settings | length)
    if settings.auto_bos or settings.auto_eos:
        chosen = replace(chosen, post_processor=_post_processor(model, settings))
    return model.with_conventions(chosen)


def _post_processor(model: Model, settings: Settings) -> Json | None:
    """The model's own if it adds the tokens already. Else what it adds stays."""
    own = model.conventions.post_processor
    before, after = post_processor.frame(own)
    first = [_role(model, "bos")] if settings.auto_bos else []
    last = [_role(model, "eos")] if settings.auto_eos else []
    first, last = first * (before[:1] != first), last * (after[-1:] != last)
    if not first and not last:
        return own
    return post_processor.template([*first, *before, post_processor.FIRST, *after, *last])


def _role(model: Model, role: str) -> str:
    if (name := model.roles.get(f"{role}_token")) is None:
        raise UsageError(f"--auto-{role} needs a token to add. Name it with --{role}-token.")
    return name


def _require_tokens(model: Model, template: str) -> None:
    reserved = {token.content for token in model.rules.added_tokens}
    if missing := sorted(set(_LOOKS_SPECIAL.findall(template)) - reserved):
        raise UsageError(
            f"The chat template writes {', '.join(missing)}, which would be cut into pieces like "
            f"any text. Add {' '.join(f'--special {shlex.quote(name)}' for name in missing)}."
        )
    for role in ("bos", "eos"):
        if f"{role}_token" in template and f"{role}_token" not in model.roles:
            raise UsageError(
                f"The chat template uses {role}_token, which is not set. Give --{role}-token."
            )
