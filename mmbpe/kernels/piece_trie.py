"""Builds the double-array trie in which `Lattice` looks pieces up.

A node's child for a symbol is in the slot `base + symbol`, and no two nodes share a base. So a step
is one look-up with no probing: the child exists if that slot holds the same symbol.
"""

from typing import Final, final

from librt.vecs import append, vec
from mypy_extensions import i32, i64

from mmbpe.kernels.buffers import Array, with_room
from mmbpe.kernels.pairs import BREAK

# The cells of a slot. All three are 0 in a free one.
SLOT_CELLS: Final = 3
MARK: Final = 0  # the symbol that leads here, plus `MARK_OFFSET`
BASE: Final = 1  # 0 for a leaf
PIECE: Final = 2  # that ends here, or 0. Those of one symbol are not noted.
MARK_OFFSET: Final = 2  # so that neither a symbol nor a BREAK matches a free slot


def build_trie(symbols: Array, starts: Array, pieces: Array, alphabet_size: i64) -> vec[i32]:
    """The cells for `pieces`, which are ids in the order of their spellings. All are int32.

    Piece k is spelled from `symbols[starts[k]]` up to a BREAK. The root's base is 0.
    """
    nodes = _Nodes(alphabet_size)
    nodes.add_pieces(vec[i32](symbols), vec[i32](starts), vec[i32](pieces))
    return nodes.cells(nodes.bases())


@final
class _Nodes:
    """The trie as linked lists. Node s is that of the symbol s alone, so 0 is no node's child."""

    def __init__(self, alphabet_size: i64) -> None:
        self.alphabet_size = alphabet_size
        self.symbol = vec[i32]([i32(symbol) for symbol in range(alphabet_size)])
        self.piece = vec[i32]([0] * alphabet_size)
        self.first_child = vec[i32]([0] * alphabet_size)
        self.sibling = vec[i32]([0] * alphabet_size)

    def add_pieces(self, symbols: vec[i32], starts: vec[i32], pieces: vec[i32]) -> None:
        for piece in pieces:
            position = i64(starts[i64(piece)])
            node = i64(symbols[position])
            while symbols[position + 1] != BREAK:
                position += 1
                child = i64(self.first_child[node])  # in sorted order, only the newest can match
                if child == 0 or self.symbol[child] != symbols[position]:
                    self.sibling = append(self.sibling, i32(child))
                    child = len(self.symbol)
                    self.symbol = append(self.symbol, symbols[position])
                    self.piece = append(self.piece, 0)
                    self.first_child = append(self.first_child, 0)
                    self.first_child[node] = i32(child)
                node = child
            self.piece[node] = piece

    def bases(self) -> vec[i32]:
        """By node. Those with many children go first, and the others fill the gaps."""
        count = len(self.symbol)
        children = vec[i32]([0] * count)
        for node in range(count):
            child = i64(self.first_child[node])
            while child != 0:
                children[node] += 1
                child = i64(self.sibling[child])
        bases = vec[i32]([0] * count)
        taken = vec[i32]([1] * self.alphabet_size)  # by slot: 1 if it is full, | 2 if it is a base
        least: i64 = 1 << 21
        while least > 0:
            base: i64 = 0
            for node in range(count):
                if not least <= i64(children[node]) < 2 * least:
                    continue
                child = 1
                while child != 0:
                    base += 1
                    taken = with_room(taken, base + self.alphabet_size)
                    if taken[base] & 2 == 0:
                        child = i64(self.first_child[node])
                        while child != 0 and taken[base + i64(self.symbol[child])] & 1 == 0:
                            child = i64(self.sibling[child])
                bases[node] = i32(base)
                taken[base] |= 2
                child = i64(self.first_child[node])
                while child != 0:
                    taken[base + i64(self.symbol[child])] |= 1
                    child = i64(self.sibling[child])
            least >>= 1
        return bases

    def cells(self, bases: vec[i32]) -> vec[i32]:
        highest: i64 = 0
        for base in bases:
            highest = max(highest, i64(base))
        cells = vec[i32]([0] * (SLOT_CELLS * (highest + self.alphabet_size)))
        for node in range(len(bases)):
            if node < self.alphabet_size:
                cells[SLOT_CELLS * node + BASE] = bases[node]
            child = i64(self.first_child[node])
            while child != 0:
                cell = SLOT_CELLS * i64(bases[node] + self.symbol[child])
                cells[cell + MARK] = self.symbol[child] + MARK_OFFSET
                cells[cell + BASE] = bases[child]
                cells[cell + PIECE] = self.piece[child]
                child = i64(self.sibling[child])
        return cells
