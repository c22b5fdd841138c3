"""Sizes and counts as people write and read them."""

import re
from fractions import Fraction

from mmbpe.errors import UsageError

KIB, MIB, GIB = 1 << 10, 1 << 20, 1 << 30

_SIZE = re.compile(r"(\d+(?:\.\d*)?|\.\d+)\s*([kmgtp]?)(?:i?b)?", re.IGNORECASE)


def parse_size(size: int | str, option: str) -> int:
    """Bytes, from a number or from text such as `512M` or `1.5GiB`. Every unit is binary."""
    match = _SIZE.fullmatch(str(size).strip())
    if match is None:
        raise UsageError(f"{option} {size!r} is not a size. Write it like 512M, 2G or 1.5GiB.")
    return int(Fraction(match[1]) * (1 << 10 * " kmgtp".index(match[2].lower() or " ")))


def size_option(size: int) -> str:
    """The least whole number of MiB that holds `size`, spelled as an option takes it: `301M`."""
    return f"{-(-size // MIB)}M"


def format_size(size: float) -> str:
    """`1536` gives `1.5 KiB`."""
    for unit in ("B", "KiB", "MiB", "GiB"):
        if size < 1024:
            return f"{size:.0f} B" if unit == "B" else f"{size:.1f} {unit}"
        size /= 1024
    return f"{size:.1f} TiB"


def counted(number: int, noun: str) -> str:
    """`counted(1200, "file")` gives `1,200 files`."""
    return f"{number:,} {noun}{'' if number == 1 else 's'}"
