"""Cuts added tokens out of text, by the rules of Hugging Face's `AddedVocabulary`."""

from typing import Final, final

from librt.strings import BytesWriter, read_u64_le
from librt.vecs import append, vec
from mypy_extensions import i32, i64, u64

from mmbpe.kernels.buffers import Array
from mmbpe.kernels.lanes import ONES, TOPS, first_lane

# A token's flags.
LSTRIP: Final = 1
RSTRIP: Final = 2
SINGLE_WORD: Final = 4
# A character's classes.
WHITESPACE: Final = 1
WORD: Final = 2


@final
class TokenFinder:
    """A trie of the tokens. It changes no state of its own, so threads may share one."""

    def __init__(self, spellings: list[bytes], flags: bytes, classes: bytes) -> None:
        """`flags` goes by token, and `classes` by code point; it is read only if a flag is set.

        A token with an empty spelling is never found.
        """
        self.flags = flags
        self.classes = classes
        # Bytes that no token holds share column 0, which keeps the rows short.
        columns = [0] * 256
        used = sorted(set(b"".join(spellings)))
        for index, byte in enumerate(used):
            columns[byte] = index + 1
        width = len(used) + 1
        # A node is where its row starts: a child for each column (0: none), then its token or -1.
        empty_row = [0] * width + [-1]
        nodes = list(empty_row)
        for token, spelling in enumerate(spellings):
            node = 0
            for byte in spelling:
                cell = node + columns[byte]
                if nodes[cell] == 0:
                    nodes[cell] = len(nodes)
                    nodes.extend(empty_row)
                node = nodes[cell]
            if nodes[node + width] < 0:
                nodes[node + width] = token
        self.width: i64 = width
        self.columns = vec[i32](columns)
        self.nodes = vec[i32](nodes)
        self.first_nodes = vec[i32]([nodes[column] for column in columns])
        # Most tokenizers' tokens begin with `<` or `[`, and two bytes are sought eight at a time.
        firsts = sorted({spelling[0] for spelling in spellings if spelling})
        self.leaps = 0 < len(firsts) <= 2
        self.lowest: i64 = firsts[0] if firsts else 0
        self.highest: i64 = firsts[-1] if firsts else 0

    def cut(
        self, data: bytes, bounds_array: Array, tokens_array: Array, wanted: bytes
    ) -> tuple[bytes, vec[i32], vec[i32], vec[i32]]:
        """Cut runs of text, each followed by a token or -1 (both int32), at the tokens in them.

        The leftmost match counts, and the longest there. If its token is not `wanted` it stays
        text, and the search goes on behind it. Returns the text that is left, the new runs'
        bounds and tokens, and for each old bound its index among the new.
        """
        bounds = vec[i32](bounds_array)
        tokens = vec[i32](tokens_array)
        columns, nodes, first_nodes, width = self.columns, self.nodes, self.first_nodes, self.width
        leaps, lows, highs = self.leaps, ONES * u64(self.lowest), ONES * u64(self.highest)
        text = BytesWriter()
        taken = i64(bounds[0])  # the text before this is written out, or went with a token
        new_bounds = vec[i32]([0])
        new_tokens = vec[i32]()
        places = vec[i32]([0])
        for run in range(len(tokens)):
            run_start = i64(bounds[run])
            run_end = i64(bounds[run + 1])
            position = run_start
            while position < run_end:
                while leaps and position + 8 < run_end:
                    word = read_u64_le(data, position)
                    low, high = word ^ lows, word ^ highs
                    marks = ((low - ONES) & ~low | (high - ONES) & ~high) & TOPS
                    if marks != 0:
                        position += first_lane(marks)
                        break
                    position += 8
                start = position
                position += 1
                node = i64(first_nodes[data[start]])
                if node == 0:
                    continue
                token: i64 = -1
                ahead = position
                while node != 0:
                    if nodes[node + width] >= 0:
                        token = i64(nodes[node + width])
                        position = ahead
                    if ahead == run_end:
                        break
                    column = i64(columns[data[ahead]])
                    node = i64(nodes[node + column])
                    ahead += 1
                if token < 0 or wanted[token] == 0:
                    continue
                flags: i64 = self.flags[token]
                if flags & SINGLE_WORD and (
                    (start > run_start and self._is(WORD, data, _previous(data, start)))
                    or (position < run_end and self._is(WORD, data, position))
                ):
                    continue
                if flags & LSTRIP:
                    least = max(taken, run_start)
                    while start > least and self._is(WHITESPACE, data, _previous(data, start)):
                        start = _previous(data, start)
                _copy(data, taken, start, text)
                new_bounds = append(new_bounds, i32(len(text)))
                new_tokens = append(new_tokens, i32(token))
                taken = position
                if flags & RSTRIP:
                    while taken < run_end and self._is(WHITESPACE, data, taken):
                        taken += _length(data[taken])
            new_bounds = append(new_bounds, i32(len(text) + run_end - taken))
            new_tokens = append(new_tokens, tokens[run])
            places = append(places, i32(len(new_tokens)))
        end = i64(bounds[len(tokens)])
        if taken == 0 and end == len(data):  # most text has no token, and is not copied
            return data, new_bounds, new_tokens, places
        _copy(data, taken, end, text)
        return text.getvalue(), new_bounds, new_tokens, places

    def _is(self, wanted_class: i64, data: bytes, position: i64) -> bool:
        """Whether the character that begins at `position` is in the class."""
        code: i64 = data[position]
        length = _length(code)
        if length > 1:
            code &= 0x7F >> length
            for index in range(position + 1, position + length):
                byte: i64 = data[index]
                code = code << 6 | byte & 0x3F
        classes: i64 = self.classes[code]
        return classes & wanted_class != 0


def _length(first_byte: i64) -> i64:
    return 1 if first_byte < 0x80 else 2 if first_byte < 0xE0 else 3 if first_byte < 0xF0 else 4


def _previous(data: bytes, position: i64) -> i64:
    """Where the character before `position` begins."""
    position -= 1
    while 0x80 <= data[position] < 0xC0:
        position -= 1
    return position


def _copy(data: bytes, start: i64, end: i64, text: BytesWriter) -> None:
    if start < end:
        text.write(data[start:end])
