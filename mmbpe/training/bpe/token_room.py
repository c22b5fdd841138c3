"""The memory of the tokens' text, which no one can know before they are learned."""

from mmbpe.errors import Error
from mmbpe.runtime.sizes import MIB, counted, format_size

_ORDINARY_TOKEN_BYTES = 16  # on average; the memory set aside for each token covers that
_GROWTH_IN_A_ROUND = 2 * MIB


class TokenRoom:
    """Long tokens take their room from the `memory` of the rounds, up to a part of it."""

    def __init__(self, memory: int, vocab_size: int, tokenizers: int) -> None:
        self._memory, self._vocab_size = memory, vocab_size
        self._ordinary = _ORDINARY_TOKEN_BYTES * vocab_size
        # In each tokenizer, a name takes up to two bytes for a byte of the token.
        self._most = self._ordinary + memory // (1 + 2 * tokenizers)
        self._tokens = self._round_ends_at = 0
        self.size = 0  # of all learned tokens

    def begin_round(self) -> int:
        """The memory that the tokens leave to this round."""
        covered = max(self.size, self._ordinary)
        self._round_ends_at = covered + _GROWTH_IN_A_ROUND + self._memory // 16
        return self._memory - (covered - self._ordinary)

    @property
    def left_in_round(self) -> int:
        """Bytes of tokens. The token that takes more is the round's last."""
        return min(self._round_ends_at, self._most) - self.size

    def add(self, tokens: list[bytes]) -> None:
        self.size += sum(map(len, tokens))
        self._tokens += len(tokens)
        if self.size > self._most:
            # No budget is named, since the tokens to come may be longer still.
            raise Error(
                f"The memory budget is too small for tokens this long: after "
                f"{counted(self._tokens, 'merge')} they hold {format_size(self.size)}, and the "
                f"last one {format_size(len(tokens[-1]))}. They fit with --max-token-bytes "
                f"{self._most // self._vocab_size}; or give more --memory, and training goes on."
            )
