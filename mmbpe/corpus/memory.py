"""What reading may hold in memory, and the limits past which it refuses."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import chain

from mmbpe.errors import Error
from mmbpe.runtime import budget, interpreter
from mmbpe.runtime.sizes import GIB, MIB, format_size

ORDINARY_BYTES = 16 * MIB  # blocks and batches on their way, with an ordinary compression window
SPARE_BYTES = 256 * MIB  # for larger batches, their words, and the freed buffers that are kept
_MOST_SCALE = 8  # of batches, with all of that
ARROW_BYTES = 48 * MIB  # importing pyarrow, of which processes share all but the next
ARROW_PRIVATE_BYTES = 20 * MIB
LONG_RECORD = MIB  # from here on, a record is claimed from the budget
LONGEST_RECORD = GIB  # also of a stretch of text that cannot be cut; offsets have 32 bits
BYTES_PER_UNCUT_BYTE = 22  # two copies here, and 20 for the arrays of whoever splits the text
BYTES_PER_WHOLE_RECORD_BYTE = 120  # as objects, as text in two processes, and as ids with places


def use_spare_memory() -> int:
    """For a task with much text. Returns how many times their ordinary size its batches may have.

    Each batch takes some hundred calls of Python on cold caches, so large ones are quicker.
    """
    if (spare := budget.spare_memory()) and interpreter.is_own():
        interpreter.keep_freed_buffers(spare // 8, on_huge_pages=True)
    return max(_MOST_SCALE * spare // SPARE_BYTES, 1)


@dataclass
class MemoryClaims:
    """What the layers of one read hold beyond the ordinary. The budget is asked for the sum."""

    sizes: dict[str, int] = field(default_factory=dict)

    def claim(self, holder: str, size: int, reason: str) -> None:
        """Declare that `holder` is about to hold `size` bytes, instead of what it held before."""
        self.release(holder)
        budget.claim(ORDINARY_BYTES + sum(self.sizes.values()) + max(size, 0), reason)
        self.sizes[holder] = max(size, 0)

    def release(self, holder: str) -> None:
        self.sizes.pop(holder, None)

    def nested(self) -> "MemoryClaims":
        """For a read inside this one, whose claims end with it."""
        return MemoryClaims({"outer": sum(self.sizes.values())})


@dataclass
class Held:
    """Something that must be held whole, such as a line, as it is gathered.

    If it outgrows the budget, its parts are dropped but still counted. So the budget that an error
    names is enough for it, and one that is past the limit is refused as such.
    """

    claims: MemoryClaims
    what: str  # as in "a record of a.jsonl"
    copies: int  # that its users make
    remedy: str
    size: int = 0
    parts: list[bytes | memoryview] = field(default_factory=list)
    beside: int | None = None  # once it has outgrown the budget, what else was held

    def add(self, part: bytes | memoryview) -> None:
        self.size += len(part)
        if self.size > LONG_RECORD:
            refuse_if_too_long(self.size, self.what, self.remedy)
            try:
                if self.beside is None:
                    self.claims.claim(self.what, self.copies * self.size, "")
            except budget.Shortfall as shortfall:
                self.beside, self.parts = shortfall.size - self.copies * self.size, []
        if self.beside is None:
            self.parts.append(part)

    def take(self) -> bytes:
        """All of it, which stays claimed until `release`."""
        if self.beside is not None:
            reason = f"for {self.what}, of {format_size(self.size)}"
            raise budget.Shortfall(self.beside + self.copies * self.size, reason)
        whole, self.parts, self.size = b"".join(self.parts), [], 0
        return whole

    def release(self) -> None:
        self.claims.release(self.what)


def refuse_if_too_long(size: int, what: str, remedy: str) -> None:
    if size > LONGEST_RECORD:
        limit = format_size(LONGEST_RECORD)
        raise Error(f"{what[0].upper()}{what[1:]} is longer than the limit of {limit}. {remedy}")


def whole_lines(
    blocks: Iterator[bytes], name: str, claims: MemoryClaims, copies: int
) -> Iterator[bytes]:
    """Blocks that end with a line feed. A long line comes alone, with room for `copies` of it."""
    line = Held(claims, f"a record of {name}", copies, "Check its format, or divide it.")
    for block in chain(blocks, [None]):
        if block is None:
            block = b"\n" * bool(line.size)
        if not (first_end := block.find(b"\n") + 1):
            line.add(block)
            continue
        last_end, is_long = block.rfind(b"\n") + 1, line.size + first_end > LONG_RECORD
        line.add(memoryview(block)[:first_end])
        if not is_long:
            line.parts.append(memoryview(block)[first_end:last_end])
        yield line.take()
        if is_long:
            line.release()
            yield block[first_end:last_end]
        line.add(block[last_end:])
