"""What a store takes from the tokenizer of `--template`."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from mmbpe.errors import warn
from mmbpe.pretokenize.rules import AddedToken, SplitRules
from mmbpe.runtime.budget import RunOptions
from mmbpe.runtime.integrity import Json
from mmbpe.tokenizer.conventions import Conventions, named_ids
from mmbpe.tokenizer.loading_budget import LoadingBudget
from mmbpe.tokenizer.model import Model
from mmbpe.tokenizer.segmenters import Unigram
from mmbpe.tokenizer.token_bounds import rules_for_training
from mmbpe.tokenizer.tokenizer import TokenizerSource, as_tokenizer, model_of


def template_model(
    template: TokenizerSource,
    pattern: str | None,
    run: RunOptions,
    storage_options: Mapping[str, Any] | None,
) -> Model:
    budget, storage = LoadingBudget(run), storage_options or {}
    return model_of(as_tokenizer(template, pattern, budget, for_ids=False, storage_options=storage))


def from_template(
    model: Model, special: Sequence[str] | None, added: Sequence[str], stored: Json | None
) -> tuple[SplitRules, Json]:
    """The rules, with the `defaults` and `conventions`. `special` replace the template's own."""
    tokens = [token for token in model.rules.added_tokens if special is None or not token.special]
    tokens += [AddedToken(content, special=True) for content in special or ()]
    tokens += [AddedToken(content, special=False) for content in added]
    contents = {token.content for token in tokens}
    roles = {role: name for role, name in model.role_names().items() if name in contents}
    rules, defaults = rules_for_training(model), {"unit": model.unit, **roles}
    if isinstance(model.segmenter, Unigram):
        defaults["algorithm"] = "unigram"
    if stored and stored["defaults"]:
        # The first release knew fewer roles, and cut no words where the template cuts none.
        if stored["defaults"].items() <= defaults.items():
            defaults = stored["defaults"]
        if rules != model.rules and SplitRules.from_json(stored["rules"]).splits_like(model.rules):
            rules = model.rules
            warn(
                "The store was counted without a cut between words, so the tokens learned from it "
                "can span words, unlike the template's. To mend that, ingest with --overwrite."
            )
    conventions = _without(model, model.special_ids.keys() - contents)
    return rules.with_tokens(tokens), {"defaults": defaults, "conventions": conventions.to_json()}


def _without(model: Model, gone: set[str]) -> Conventions:
    """The model's conventions, but for those that need a token which is gone."""
    old = model.conventions
    new = replace(
        old,
        roles={role: name for role, name in model.roles.items() if name not in gone},
        extra_special_tokens=tuple(name for name in old.extra_special_tokens if name not in gone),
    )
    if needed := gone.intersection(dict(named_ids(old.post_processor))):
        _warn_of_loss("post-processor", needed)
        new = replace(new, post_processor=None)
    jinja = "".join(old.chat_templates.values())
    by_role = {name for role, name in model.roles.items() if role in jinja}
    if needed := {name for name in gone if name in jinja or name in by_role}:
        _warn_of_loss("chat template", needed)
        new = replace(new, chat_templates={})
    return new


def _warn_of_loss(what: str, needed: set[str]) -> None:
    warn(
        f"The template's {what} is left out, because it needs {', '.join(sorted(needed))}. "
        "--special replaces the template's special tokens: list those too, to keep it."
    )
