"""The limits on splitting rules, which come from files that anyone may have written."""

from mmbpe.runtime.budget import PastLimit, claim
from mmbpe.runtime.sizes import MIB

MOST_STAGES = 256
MOST_REGEXES = 32
LONGEST_REGEX = 500_000  # as saved, `[[:alpha:]]` alone takes over 10,000
MOST_REGEX_PARTS = 200_000
MOST_GROWTH = 32
LONGEST_SOUGHT_TOKEN = 4096  # each place in a text may be compared with so many bytes

# Every job has room for a text whose spaces became `▁`, and for a batch of four times its size.
ORDINARY_GROWTH, _ORDINARY_SIZE = 3, 2 * MIB
_COPIES_TO_SPLIT, _COPIES_TO_REWRITE = 22, 3
_GROWTH_OF_NFKC = 11  # for which the copies to split leave room
_READER_BYTES = 64 * MIB  # a claim is for the whole task, whose reader may have loaded pyarrow


def require_within(limit: int, amount: int, what: str) -> None:
    """`what` has a place for the amount, as in "a token has {} bytes"."""
    if amount > limit:
        raise PastLimit(f"{what.replace('{}', f'{amount:,}', 1)}, and the limit is {limit:,}.")


def admit_growth(before: int, now: int, further: int = 1) -> None:
    """The rules have made `now` bytes of `before`, and the next stage may multiply them further."""
    if now > MOST_GROWTH * before:
        raise PastLimit(
            f"The tokenizer's rules make a text over {MOST_GROWTH} times as long, which is the "
            "limit. Check its normalizer and pre_tokenizer."
        )
    need = _COPIES_TO_SPLIT * (now - max(ORDINARY_GROWTH * before, _ORDINARY_SIZE))
    if further > _GROWTH_OF_NFKC:
        need = max(need, _COPIES_TO_REWRITE * further * now - _COPIES_TO_SPLIT * _ORDINARY_SIZE)
    if need > 0:
        claim(_READER_BYTES + need, "for text that the tokenizer's rules make longer")
