"""What reading may hold in memory, and the limits past which it refuses."""

from mmbpe.corpus.batch import CutFinder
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
        self.cutter: CutFinder | None = None  # what is read and cannot be cut is held whole
        self._sizes: dict[str, int] = {}
        # What the others held when a holder was refused. It has let go of its data, so it must not
        # be granted more when they come to hold less.
        self._beside_refused: dict[str, int] = {}

    def claim(self, holder: str, size: int, reason: str) -> None:
        """Declare that `holder` is about to hold `size` bytes, instead of what it held before."""
        self._sizes.pop(holder, None)
        others = max(sum(self._sizes.values()), self._beside_refused.get(holder, 0))
        try:
            budget.claim(ORDINARY_BYTES + others + max(size, 0), reason)
        except budget.Shortfall:
            self._beside_refused[holder] = others
            raise
        self._sizes[holder] = max(size, 0)

    def can_hold(self, holder: str, size: int) -> bool:
        """As `claim`, for a holder that would go on to measure its true need before it gives up."""
        try:
            self.claim(holder, size, "")
        except budget.Shortfall:
            return False
        return True

    def admit(self, holder: str, size: int, reason: str, later: int = 0) -> bool:
        """As `claim`, for a holder that can pass over the thing, which False tells it to do.

        That happens only under `budget.measuring`. `later` is what the later layers would claim.
        """
        try:
            self.claim(holder, size, reason)
        except budget.Shortfall as shortfall:
            if (unmet := budget.unmet_needs()) is None:
                raise
            unmet.add(shortfall.size + later, reason)
            self.release(holder)
            return False
        return True

    def nested(self) -> "MemoryClaims":
        """For a read inside this one, whose claims end with it."""
        inner = MemoryClaims()
        inner.cutter, inner._sizes = self.cutter, {"outer": sum(self._sizes.values())}
        return inner

    def release(self, holder: str) -> None:
        self._sizes.pop(holder, None)
        self._beside_refused.pop(holder, None)


def refuse_if_too_long(size: int, what: str, remedy: str) -> None:
    if size > LONGEST_RECORD:
        limit = format_size(LONGEST_RECORD)
        raise budget.PastLimit(f"{what} is longer than the limit of {limit}. {remedy}")
