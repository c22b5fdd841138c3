"""The tokenizer that training starts from: its special tokens and alphabet, or a base to extend."""

from mmbpe.errors import UsageError
from mmbpe.pretokenize.rules import AddedToken, SplitRules
from mmbpe.pretokenize.wording import contrasted
from mmbpe.tokenizer.chat_templates import CHATML, CHATML_TOKENS
from mmbpe.tokenizer.extension import base_for_extension
from mmbpe.tokenizer.model import Model
from mmbpe.tokenizer.post_processor import named_ids
from mmbpe.tokenizer.word_rules import rules_for_training
from mmbpe.training.chosen_conventions import with_chosen_conventions
from mmbpe.training.mix import Mix
from mmbpe.training.settings import Settings


def starting_model(
    settings: Settings, base: Model | None, mix: Mix, characters: list[int]
) -> Model:
    """`characters` is the alphabet of the Unicode unit, or what to add to that of `base`."""
    roles = {"eos": settings.eos_token, "bos": settings.bos_token, "pad": settings.pad_token}
    rules, tokens = mix.rules, list(mix.rules.added_tokens)
    tokens += [AddedToken(content, special=True) for content in settings.special]
    tokens += [AddedToken(content, special=False) for content in settings.added_token]
    known = {token.content for token in (*tokens, *(base.rules.added_tokens if base else ()))}
    needed = [*roles.values(), *CHATML_TOKENS * (settings.chat_template == CHATML)]
    if base is None:  # one character would be in the alphabet
        needed += [name for name, _ in named_ids(mix.conventions.post_processor) if len(name) > 1]
    if (settings.algorithm, settings.unit) == ("unigram", "unicode"):
        needed.append("<unk>")  # other libraries require it, even where bytes stand in for it
    tokens += [
        AddedToken(content, special=True)
        for content in needed
        if content is not None and content not in known
    ]
    if base is None:
        model = Model.initial(rules.with_tokens(tokens), settings.unit or "byte", characters)
        model = model.with_conventions(mix.conventions)
    else:
        rules = base.rules if _splits_as_base(base, rules) else rules
        model = base_for_extension(
            base, rules.with_tokens(tokens), settings.keep_merges, characters
        )
    return with_chosen_conventions(model.with_roles(**roles), settings)


def _splits_as_base(base: Model, rules: SplitRules) -> bool:
    return base.rules.splits_like(rules) or rules_for_training(base).splits_like(rules)


def require_same_splitting(base: Model, rules: SplitRules) -> None:
    """SuperBPE's second pattern has no other use than to replace that of a base."""
    if _splits_as_base(base, rules) or rules.splits_like(SplitRules.from_pattern("superbpe-2")):
        return
    of_base, of_store = contrasted(base.rules, rules)
    raise UsageError(
        f"The splitting of the tokenizer to extend ({of_base}) is not the store's ({of_store}), "
        "so text that a model knows would get other ids. Ingest the text with that tokenizer as "
        "--template, or give --change-splitting to split as the store does."
    )
