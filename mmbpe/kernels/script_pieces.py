"""Whether a token holds a piece of some Unicode scripts."""

from bisect import bisect_right
from typing import final


@final
class ScriptPieces:
    def __init__(self, edges: list[int], beginnings: set[bytes]) -> None:
        """`edges` bound the runs of the scripts' code points. `beginnings` are the first two or
        three bytes of characters, which count as a piece at the end of a token."""
        self.edges, self.beginnings = edges, beginnings

    def __reduce__(self) -> tuple[object, ...]:
        return ScriptPieces, (self.edges, self.beginnings)

    def found_in(self, token: bytes) -> bool:
        for character in token.decode("utf-8", "ignore"):
            if bisect_right(self.edges, ord(character)) % 2 == 1:
                return True
        return token[-2:] in self.beginnings or token[-3:] in self.beginnings
