"""The settings that a store is made with, and has to keep."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from mmbpe.errors import Error, UsageError
from mmbpe.keywords import strings
from mmbpe.pretokenize.rules import SENTENCEPIECE_START, SplitRules, contrasted
from mmbpe.runtime.budget import RunOptions
from mmbpe.runtime.integrity import Json
from mmbpe.runtime.sizes import format_size
from mmbpe.store.contents import read_manifest
from mmbpe.tokenizer.token_names import BYTE_NAMES, FALLBACK_NAMES

if TYPE_CHECKING:
    from mmbpe.tokenizer.tokenizer import TokenizerSource

_DEFAULT_PATTERN = "cl100k"
_DEFAULT_SPECIAL = ("<|endoftext|>",)


def stored_settings(folder: Path) -> Json | None:
    """Those of the store in `folder`, if it has any. The writer reports what is wrong with it."""
    try:
        settings: Json = read_manifest(folder)["settings"]
    except (Error, OSError):
        return None
    return settings


def rules_and_settings(
    pattern: str | Sequence[str] | None,
    template: "TokenizerSource | None",
    special: str | Sequence[str] | None,
    added: str | Sequence[str],
    stored: Json | None,
    run: RunOptions,
    storage_options: Mapping[str, Any] | None,
) -> tuple[SplitRules, Json]:
    """How the store splits, and its settings but for reading. `stored` are those it has so far.

    A template gives other `defaults` to options of `train`, and `conventions` to its result.
    """
    if template is None:
        special = _DEFAULT_SPECIAL if special is None else special
        chosen = _DEFAULT_PATTERN if pattern is None else pattern
        rules = SplitRules.from_pattern(chosen, strings(special), strings(added))
        is_by_characters = rules.normalizers == SENTENCEPIECE_START
        settings: Json = {"defaults": {"unit": "unicode"} if is_by_characters else {}}
    elif pattern is not None and not isinstance(pattern, str):
        raise UsageError("With --template, one --pattern may name the rules of a file without any.")
    else:
        from mmbpe.store.template import from_template, template_model

        new_special = None if special is None else strings(special)
        model = template_model(template, pattern, run, storage_options)
        rules, settings = from_template(model, new_special, strings(added), stored)
    if stored is None:
        _refuse_names_of_bytes(rules, settings["defaults"].get("unit", "byte"))
    return rules, {"rules": rules.to_json(), **settings}


def _refuse_names_of_bytes(rules: SplitRules, unit: str) -> None:
    """`train` would, but only after the whole corpus was counted with them cut out."""
    names = set(BYTE_NAMES if unit == "byte" else FALLBACK_NAMES)
    for token in rules.added_tokens:
        if token.content in names:
            raise UsageError(
                f"{token.content!r} cannot be a special or added token, because the alphabet has "
                "a token of that name, for a byte. Choose a longer one."
            )


def first_difference(stored: Json, given: Json) -> str | None:
    """The first setting that differs, for a message."""
    old, new = SplitRules.from_json(stored["rules"]), SplitRules.from_json(given["rules"])
    if not old.splits_like(new):
        return "its pattern is {}, not {}".format(*contrasted(old, new))
    if old != new:
        tokens = [[token.content for token in rules.added_tokens] for rules in (old, new)]
        return f"its special and added tokens are {tokens[0]}, not {tokens[1]}"
    if stored["defaults"] != given["defaults"]:
        return "its template gave other defaults to `train`"
    for name, value in stored.get("conventions", {}).items():
        if given["conventions"][name] != value:
            return f"its template differed in its {name.replace('_', ' ')}"
    for name in {**stored["reading"], **given["reading"]}:
        was, now = stored["reading"].get(name), given["reading"].get(name)
        if was != now:
            option = name.replace("_", "-")
            return f"its --{option} is {_spelled(name, was)}, not {_spelled(name, now)}"
    return None


def _spelled(option: str, value: Any) -> str:
    """As a user gives it."""
    if not value or value is True:
        return "given" if value else "left out"
    if option == "max_bytes":
        return format_size(value)
    if isinstance(value, list):
        return "/".join(map(str, value)) if option == "shard" else " ".join(map(repr, value))
    return repr(value)
