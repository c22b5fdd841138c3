"""Regroups blocks into whole lines, for the formats that have a record to a line."""

from collections.abc import Callable, Iterator
from itertools import chain

from mmbpe.corpus.reading.claims import refuse_if_too_long
from mmbpe.corpus.reading.reading import Reading
from mmbpe.corpus.reading.unheld import UnheldText
from mmbpe.runtime.sizes import MIB, format_size

LONG_LINE = MIB  # from here on, a line is claimed from the budget


def whole_lines(
    reading: Reading,
    blocks: Iterator[bytes],
    copies: int,
    parsing: Callable[[bytes], int] = lambda _: 0,
) -> Iterator[bytes]:
    """Blocks that end with a line feed. A long line comes alone, with room for `copies` of it.

    `parsing` gives the most that the caller claims besides, for some part of a line.
    """
    held: list[bytes | memoryview] = []
    size = 0  # of the line so far, which is measured to its end even if it cannot be held
    unheld, later = None, 0
    name = reading.source.name
    for block in chain(blocks, [None]):
        if block is None:
            if not size:
                return
            block = b"\n"
        first_end = block.find(b"\n") + 1
        size += first_end or len(block)
        is_long = size > LONG_LINE
        if is_long:
            refuse_if_too_long(size, f"A record of {name}", "Check its format, or divide it.")
            if unheld or not reading.claims.can_hold("record", copies * size):
                unheld = unheld or UnheldText(reading)
                for part in (*held, block[: first_end or None]):
                    unheld.add(part)
                    later += parsing(bytes(part))
                held.clear()
                if not first_end:
                    continue
                reason = f"for a record of {format_size(size)} in {name}"
                reading.claims.admit("record", copies * size, reason, later + unheld.finish())
                block, first_end, unheld, later = block[first_end - 1 :], 1, None, 0
        if not first_end:
            held.append(block)
            continue
        last_end = block.rfind(b"\n") + 1
        held.append(memoryview(block)[: first_end if is_long else last_end])
        ready = [b"".join(held)]
        held, size = [block[last_end:]], len(block) - last_end
        yield ready.pop()
        if is_long:
            reading.claims.release("record")
            yield block[first_end:last_end]
