"""The E step: how often each piece is expected in the words, summed exactly by the workers."""

from dataclasses import dataclass

import numpy as np

from mmbpe.kernels.lattice import Lattice
from mmbpe.runtime import progress
from mmbpe.runtime.arrays import Float64s, Int32s, Int64s, view
from mmbpe.runtime.budget import claim, table_memory
from mmbpe.runtime.sizes import counted
from mmbpe.tokenizer.model import Model
from mmbpe.training.weighted_chunks import WeightedChunk

_MOST_TEXT_BITS = 45  # with the 16 bits of a use and with rounding, a sum stays within 63
_COPIES = 3  # of the arrays in a worker: as they are sent, in the job, and in the kernel
_BYTES_PER_PAGE_SYMBOL = 16


def count_shift(text_bytes: int) -> int:
    """How many low bits of the words' counts have to go. None, below 32 TiB of weighted text."""
    return max(text_bytes.bit_length() - _MOST_TEXT_BITS, 0)


@dataclass(frozen=True)
class CountUses:
    """Gives the uses by piece, in the kernel's fixed point."""

    start: Model
    trie: Int32s
    probabilities: Float64s
    shift: int

    def __call__(self, sources: list[WeightedChunk]) -> Int64s:
        tables = _COPIES * (self.trie.nbytes + 2 * self.probabilities.nbytes)
        page = _BYTES_PER_PAGE_SYMBOL * max(source.chunk.longest_word for source in sources)
        candidates = counted(len(self.probabilities), "candidate piece")
        claim(page + tables - table_memory(), f"for {candidates}")
        alphabet, lattice = self.start.alphabet(), Lattice(self.trie, self.probabilities)
        for source in sources:
            for words in source.read():
                symbols = view(alphabet.spell_words(words.data, words.bounds), np.int32)
                # Rounded up, so that no word is left out.
                lattice.add_words(symbols, -(-words.counts >> self.shift))
            progress.advance(source.chunk.symbols)
        return view(lattice.uses, np.int64)
