"""Finds the few places where a Unicode normal form may change a text."""

from collections.abc import Callable
from typing import Final, final

from librt.strings import read_u64_le
from librt.vecs import append, vec
from mypy_extensions import i32, i64, u8, u64

from mmbpe.kernels.buffers import Array
from mmbpe.kernels.lanes import TOPS, first_lane
from mmbpe.kernels.scan import decode_wide

_CODE_POINTS: Final = 0x110000
_UNSEEN: Final = 0
_INERT: Final = 1
_DOUBTFUL: Final = 2
_LEAST_GAP: Final = 256  # bytes between two spans, since each costs its caller about as much


@final
class DoubtFinder:
    def __init__(self, is_inert: Callable[[str], bool]) -> None:
        """An inert character stays as it is and joins nothing before it. All of ASCII must be."""
        self.is_inert = is_inert
        self.kinds = vec[u8]([_UNSEEN] * _CODE_POINTS)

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
        assert len(kinds) == _CODE_POINTS
        while at < end:
            eight = read_u64_le(data, at) if at + 8 <= end else u64(0x80)
            four = i64(eight & 0xFFFFFFFF)
            if four & 0x80 == 0:
                at += i64(8) if eight & TOPS == 0 else first_lane(eight & TOPS)
                continue
            if four & 0xE0 == 0xC0:
                code: i64 = (four & 31) << 6 | four >> 8 & 63
                size: i64 = 2
            elif four & 0xF0 == 0xE0:
                code, size = (four & 15) << 12 | four >> 2 & 63 << 6 | four >> 16 & 63, 3
            else:
                wide = decode_wide(data, at, end) if i64(data[at]) > 127 else i64(1)
                code, size = wide >> 3, wide & 7
            if kinds[code] != _INERT:
                if kinds[code] == _UNSEEN:
                    kinds[code] = u8(_INERT if self.is_inert(chr(code)) else _DOUBTFUL)
                if kinds[code] == _DOUBTFUL:
                    break
            at += size
        return at
