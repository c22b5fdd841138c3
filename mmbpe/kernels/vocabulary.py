"""The tokens learned so far, and which pairs of them may become another."""

from typing import Final, final

from librt.vecs import append, vec
from mypy_extensions import i64

from mmbpe.kernels.buffers import Array
from mmbpe.kernels.pairs import ID_BITS, ID_MASK
from mmbpe.kernels.script_pieces import ScriptPieces

UNLIMITED: Final = 0


@final
class Vocabulary:
    def __init__(
        self,
        spellings: list[bytes],
        taken: set[bytes],
        space: bytes,
        most_bytes: i64,
        most_words: i64,
        forbidden: list[bytes],
        script: ScriptPieces | None,
    ) -> None:
        """`spellings` is by id, and empty for a token that joins no merge. `taken` holds what no
        new token may spell. A token's words are its non-empty parts between two `space`."""
        self.spellings = spellings
        self.taken = taken
        self.space = space
        self.most_bytes = most_bytes
        self.most_words = most_words
        self.forbidden = forbidden
        self.script = script

    def __reduce__(self) -> tuple[object, ...]:
        limits = self.space, self.most_bytes, self.most_words, self.forbidden, self.script
        return Vocabulary, (self.spellings, self.taken, *limits)

    def __len__(self) -> int:
        return len(self.spellings)

    def spelling(self, key: i64) -> bytes:
        return self.spellings[key >> ID_BITS] + self.spellings[key & ID_MASK]

    def within_limits(self, key: i64) -> bool:
        """If not, no longer token that holds the pair is within them either."""
        if not self.spellings[key >> ID_BITS] or not self.spellings[key & ID_MASK]:
            return False
        if self.most_bytes == self.most_words == UNLIMITED and not self.forbidden:
            return True
        token = self.spelling(key)
        if self.most_bytes != UNLIMITED and len(token) > self.most_bytes:
            return False
        if self.most_words != UNLIMITED:
            parts = token.split(self.space)
            if len(parts) - parts.count(b"") > self.most_words:
                return False
        return not any(text in token for text in self.forbidden)

    def is_learnable(self, key: i64) -> bool:
        """Whether it spells a new token, of the script if there is one. If not, a longer may."""
        token = self.spelling(key)
        return token not in self.taken and (self.script is None or self.script.found_in(token))

    def add(self, key: i64) -> i64:
        """Make the pair a token, and return its id."""
        token = self.spelling(key)
        self.spellings.append(token)
        self.taken.add(token)
        return len(self.spellings) - 1

    def first_within_limits(self, keys: Array, wanted: i64) -> tuple[vec[i64], bool]:
        """The places of the int64 `keys` that are within the limits: the first `wanted`, and the
        first learnable one if it comes later. Also whether all of those were there."""
        listed = vec[i64](keys)
        places = vec[i64]()
        has_learnable = False
        for place in range(len(listed)):
            if self.within_limits(listed[place]):
                has_learnable = has_learnable or self.is_learnable(listed[place])
                if has_learnable or len(places) < wanted:
                    places = append(places, place)
                if has_learnable and len(places) >= wanted:
                    return places, True
        return places, False
