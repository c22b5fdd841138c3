"""Finds the few places where a Unicode normal form may change a text."""

from collections.abc import Callable
from typing import Final, final

from librt.strings import read_u64_le
from librt.vecs import append, vec
from mypy_extensions import i32, i64, u8

from mmbpe.kernels.buffers import Array
from mmbpe.kernels.lanes import TOPS
from mmbpe.kernels.scan import decode_wide

_UNSEEN: Final = 0
_INERT: Final = 1
_DOUBTFUL: Final = 2
_LEAST_GAP: Final = 256  # bytes between two spans, since each costs its caller about as much


@final
class DoubtFinder:
    def __init__(self, is_inert: Callable[[str], bool]) -> None:
        """An inert character stays as it is and joins nothing before it. All of ASCII must be."""
        self.is_inert = is_inert
        self.kinds = vec[u8]([_UNSEEN] * 0x110000)

    def spans(self, data: bytes, text_bounds: Array) -> vec[i32]:
        """Starts and ends in turn. Each span lies in one text, and can be normalized by itself."""
        bounds, spans = vec[i32](text_bounds), vec[i32]()
        for text in range(len(bounds) - 1):
            first, end = i64(bounds[text]), i64(bounds[text + 1])
            spans_before: i64 = len(spans)
            at = first
            while (at := self._next_doubt(data, at, end)) < end:
                after = at + (decode_wide(data, at, end) & 7)
                if len(spans) > spans_before and at - i64(spans[len(spans) - 1]) < _LEAST_GAP:
                    spans[len(spans) - 1] = i32(after)
                else:
                    at = max(at - 1, first)  # the character before may be joined
                    while at > first and i64(data[at]) >> 6 == 2:
                        at -= 1
                    spans = append(append(spans, i32(at)), i32(after))
                at = after
        return spans

    def _next_doubt(self, data: bytes, at: i64, end: i64) -> i64:
        kinds = self.kinds
        while at < end:
            if i64(data[at]) < 128:
                at += i64(8) if at + 8 <= end and read_u64_le(data, at) & TOPS == 0 else i64(1)
                continue
            wide = decode_wide(data, at, end)
            code = wide >> 3
            if kinds[code] != _INERT:
                if kinds[code] == _UNSEEN:
                    kinds[code] = u8(_INERT if self.is_inert(chr(code)) else _DOUBTFUL)
                if kinds[code] == _DOUBTFUL:
                    break
            at += wide & 7
        return at
