"""What reading may hold in memory, and the limits past which it refuses."""

from mmbpe.errors import Error
from mmbpe.runtime import budget
from mmbpe.runtime.sizes import GIB, MIB, format_size

ORDINARY_BYTES = 16 * MIB  # blocks and batches on their way, with an ordinary compression window
ARROW_BYTES = 48 * MIB  # importing pyarrow, of which processes share all but the next
ARROW_PRIVATE_BYTES = 20 * MIB
LONGEST_RECORD = GIB  # also of a stretch of text that cannot be cut; offsets have 32 bits
DEEPEST_NESTING = 500
BYTES_PER_UNCUT_BYTE = 22  # two copies here, and 20 for the arrays of whoever splits the text


class MemoryClaims:
    """What the layers of one read hold beyond the ordinary. The budget is asked for the sum."""

    def __init__(self) -> None:
        self._sizes: dict[str, int] = {}

    def claim(self, holder: str, size: int, reason: str) -> None:
        """Declare that `holder` is about to hold `size` bytes, instead of what it held before."""
        self._sizes[holder] = max(size, 0)
        budget.claim(ORDINARY_BYTES + sum(self._sizes.values()), reason)

    def can_hold(self, holder: str, size: int) -> bool:
        """As `claim`, for a holder that would go on to measure its true need before it gives up."""
        try:
            self.claim(holder, size, "")
        except budget.Shortfall:
            return False
        return True

    def release(self, holder: str) -> None:
        self._sizes.pop(holder, None)


def refuse_if_too_long(size: int, what: str, remedy: str) -> None:
    if size > LONGEST_RECORD:
        raise Error(f"{what} is longer than the limit of {format_size(LONGEST_RECORD)}. {remedy}")
