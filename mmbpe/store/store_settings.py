"""The settings that a store is made with, and has to keep."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

from mmbpe.errors import UsageError
from mmbpe.pretokenize.rules import AddedToken, SplitRules
from mmbpe.runtime.files import StrPath
from mmbpe.runtime.integrity import Json
from mmbpe.runtime.run_options import strings

if TYPE_CHECKING:
    from mmbpe.tokenizer.tokenizer import Tokenizer

_DEFAULT_PATTERN = "cl100k"
_DEFAULT_SPECIAL = ("<|endoftext|>",)


def rules_and_defaults(
    pattern: str | Sequence[str] | None,
    template: "Tokenizer | StrPath | None",
    special: str | Sequence[str] | None,
    added: str | Sequence[str],
) -> tuple[SplitRules, Json]:
    """How the store splits, and the options of `train` that a template gives other defaults."""
    if template is None:
        special = _DEFAULT_SPECIAL if special is None else special
        chosen = _DEFAULT_PATTERN if pattern is None else pattern
        return SplitRules.from_pattern(chosen, strings(special), strings(added)), {}
    from mmbpe.tokenizer.tokenizer import as_tokenizer, model_of

    if pattern is not None and not isinstance(pattern, str):
        raise UsageError("With --template, one --pattern may name the rules of a file without any.")
    model = model_of(as_tokenizer(template, pattern))
    tokens = [token for token in model.rules.added_tokens if special is None or not token.special]
    tokens += [AddedToken(content, special=True) for content in strings(special or ())]
    tokens += [AddedToken(content, special=False) for content in strings(added)]
    contents = {token.content for token in tokens}
    roles = {role: name for role, name in model.role_names().items() if name in contents}
    return model.rules.with_tokens(tokens), {"unit": model.unit, **roles}


def first_difference(stored: Json, given: Json) -> str | None:
    """The first setting that differs, for a message."""
    old, new = SplitRules.from_json(stored["rules"]), SplitRules.from_json(given["rules"])
    if not old.splits_like(new):
        return f"its pattern is {old.describe()}, not {new.describe()}"
    if old != new:
        tokens = [[token.content for token in rules.added_tokens] for rules in (old, new)]
        return f"its special and added tokens are {tokens[0]}, not {tokens[1]}"
    if stored["defaults"] != given["defaults"]:
        return f"its template gave {stored['defaults']}, not {given['defaults']}"
    for name in {**stored["reading"], **given["reading"]}:
        was, now = stored["reading"].get(name), given["reading"].get(name)
        if was != now:
            return f"its --{name.replace('_', '-')} is {was!r}, not {now!r}"
    return None
