"""A tokenizer as plain data, whatever file it came from: rules, a vocabulary and a segmenter."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from operator import length_hint
from typing import Any

import numpy as np

from mmbpe.errors import UsageError, warn
from mmbpe.kernels.alphabet import Alphabet
from mmbpe.kernels.encode import Encoder
from mmbpe.pretokenize.rules import SplitRules
from mmbpe.pretokenize.unicode import TABLE_VERSION, UNICODE_VERSION
from mmbpe.runtime.arrays import Int32s, Int64s, bounds_of, view
from mmbpe.runtime.integrity import Hasher, Json, checksum, json_checksum
from mmbpe.runtime.pickling import PickledWithoutCaches
from mmbpe.runtime.sizes import MIB, counted
from mmbpe.tokenizer.conventions import Conventions, frame_ids, named_ids
from mmbpe.tokenizer.segmenters import Bpe, Segmenter, Unigram
from mmbpe.tokenizer.token_names import (
    BYTE_NAMES,
    BYTE_NAMES_IN_GPT2_ORDER,
    FALLBACK_NAMES,
    Unit,
    name_of,
    spelling_of,
)

# The special tokens that play a role when the configuration names none.
_CUSTOMARY = {"eos": ("<|endoftext|>", "</s>"), "bos": ("<s>",), "pad": ("<pad>",)}

_UNKNOWN = "<unk>"
# Such scores are read and summed without rounding, so every library breaks their ties alike.
_SCORE_STEP = 2.0**-7

_CHARACTERS_IN_A_SLICE = 1 << 18
_CHARACTERS_AROUND_A_NAME = 32


@dataclass(frozen=True, eq=False, repr=False)
class Model(PickledWithoutCaches):
    unit: Unit
    rules: SplitRules
    names: Sequence[str | None]  # by id, added tokens too; None for an id that is not in use
    segmenter: Segmenter
    byte_fallback: bool = False  # a character with no id becomes <0xNN> tokens,
    unknown: str | None = None  # or else this token, or else is dropped
    fuse_unknown: bool = False
    conventions: Conventions = field(default_factory=Conventions)

    @classmethod
    def initial(cls, rules: SplitRules, unit: Unit, characters: Sequence[int] = ()) -> "Model":
        """No merges yet: the added tokens, then the bytes, then for Unicode the `characters`."""
        added = [token.content for token in rules.added_tokens]
        letters = (*FALLBACK_NAMES, *map(chr, characters))
        alphabet = BYTE_NAMES_IN_GPT2_ORDER if unit == "byte" else letters
        if clashes := set(added).intersection(alphabet):
            raise UsageError(
                f"{min(clashes)!r} cannot be a special or added token, because the alphabet has "
                "a token of that name. Choose a longer one."
            )
        return cls(unit, rules, (*added, *alphabet), Bpe(), byte_fallback=unit == "unicode")

    def __getstate__(self) -> dict[str, Any]:
        """With what an encoder needs of `ids`, which a worker then never builds."""
        small = ("added_ids", "byte_ids", "unknown_id", "name_lengths", "whole_word_ids")
        return super().__getstate__() | {name: getattr(self, name) for name in small}

    def bpe(self, needed_by: str = "This") -> Bpe:
        """The merges, or an error that says what needed them."""
        if not isinstance(self.segmenter, Bpe):
            raise UsageError(f"{needed_by} needs a BPE tokenizer, and this one is Unigram.")
        return self.segmenter

    @property
    def vocab_size(self) -> int:
        return len(self.names)

    @cached_property
    def ids(self) -> dict[str, int]:
        """By name, in no particular order."""
        return self.vocabulary()

    def vocabulary(self) -> dict[str, int]:
        """As `ids`, in their order."""
        ids: dict[Any, int] = dict(zip(self.names, range(len(self.names)), strict=True))
        ids.pop(None, None)
        return ids

    @cached_property
    def added_ids(self) -> list[int]:
        """The id of each of `rules.added_tokens`."""
        return [self.ids[token.content] for token in self.rules.added_tokens]

    @cached_property
    def special_ids(self) -> dict[str, int]:
        tokens = zip(self.rules.added_tokens, self.added_ids, strict=True)
        return {token.content: id_ for token, id_ in tokens if token.special}

    def ids_including(self, names: Iterable[str]) -> Mapping[str, int]:
        """As `ids` for these names. Special tokens are found without indexing the vocabulary."""
        return self.special_ids if all(name in self.special_ids for name in names) else self.ids

    @cached_property
    def byte_ids(self) -> list[int]:
        """By byte, the id that stands for it alone, or -1."""
        if self.unit == "unicode" and not self.byte_fallback:
            return [-1] * 256
        names = BYTE_NAMES if self.unit == "byte" else FALLBACK_NAMES
        return [self.ids.get(name, -1) for name in names]

    @cached_property
    def character_ids(self) -> dict[str, int]:
        """The Unicode unit's alphabet. Plain text never yields a special token by way of it."""
        if self.unit == "byte":
            return {}
        ids = np.flatnonzero(self.name_lengths == 1).tolist()
        return {name: id_ for id_ in ids if (name := self.names[id_] or "") not in self.special_ids}

    @cached_property
    def unknown_id(self) -> int | None:
        return None if self.unknown is None else self.ids[self.unknown]

    @property
    def byte_coverage(self) -> int:
        """How many of the 256 bytes have a token of their own."""
        alone = {ord(character) for character in self.character_ids if character.isascii()}
        return sum(id_ >= 0 or byte in alone for byte, id_ in enumerate(self.byte_ids))

    def fate_of_uncovered(self, size: int) -> str:
        """What happens to `size` bytes that have no token, for a warning."""
        fate = "dropped" if self.unknown is None else f"encoded as {self.unknown}"
        return f"has no token for some of the text: {counted(size, 'byte')} {fate}"

    def warn_of_uncovered(self, size: int, more: str = "") -> None:
        if size:
            warn(f"The tokenizer {self.fate_of_uncovered(size)}, as in Hugging Face.{more}")

    @cached_property
    def fingerprint(self) -> str:
        return _fingerprint_of(self)

    @cached_property
    def name_lengths(self) -> Int32s:
        """By id, in characters."""
        return np.fromiter(map(length_hint, self.names), np.int32, self.vocab_size)  # 0 for None

    def alphabet(self) -> Alphabet:
        codes = list(map(ord, self.character_ids))
        size = 0 if self.unit == "byte" else max(codes, default=0) + 1
        by_code_point = np.full(size, -1, np.int32)
        by_code_point[codes] = list(self.character_ids.values())
        unknown_id = -1 if self.unknown_id is None else self.unknown_id
        byte_ids = np.array(self.byte_ids, np.int32)
        return Alphabet(byte_ids, by_code_point, unknown_id, self.fuse_unknown)

    def spellings(self) -> list[bytes]:
        """By id, the bytes of an ordinary token, or b"" for one of `ids_apart`."""
        spellings = [spelling_of(name or "", self.unit) or b"" for name in self.names]
        for id_ in self.ids_apart():
            spellings[id_] = b""
        return spellings

    @cached_property
    def whole_word_ids(self) -> Int64s:
        """The tokens that `ignore_merges` must look up: merging gives the others anyway."""
        if not isinstance(bpe := self.segmenter, Bpe) or not bpe.ignore_merges:
            return np.zeros(0, np.int64)
        alphabet, spellings = self.alphabet(), self.spellings()
        lengths = np.fromiter(map(len, spellings), np.int32)
        if not alphabet.is_all_bytes():  # a token's length then does not say how much it covers
            return np.flatnonzero(lengths)
        merging = Encoder(alphabet, bpe.merges.ravel(), {}, 8 * MIB, False, None, bpe.ranks)
        unmerged = []
        for part in short_slices(lengths):  # as one run of words, which are merged side by side
            own = np.flatnonzero(lengths[part]) + part.start
            bounds, run = bounds_of(lengths[own], np.int32), np.array([len(own), -1], np.int32)
            made, _ = merging.encode(b"".join(spellings[part]), bounds, run[:1], run[1:])
            ids = view(made, np.int32)
            firsts = bounds_of(self.name_lengths[ids], np.int32).searchsorted(bounds[:-1])
            unmerged.append(own[ids[firsts] != own])
        return np.concatenate(unmerged)

    def ids_apart(self) -> list[int]:
        """The added, unknown and fallback tokens, unless they double as ordinary ones."""
        apart = {*self.added_ids, self.unknown_id}
        if self.unit == "byte":
            apart.difference_update(self.byte_ids)
        else:
            apart.update(self.byte_ids)
            apart.difference_update(self.character_ids.values())
        merging = np.zeros(self.vocab_size, np.bool_)
        if isinstance(self.segmenter, Bpe):
            merging[self.segmenter.merges] = True
        return [id_ for id_ in apart if id_ is not None and id_ >= 0 and not merging[id_]]

    def taken_spellings(self) -> set[bytes]:
        """What no new merge may spell, since the vocabulary has that string."""
        return {spelling for name in self.ids if (spelling := spelling_of(name, self.unit))}

    def find(self, token: str | bytes) -> int | None:
        """The id of an added token, else of the token with this text, else with this name."""
        if isinstance(token, bytes):
            if len(token) == 1 and name_of(token, "unicode") not in self.character_ids:
                return None if self.byte_ids[token[0]] < 0 else self.byte_ids[token[0]]
            names = [name_of(token, self.unit)]
        elif token in self.special_ids:
            return self.special_ids[token]
        elif token in self.ids and self.ids[token] in self.added_ids:
            names = [token]
        else:
            names = [name_of(token.encode(errors="surrogatepass"), self.unit), token]
        return next((self.ids[name] for name in names if name in self.ids), None)

    def role_id(self, role: str) -> int | None:
        """The id of the `eos`, `bos` or `pad` token."""
        customary = (content for content in _CUSTOMARY[role] if content in self.special_ids)
        name = self.conventions.roles.get(f"{role}_token", next(customary, None))
        return None if name is None else self.ids_including([name]).get(name)

    def frame_ids(self) -> tuple[list[int], list[int]]:
        """The ids that the post-processor puts before a text, and after it."""
        processor = self.conventions.post_processor
        return frame_ids(processor, self.ids_including(name for name, _ in named_ids(processor)))

    def role_ids(self) -> dict[str, int | None]:
        return {role: self.role_id(role) for role in _CUSTOMARY}

    def role_names(self) -> Json:
        """The roles that are filled, as tokenizer_config.json writes them."""
        ids = self.role_ids().items()
        return {f"{role}_token": self.names[id_] for role, id_ in ids if id_ is not None}

    @property
    def roles(self) -> dict[str, str]:
        """Every special token that has a role, as a chat template sees them: `bos_token`..."""
        return dict(sorted({**self.conventions.roles, **self.role_names()}.items()))

    def with_conventions(self, conventions: Conventions) -> "Model":
        model = replace(self, conventions=conventions)
        vars(model).update(vars(self), conventions=conventions)  # nothing cached rests on them
        return model

    def with_roles(
        self, *, eos: str | None = None, bos: str | None = None, pad: str | None = None
    ) -> "Model":
        roles = {}
        for role, content in (("eos", eos), ("bos", bos), ("pad", pad)):
            if content is None:
                continue
            if not any(token.content == content for token in self.rules.added_tokens):
                raise UsageError(
                    f"--{role}-token {content!r} is not a special token. Add it with --special."
                )
            roles[f"{role}_token"] = content
        return self.with_conventions(self.conventions.with_roles(roles))

    def with_merges(self, pairs: Sequence[tuple[int, int]] | Int32s) -> "Model":
        """This model with more merges, of which number k makes the id `vocab_size + k`."""
        added = np.empty((len(pairs), 3), np.int32)
        added[:, :2] = np.reshape(pairs, (-1, 2))
        added[:, 2] = np.arange(self.vocab_size, self.vocab_size + len(added))
        names = list(self.names)
        for left, right in zip(added[:, 0].data, added[:, 1].data, strict=True):
            names.append(f"{names[left]}{names[right]}")
        bpe = replace(self.bpe(), merges=np.concatenate([self.bpe().merges, added]))
        return replace(self, names=tuple(names), segmenter=bpe)

    def with_pieces(self, pieces: Mapping[bytes, float]) -> "Model":
        """A Unigram model: these tokens, then the `pieces` that are new, with their scores.

        `Model.initial(rules, "unicode").with_pieces({b"a": -1.5, b"ab": -2.0})`. The Unicode
        unit gains `<unk>` before the pieces, which other libraries require even with byte
        fallback. A token of the alphabet that is not among `pieces` gets their lowest score.
        """
        by_name = {name_of(piece, self.unit): score for piece, score in pieces.items()}
        assert None not in by_name, "a piece is part of a character"
        unknown = self.unknown or (_UNKNOWN if self.unit == "unicode" else None)
        new = (name for name in dict.fromkeys([unknown, *by_name]) if name and name not in self.ids)
        model = replace(self, names=(*self.names, *new), segmenter=Bpe(), unknown=unknown)
        lowest = min([*by_name.values(), -1.0])
        scores = np.array([by_name.get(name, lowest) for name in model.names], np.float64)
        # Hugging Face looks for every name in the text, even `<0x41>`. Spelling it out must win.
        for id_ in model.ids_apart():
            scores[id_] = lowest * (len((model.names[id_] or "").encode()) + 1)
        rounded = np.round(scores / _SCORE_STEP) * _SCORE_STEP
        return replace(model, segmenter=Unigram(rounded), fuse_unknown=True)


