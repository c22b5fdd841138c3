"""The limit on a word's length, which no memory budget lifts."""

import numpy as np

from mmbpe.pretokenize.cuts import Cutter
from mmbpe.runtime.arrays import Int32s
from mmbpe.runtime.budget import PastLimit
from mmbpe.runtime.sizes import format_size
from mmbpe.store.store_layout import MOST_WORD_BYTES


class WordLimitCutter(Cutter):
    """With it, reading refuses a word that is too long even where it cannot hold the word."""

    def word_bounds(self, text: bytes) -> Int32s:
        return self.splitter.split(text, np.array([0, len(text)], np.int32)).bounds

    def check_word(self, file_name: str, size: int, start: bytes) -> None:
        if size > MOST_WORD_BYTES:
            raise PastLimit(
                f"{file_name} has a word of {format_size(size)} that begins "
                f"{start[:20].decode(errors='ignore')!r}; the limit is "
                f"{format_size(MOST_WORD_BYTES)}. Use a --pattern that splits it, or "
                "--max-doc-chars."
            )

    def check_words(self, file_name: str, data: bytes, bounds: Int32s) -> None:
        if len(data) > MOST_WORD_BYTES:
            longest = int(np.diff(bounds).argmax())
            start, end = bounds[longest : longest + 2].tolist()
            self.check_word(file_name, end - start, data[start : start + 20])
