"""Reads SentencePiece's .model, whose schema is its sentencepiece_model.proto."""

import re
from base64 import b64encode
from enum import IntEnum
from itertools import groupby
from operator import itemgetter
from pathlib import Path
from typing import Any

import numpy as np

from mmbpe.pretokenize.character_map import mapper
from mmbpe.pretokenize.rules import (
    COLLAPSE_SPACES,
    TRIM_END,
    TRIM_START,
    AddedToken,
    CharacterMap,
    Normalizer,
    Prepend,
    Replace,
    SplitRules,
)
from mmbpe.tokenizer.conventions import Conventions
from mmbpe.tokenizer.formats.named_vocabulary import Malformed, Unsupported
from mmbpe.tokenizer.formats.protobuf import fields
from mmbpe.tokenizer.formats.ranked_tokens import last_parts
from mmbpe.tokenizer.model import Model
from mmbpe.tokenizer.segmenters import NO_PIECE, Bpe, Unigram
from mmbpe.tokenizer.token_names import FALLBACK_NAMES

# The numbers of the fields: of the model, a piece, the trainer's spec and the normalizer's.
PIECES, TRAINER, NORMALIZER = 1, 2, 3
TEXT, SCORE, KIND = 1, 2, 3
MODEL_TYPE, VOCAB_SIZE, SPACE_AS_SUFFIX, BYTE_FALLBACK = 3, 4, 24, 35
ROLE_IDS = {"unk_token": 40, "bos_token": 41, "eos_token": 42, "pad_token": 43}
ROLE_PIECES = {"unk_token": 45, "bos_token": 46, "eos_token": 47, "pad_token": 48}
NAME, CHARACTER_MAP, DUMMY_PREFIX, REMOVE_EXTRA_SPACES, ESCAPE_SPACES = 1, 2, 3, 4, 5

UNIGRAM, BPE = 1, 2
_DEFAULT_PIECES = {"bos_token": b"<s>", "eos_token": b"</s>", "pad_token": b"<pad>"}

WITHOUT_EXTRA_SPACES = (TRIM_START, TRIM_END, COLLAPSE_SPACES)


class Kind(IntEnum):
    NORMAL = 1
    UNKNOWN = 2
    CONTROL = 3
    USER_DEFINED = 4
    UNUSED = 5
    BYTE = 6


def is_model_file(path: Path) -> bool:
    """By its name. Mistral's go on, as in tokenizer.model.v3."""
    return re.search(r"\.(model(\.v\d\w*)?|spm)$", path.name, re.IGNORECASE) is not None


def model_from_sentencepiece(data: bytes) -> Model:
    """Call it within `reading(path)`."""
    names, scores, kinds = [], [], []
    specs: dict[int, dict[int, Any]] = {}
    for number, message in fields(data):
        if number == PIECES:
            piece = dict(fields(message))
            names.append(piece.get(TEXT, b"").decode())
            scores.append(piece.get(SCORE, 0.0))
            kinds.append(piece.get(KIND, Kind.NORMAL))
        elif number in (TRAINER, NORMALIZER):
            specs.setdefault(number, {}).update(fields(message))
    if len(specs) < 2 or kinds.count(Kind.UNKNOWN) != 1:
        raise Malformed("it is cut short, or is no SentencePiece model")
    if not all(names) or len(set(names)) < len(names) or not np.isfinite(scores).all():
        raise Malformed("a piece is empty, is listed twice or has no score")

    def pieces_of(*wanted: Kind) -> list[str]:
        return [name for name, kind in zip(names, kinds, strict=True) if kind in wanted]

    trainer = specs[TRAINER]
    model_type = trainer.get(MODEL_TYPE, UNIGRAM)
    if model_type not in (UNIGRAM, BPE):
        raise Unsupported(f"the model_type {'word' if model_type == 3 else 'char'}")
    if trainer.get(SPACE_AS_SUFFIX):
        raise Unsupported("treat_whitespace_as_suffix")
    if set(pieces_of(Kind.BYTE)) != set(FALLBACK_NAMES if trainer.get(BYTE_FALLBACK) else ()):
        raise Malformed("its byte pieces do not agree with byte_fallback")

    special, symbols = pieces_of(Kind.UNKNOWN, Kind.CONTROL), pieces_of(Kind.USER_DEFINED)
    tokens = [AddedToken(name, special=True) for name in special]
    if model_type == BPE:  # Unigram's symbols are pieces with a bonus
        tokens += [AddedToken(name, special=False) for name in symbols]
    normalizers = _normalizers(specs[NORMALIZER], symbols)
    roles = {
        role: trainer.get(ROLE_PIECES[role], default).decode()
        for role, default in _DEFAULT_PIECES.items()
    }
    roles["unk_token"] = names[kinds.index(Kind.UNKNOWN)]
    return Model(
        "unicode",
        SplitRules(normalizers, (), tuple(tokens), user_symbols=len(tokens) > len(special)),
        tuple(names),
        (_bpe if model_type == BPE else _unigram)(names, scores, kinds),
        byte_fallback=bool(trainer.get(BYTE_FALLBACK)),
        unknown=roles["unk_token"],
        fuse_unknown=True,
        conventions=Conventions({role: name for role, name in roles.items() if name in special}),
    )


