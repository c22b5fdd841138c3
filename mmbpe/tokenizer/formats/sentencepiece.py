"""SentencePiece's .model, whose schema is its sentencepiece_model.proto.

It is written only where it gives the same ids.
"""

import re
import struct
from base64 import b64decode, b64encode
from collections.abc import Iterator
from enum import IntEnum
from itertools import groupby
from operator import itemgetter
from pathlib import Path
from typing import Any

import numpy as np

from mmbpe.pretokenize.normalizers import mapper
from mmbpe.pretokenize.rules import (
    COLLAPSE_SPACES,
    TRIM_END,
    TRIM_START,
    AddedToken,
    CharacterMap,
    MarkSpaces,
    Normalizer,
    Prepend,
    Replace,
    SplitAtWhitespace,
    SplitRules,
    in_words,
)
from mmbpe.pretokenize.splitter import Splitter
from mmbpe.tokenizer.conventions import Conventions
from mmbpe.tokenizer.formats.hf_rules import split_before
from mmbpe.tokenizer.formats.named_vocabulary import Malformed, OtherIds, Unsupported, last_parts
from mmbpe.tokenizer.model import Model
from mmbpe.tokenizer.segmenters import NO_PIECE, Bpe, Unigram
from mmbpe.tokenizer.token_bounds import cut_between_words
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

_WITHOUT_EXTRA_SPACES = (TRIM_START, TRIM_END, COLLAPSE_SPACES)

_MARK = "▁"

# As much of Protocol Buffers' wire format as a model needs.
_NUMBER, _BYTES, _FLOAT = 0, 2, 5
_FIXED_SIZES = {1: 8, _FLOAT: 4}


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
    for number, message in _fields(data):
        if number == PIECES:
            piece = dict(_fields(message))
            names.append(piece.get(TEXT, b"").decode())
            scores.append(piece.get(SCORE, 0.0))
            kinds.append(piece.get(KIND, Kind.NORMAL))
        elif number in (TRAINER, NORMALIZER):
            specs.setdefault(number, {}).update(_fields(message))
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


def _symbol_score(name: str) -> float:
    """What a user-defined symbol scores in a Unigram model, whatever the file says."""
    return float(np.float32(0.1 * (len(name.encode()) - 1)))


def _normalizers(spec: dict[int, Any], symbols: list[str]) -> tuple[Normalizer, ...]:
    normalizers: list[Normalizer] = []
    if table := spec.get(CHARACTER_MAP):
        character_map = CharacterMap(b64encode(table).decode(), True, tuple(symbols))
        mapper(character_map)  # checks it
        normalizers.append(character_map)
    if spec.get(REMOVE_EXTRA_SPACES, True):
        normalizers += _WITHOUT_EXTRA_SPACES
    mark = "▁" if spec.get(ESCAPE_SPACES, True) else " "
    if spec.get(DUMMY_PREFIX, True):
        normalizers.append(Prepend(mark))
    return (*normalizers, Replace(" ", mark)) if mark != " " else tuple(normalizers)


def _unigram(names: list[str], scores: list[float], kinds: list[int]) -> Unigram:
    by_kind = np.array(kinds)
    usable = np.where(by_kind == Kind.NORMAL, scores, NO_PIECE)
    for id_ in np.flatnonzero(by_kind == Kind.USER_DEFINED):
        usable[id_] = _symbol_score(names[id_])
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
        MODEL_TYPE: BPE if isinstance(segmenter, Bpe) else UNIGRAM,
        VOCAB_SIZE: len(names),
        BYTE_FALLBACK: model.byte_fallback,
    }
    roles = {**model.role_names(), "unk_token": names[kinds.index(Kind.UNKNOWN)]}
    for role, number in ROLE_IDS.items():
        trainer[number] = names.index(roles[role]) if role in roles else -1
        if role in roles:
            trainer[ROLE_PIECES[role]] = roles[role].encode()
    pieces = (
        _message_of({TEXT: name.encode(), SCORE: score, KIND: kind})
        for name, score, kind in zip(names, scores, kinds, strict=True)
    )
    specs = {TRAINER: _message_of(trainer), NORMALIZER: _message_of(normalizer)}
    data = b"".join(_message_of({PIECES: piece}) for piece in pieces) + _message_of({**specs})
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
    removes_spaces = take(*_WITHOUT_EXTRA_SPACES)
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
        NAME: b"user_defined" if table else b"identity",
        CHARACTER_MAP: b64decode(table),
        DUMMY_PREFIX: has_prefix,
        REMOVE_EXTRA_SPACES: removes_spaces,
        ESCAPE_SPACES: True,
    }


def _unigram_scores(unigram: Unigram, names: list[str], kinds: list[Kind]) -> list[float]:
    """It also marks in `kinds` what the scores show: the unused pieces, and the symbols."""
    scores = [0.0] * len(names)
    for id_, (score, usable) in enumerate(zip(unigram.scores, unigram.usable(), strict=True)):
        if kinds[id_] != Kind.NORMAL:
            continue
        if not usable:
            kinds[id_] = Kind.UNUSED
        elif score >= 0 and score == _symbol_score(names[id_]):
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


def _fields(message: bytes) -> Iterator[tuple[int, Any]]:
    """Each field's number and its value: an int, a float or bytes."""
    at = 0
    while at < len(message):
        key, at = _read_varint(message, at)
        if (kind := key & 7) == _NUMBER:
            number, at = _read_varint(message, at)
            yield key >> 3, number - (number >> 63 << 64)
            continue
        size, at = _read_varint(message, at) if kind == _BYTES else (_FIXED_SIZES.get(kind, -1), at)
        if len(value := message[at : at + size]) != size:
            raise Malformed("it is cut short, or is no SentencePiece model")
        at += size
        yield key >> 3, struct.unpack("<f", value)[0] if kind == _FLOAT else value


def _message_of(values: dict[int, int | float | bytes]) -> bytes:
    parts = []
    for number, value in values.items():
        if isinstance(value, bytes):
            parts += [_varint(number << 3 | _BYTES), _varint(len(value)), value]
        elif isinstance(value, float):
            parts += [_varint(number << 3 | _FLOAT), struct.pack("<f", value)]
        else:
            parts += [_varint(number << 3 | _NUMBER), _varint(value % 2**64)]
    return b"".join(parts)


def _read_varint(message: bytes, at: int) -> tuple[int, int]:
    number = shift = 0
    for byte in message[at : at + 10]:
        number |= (byte & 0x7F) << shift
        at, shift = at + 1, shift + 7
        if byte < 0x80:
            return number, at
    raise Malformed("it is cut short, or is no SentencePiece model")


def _varint(number: int) -> bytes:
    low = bytearray()
    while number >= 0x80:
        low.append(number & 0x7F | 0x80)
        number >>= 7
    return bytes([*low, number])
