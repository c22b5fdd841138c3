"""Writes SentencePiece's .model, where that gives the same ids."""

from base64 import b64decode
from typing import Any

import numpy as np

from mmbpe.pretokenize.rules import (
    COLLAPSE_SPACES,
    CharacterMap,
    MarkSpaces,
    Prepend,
    Replace,
    SplitAtWhitespace,
    SplitRules,
)
from mmbpe.pretokenize.splitter import Splitter
from mmbpe.pretokenize.wording import in_words
from mmbpe.tokenizer.formats import sentencepiece_reader as schema
from mmbpe.tokenizer.formats.hf_rules_reader import split_before
from mmbpe.tokenizer.formats.protobuf import message_of
from mmbpe.tokenizer.formats.ranked_tokens import OtherIds, last_parts
from mmbpe.tokenizer.formats.sentencepiece_reader import Kind
from mmbpe.tokenizer.model import Model
from mmbpe.tokenizer.segmenters import Bpe, Unigram
from mmbpe.tokenizer.word_rules import cut_between_words

_MARK = "▁"


def model_to_sentencepiece(model: Model) -> tuple[bytes, list[str]]:
    """The file, and what a text must hold to get other ids from it. May raise `OtherIds`."""
    if model.unit != "unicode":
        raise OtherIds("its unit is byte, and SentencePiece's is the character")
    if None in model.names:
        raise OtherIds(f"its id {model.names.index(None)} is not in use")
    if model.byte_fallback and -1 in model.byte_ids:
        raise OtherIds("only some bytes have a fallback token")
    if not model.byte_fallback and not (model.unknown and model.fuse_unknown):
        raise OtherIds("it has neither byte_fallback nor an unk_token with fuse_unk")
    names = [name or "" for name in model.names]
    kinds = _kinds(model, names)
    differences: list[str] = []
    normalizer = _normalizer_spec(model, names, kinds, differences)
    if isinstance(segmenter := model.segmenter, Bpe):
        scores = _bpe_scores(segmenter, names, kinds)
    else:
        scores = _unigram_scores(segmenter, names, kinds)
    if Kind.UNKNOWN not in kinds:  # the format requires one, though nothing will be unknown
        names, scores, kinds = [*names, _unused_name(model)], [*scores, 0.0], [*kinds, Kind.UNKNOWN]

    trainer: dict[int, Any] = {
        schema.MODEL_TYPE: schema.BPE if isinstance(segmenter, Bpe) else schema.UNIGRAM,
        schema.VOCAB_SIZE: len(names),
        schema.BYTE_FALLBACK: model.byte_fallback,
    }
    roles = {**model.role_names(), "unk_token": names[kinds.index(Kind.UNKNOWN)]}
    for role, number in schema.ROLE_IDS.items():
        trainer[number] = names.index(roles[role]) if role in roles else -1
        if role in roles:
            trainer[schema.ROLE_PIECES[role]] = roles[role].encode()
    pieces = (
        message_of({schema.TEXT: name.encode(), schema.SCORE: score, schema.KIND: kind})
        for name, score, kind in zip(names, scores, kinds, strict=True)
    )
    specs = {schema.TRAINER: message_of(trainer), schema.NORMALIZER: message_of(normalizer)}
    data = b"".join(message_of({schema.PIECES: piece}) for piece in pieces) + message_of({**specs})
    return data, differences


def _kinds(model: Model, names: list[str]) -> list[Kind]:
    kinds = [Kind.NORMAL] * len(names)
    for id_, token in zip(model.added_ids, model.rules.added_tokens, strict=True):
        kinds[id_] = Kind.CONTROL if token.special else Kind.USER_DEFINED
    for id_ in model.byte_ids if model.byte_fallback else ():
        kinds[id_] = Kind.BYTE
    if model.unknown_id is not None:
        kinds[model.unknown_id] = Kind.UNKNOWN
    return kinds


def _unused_name(model: Model) -> str:
    name = "<unk>"
    while name in model.ids:
        name = f"<{name}>"
    return name