def short_slices(lengths: Int32s) -> Iterator[slice]:
    """Stretches of a list of texts with these lengths, each short in all or a single text."""
    ends = np.cumsum(lengths + _CHARACTERS_AROUND_A_NAME, dtype=np.int64)
    start = 0
    while start < len(ends):
        stop = int(np.searchsorted(ends, ends[start] + _CHARACTERS_IN_A_SLICE))
        yield slice(start, stop)
        start = stop


def _fingerprint_of(model: Model) -> str:
    """A hash of all that decides a tokenizer's ids, and of nothing else."""
    names = Hasher()
    lengths = model.name_lengths
    for part in short_slices(lengths):
        names.update("".join(filter(None, model.names[part])).encode())
    can_be_unknown = model.unknown is not None and -1 in model.byte_ids
    return json_checksum(
        {
            "unit": model.unit,
            "tables": [UNICODE_VERSION, TABLE_VERSION],
            "rules": _canonical(model.rules).to_json(),
            "names": names.hexdigest(),
            "name_lengths": checksum(lengths.astype("<u4").tobytes()),
            "byte_ids": model.byte_ids,
            "unknown": [model.unknown_id, model.fuse_unknown] if can_be_unknown else None,
            **_segmenter_fields(model.segmenter),
        }
    )


def _segmenter_fields(segmenter: Segmenter) -> Json:
    if isinstance(segmenter, Bpe):
        merges = checksum(segmenter.merges.astype("<i4").tobytes())
        return {"merges": merges, "ignore_merges": segmenter.ignore_merges}
    scores = checksum(segmenter.scores.astype("<f8").tobytes())
    return {"scores": scores, "single_precision": segmenter.single_precision}


def _canonical(rules: SplitRules) -> SplitRules:
    """`rules` less the differences that change no id."""
    tokens = sorted(rules.added_tokens, key=lambda token: token.content)
    if not rules.normalizers and all(token.normalized for token in tokens):
        tokens = [replace(token, normalized=False) for token in tokens]
    return rules.with_tokens(tokens)
