"""Prepares an existing tokenizer for more merges."""

import logging
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from mmbpe.errors import UsageError, require_at_least, warn
from mmbpe.pretokenize.rules import SplitRules
from mmbpe.runtime.sizes import counted
from mmbpe.tokenizer.model import Model
from mmbpe.tokenizer.token_names import BYTE_NAMES_IN_GPT2_ORDER, FALLBACK_NAMES

_MOVES_SHOWN = 3

log = logging.getLogger(__name__)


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