def _normalizer_spec(
    model: Model, names: list[str], kinds: list[Kind], differences: list[str]
) -> dict[int, Any]:
    parts = [*model.rules.normalizers, *model.rules.steps]

    def take(*expected: object) -> bool:
        if found := tuple(parts[: len(expected)]) == expected:
            del parts[: len(expected)]
        return found

    table = ""
    if parts and isinstance(first := parts[0], CharacterMap) and take(first):
        table = first.table
        if not first.longest_match:
            differences.append("combining marks")
    removes_spaces = take(*schema.WITHOUT_EXTRA_SPACES)
    if not removes_spaces and (take(COLLAPSE_SPACES) | take(SplitAtWhitespace())):
        removes_spaces = True
        differences.append("whitespace at its ends, or other whitespace than spaces")
    has_prefix = take(Prepend(_MARK))
    marks_spaces = take(Replace(" ", _MARK)) or take(MarkSpaces(_MARK, "never"))
    if not has_prefix and (take(MarkSpaces(_MARK, "always")) or take(MarkSpaces(_MARK, "first"))):
        has_prefix = marks_spaces = True
        differences.append(f"a space or {_MARK} at its start")
    normal = [name for name, kind in zip(names, kinds, strict=True) if kind == Kind.NORMAL]
    spanning = next((name for name in normal if _MARK in name[1:]), None)
    if take(split_before(_MARK)) and spanning:
        raise OtherIds(f"it splits before {_MARK}, yet has the token {spanning!r}")
    if take(cut := cut_between_words(_MARK)):
        split = Splitter(SplitRules(steps=(cut,))).split
        for data in map(str.encode, normal):
            if len(split(data, np.array([0, len(data)], np.int32)).bounds) > 2:
                raise OtherIds(f"it splits into words, yet has the token {data.decode()!r}")
        if any(_MARK * 2 in name for name in normal):  # which could take a word's own space
            differences.append("several spaces before a word")
    if parts or not marks_spaces:
        what = in_words(SplitRules((), tuple(parts)))  # type: ignore[arg-type]
        raise OtherIds(
            f"the format has no rule for {what if parts else 'keeping spaces as they are'}; "
            "it holds what --pattern sentencepiece does"
        )
    if not model.rules.user_symbols and Kind.USER_DEFINED in kinds:
        differences.append(f"an added token, such as {names[kinds.index(Kind.USER_DEFINED)]!r}")
    return {
        schema.NAME: b"user_defined" if table else b"identity",
        schema.CHARACTER_MAP: b64decode(table),
        schema.DUMMY_PREFIX: has_prefix,
        schema.REMOVE_EXTRA_SPACES: removes_spaces,
        schema.ESCAPE_SPACES: True,
    }


def _unigram_scores(unigram: Unigram, names: list[str], kinds: list[Kind]) -> list[float]:
    """It also marks in `kinds` what the scores show: the unused pieces, and the symbols."""
    scores = [0.0] * len(names)
    for id_, (score, usable) in enumerate(zip(unigram.scores, unigram.usable(), strict=True)):
        if kinds[id_] != Kind.NORMAL:
            continue
        if not usable:
            kinds[id_] = Kind.UNUSED
        elif score >= 0 and score == schema.symbol_score(names[id_]):
            kinds[id_] = Kind.USER_DEFINED
        else:
            scores[id_] = float(score)
    return scores


def _bpe_scores(bpe: Bpe, names: list[str], kinds: list[Kind]) -> list[float]:
    if bpe.ignore_merges:
        raise OtherIds("it sets ignore_merges")
    ranks: dict[str, float] = {}
    pairs = set()
    for left, right, merged in bpe.merges.tolist():
        if {kinds[left], kinds[right], kinds[merged]} != {Kind.NORMAL}:
            raise OtherIds(f"the merge that makes {names[merged]!r} has an added or fallback token")
        ranks.setdefault(names[merged], len(ranks))
        pairs.add((names[left], names[right]))
    normal = [name for name, kind in zip(names, kinds, strict=True) if kind == Kind.NORMAL]
    for name in normal:
        ranks.setdefault(name, len(ranks))
    for name in normal:
        if (parts := last_parts(name, ranks)) and parts not in pairs:
            raise OtherIds(f"SentencePiece would make the token {name!r} in another way")
    return [-float(ranks.get(name, 0)) for name in names]