def symbol_score(name: str) -> float:
    """What a user-defined symbol scores in a Unigram model, whatever the file says."""
    return float(np.float32(0.1 * (len(name.encode()) - 1)))


def _normalizers(spec: dict[int, Any], symbols: list[str]) -> tuple[Normalizer, ...]:
    normalizers: list[Normalizer] = []
    if table := spec.get(CHARACTER_MAP):
        character_map = CharacterMap(b64encode(table).decode(), True, tuple(symbols))
        mapper(character_map)  # checks it
        normalizers.append(character_map)
    if spec.get(REMOVE_EXTRA_SPACES, True):
        normalizers += WITHOUT_EXTRA_SPACES
    mark = "▁" if spec.get(ESCAPE_SPACES, True) else " "
    if spec.get(DUMMY_PREFIX, True):
        normalizers.append(Prepend(mark))
    return (*normalizers, Replace(" ", mark)) if mark != " " else tuple(normalizers)


def _unigram(names: list[str], scores: list[float], kinds: list[int]) -> Unigram:
    by_kind = np.array(kinds)
    usable = np.where(by_kind == Kind.NORMAL, scores, NO_PIECE)
    for id_ in np.flatnonzero(by_kind == Kind.USER_DEFINED):
        usable[id_] = symbol_score(names[id_])
    return Unigram(usable, single_precision=True)


def _bpe(names: list[str], scores: list[float], kinds: list[int]) -> Bpe:
    ids = {names[id_]: id_ for id_, kind in enumerate(kinds) if kind in (Kind.NORMAL, Kind.UNUSED)}
    ranks = {name: -scores[id_] for name, id_ in ids.items()}
    known = set(names)
    merges: list[tuple[float, str, str]] = []
    for name, rank in ranks.items():
        if parts := last_parts(name, ranks):
            if kinds[ids[name]] == Kind.UNUSED:
                raise Unsupported(f"a BPE piece that is marked as unused ({name!r})")
            if parts[0] in ids and parts[1] in ids:
                merges.append((rank, parts[0], parts[1]))
            elif not known.issuperset(parts):  # a symbol joins nothing
                raise Unsupported(f"a BPE piece with a character that is no piece ({name!r})")
    # Of equal scores the leftmost pair goes first. In a run of one character, that is the pair
    # of two tokens that have both grown, or else the one whose left token has.
    merges.sort(key=lambda merge: (merge[0], len(merge[2]) == 1, -len(merge[1])))
    for _, tied in groupby(merges, itemgetter(0)):
        _refuse_rivals([(left, right) for _, left, right in tied])
    rows = [(ids[left], ids[right], ids[left + right]) for _, left, right in merges]
    return Bpe(np.array(rows, np.int32).reshape(-1, 3))


def _refuse_rivals(tied: list[tuple[str, str]]) -> None:
    """Which of these pairs goes first would depend on the text, and no list of merges can."""
    if len(tied) > 1 and len({*"".join(map("".join, tied))}) > 1:
        made = {left + right for left, right in tied}
        lefts = {left for left, _ in tied}
        for left, right in tied:
            if (right in lefts and left != right) or left in made or right in made:
                raise Unsupported(f"BPE pieces of equal score that overlap ({left + right!r})")
