"""The tokenizer that training starts from: its special tokens and alphabet, or a base to extend."""

import logging
import re
import shlex
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from mmbpe.errors import UsageError, require_at_least, warn
from mmbpe.pretokenize.rules import AddedToken, SplitRules, contrasted
from mmbpe.runtime.integrity import Json
from mmbpe.runtime.sizes import counted
from mmbpe.tokenizer.conventions import (
    CHATML,
    CHATML_TOKENS,
    DEFAULT_TEMPLATE,
    FIRST,
    frame,
    named_ids,
    template_processor,
)
from mmbpe.tokenizer.model import Model
from mmbpe.tokenizer.token_bounds import rules_for_training
from mmbpe.tokenizer.token_names import BYTE_NAMES_IN_GPT2_ORDER, FALLBACK_NAMES
from mmbpe.training.mix import Mix
from mmbpe.training.settings import Settings

_LOOKS_SPECIAL = re.compile(r"<\|\w+\|>")

_MOVES_SHOWN = 3

log = logging.getLogger(__name__)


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
    return _with_chosen_conventions(model.with_roles(**roles), settings)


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


def _with_chosen_conventions(model: Model, settings: Settings) -> Model:
    """The options that change no merge take the place of what a template or a base gave."""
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
    before, after = frame(own)
    first = [_role(model, "bos")] if settings.auto_bos else []
    last = [_role(model, "eos")] if settings.auto_eos else []
    first, last = first * (before[:1] != first), last * (after[-1:] != last)
    if not first and not last:
        return own
    return template_processor([*first, *before, FIRST, *after, *last])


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


def base_for_extension(
    model: Model, rules: SplitRules, keep_merges: int | None, characters: Sequence[int] = ()
) -> Model:
    """`model` splitting by `rules`, with its first `keep_merges` merges and all its added tokens.

    New ids go to what it lacks: added tokens of `rules`, bytes, and for Unicode `characters`.
    """
    require_at_least(0, "--keep-merges", keep_merges)
    merge_count = len(model.bpe("--extend").merges)
    if keep_merges is not None and keep_merges > merge_count:
        raise UsageError(
            f"--keep-merges {keep_merges:,} is more than the "
            f"{counted(merge_count, 'merge')} of the tokenizer to extend. Lower it."
        )
    if keep_merges is not None and keep_merges < merge_count:
        model = _truncated(model, keep_merges)

    own = {token.content for token in model.rules.added_tokens}
    new_tokens = [token for token in rules.added_tokens if token.content not in own]
    alphabet = BYTE_NAMES_IN_GPT2_ORDER if model.unit == "byte" else FALLBACK_NAMES
    if missing_bytes := sum(name not in model.ids for name in alphabet):
        log.info("Gave ids to %s that had none.", counted(missing_bytes, "byte"))
    wanted = [*(token.content for token in new_tokens), *alphabet]
    if model.unit == "unicode":
        wanted += map(chr, characters)
    new_names = dict.fromkeys(name for name in wanted if name not in model.ids)
    # `ignore_merges` can stay. It takes over only a word that is one token of the vocabulary,
    # which no merge improves on, and no new token is spelled like an old one.
    return replace(
        model,
        rules=rules.with_tokens([*model.rules.added_tokens, *new_tokens]),
        names=(*model.names, *new_names),
        byte_fallback=model.unit == "unicode",
        # Named, or a new <|endoftext|> would oust </s>.
        conventions=model.conventions.with_roles(model.role_names()),
    )


def _truncated(model: Model, keep_merges: int) -> Model:
    """Without the later merges and their tokens. Added tokens above the rest move down."""
    merges = model.bpe().merges[:keep_merges]
    alphabet = [*model.byte_ids, *model.character_ids.values()]
    kept = {*merges.ravel().tolist(), *alphabet} - {-1}
    end = max(kept, default=-1) + 1
    loose = {*model.added_ids} | ({model.unknown_id} if model.unknown_id is not None else set())
    names = [model.names[id_] if id_ in kept or id_ in loose else None for id_ in range(end)]
    moves = []
    for id_ in sorted(id_ for id_ in loose if id_ >= end):
        if id_ != len(names):
            moves.append(f"{model.names[id_]} from id {id_} to {len(names)}")
        names.append(model.names[id_])
    if moves:
        more = f", and {len(moves) - _MOVES_SHOWN:,} more" if len(moves) > _MOVES_SHOWN else ""
        log.info("Moved down %s%s.", ", ".join(moves[:_MOVES_SHOWN]), more)
    if (holes := names.count(None)) > model.names.count(None):
        warn(
            f"--keep-merges leaves {counted(holes, 'id')} unused, because the tokenizer's ids are "
            "not in the order of its merges. They count towards the vocabulary size."
        )
    bpe = replace(model.bpe(), merges=np.array(merges))
    return replace(model, names=tuple(names), segmenter=bpe)
