"""Searches UTF-8 text backwards for two neighbouring characters of chosen classes."""

from typing import final

from librt.vecs import vec
from mypy_extensions import i64, u8

from mmbpe.kernels.buffers import Array
from mmbpe.kernels.scan import decode_wide


@final
class SeamSearch:
    def __init__(self, classes: Array, class_count: i64, chosen: Array) -> None:
        self.classes = vec[u8](classes)  # by code point
        self.class_count = class_count
        self.chosen = vec[u8](chosen)  # by the left character's class, then the right one's

    def last_seam(self, data: bytes, before: i64) -> i64:
        """The last position under `before` that lies between a chosen pair, or 0."""
        classes, chosen, class_count = self.classes, self.chosen, self.class_count
        end: i64 = len(data)
        right: i64 = -1
        right_start: i64 = 0
        for at in range(min(before, end) - 1, -1, -1):
            code: i64 = data[at]
            if code > 127:
                if code < 0xC0:
                    continue
                code = decode_wide(data, at, end) >> 3
            left = i64(classes[code])
            if right >= 0 and chosen[left * class_count + right]:
                return right_start
            right, right_start = left, at
        return 0
