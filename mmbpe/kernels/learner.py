"""Learns merges, one at a time, from words held in memory."""

from typing import Final, final

from librt.vecs import append, vec
from mypy_extensions import i32, i64

from mmbpe.kernels.buffers import Array, assert_within, with_room
from mmbpe.kernels.pair_counts import PairCounts
from mmbpe.kernels.pair_heap import PairHeap, beats
from mmbpe.kernels.pairs import BREAK, ID_BITS, ID_MASK, pair_key
from mmbpe.kernels.vocabulary import Vocabulary

# At their peak, with what the constructor is given and with the slack of growing arrays.
BYTES_PER_SYMBOL: Final = 44
BYTES_PER_RECORD: Final = 160

_BLOCK: Final = 256  # places fetched at a time
_INSIDE: Final = -2
_LEFT: Final = 0
_RIGHT: Final = 1
_INSISTED_ON: Final = -1


def keys_at_seam(contact: i64, key: i64, merged: i64) -> tuple[i64, i64]:
    """The pair that stood at a contact before `key` became `merged`, and the one there now."""
    neighbour, left, right = contact >> 1, key >> ID_BITS, key & ID_MASK
    if contact & 1 == _RIGHT:
        return pair_key(right, neighbour), pair_key(merged, neighbour)
    return pair_key(right if neighbour == merged else neighbour, left), pair_key(neighbour, merged)


@final
class Learner:
    """Follows only the pairs that beat the floor, and stops when none of them does."""

    def __init__(
        self,
        symbols: Array,
        weights: Array,
        vocabulary: Vocabulary,
        floor_count: i64,
        floor_key: i64,
    ) -> None:
        """`symbols` is a stream of words (int32), and `weights` has one int64 for each word."""
        self.vocabulary = vocabulary
        self.floor_count, self.floor_key = floor_count, floor_key
        # A token's id stands in its first and its last cell, and it covers `spans[id]` cells. No
        # cell inside a token holds an id that once began there. Index -1 wraps to the last BREAK.
        self.cells = vec[i32](symbols)
        self.spans = vec[i32]([1] * len(vocabulary))
        self.cell_weights = vec[i64]([0] * len(self.cells))
        # A pair that is followed has a record: its exact count, and a stretch of `places` that
        # lists, in ascending order, every cell where it began. Some of those have changed since.
        self.record_of = PairCounts(1 << 29)  # by key; record 0 stands for every other pair
        self.counts = vec[i64]([0])
        self.places_end = vec[i32]([0])  # a record's stretch begins where the one before ends
        self.places = vec[i32]()
        self.heap = PairHeap()  # its counts may be out of date, but never too low
        # Scratch for one merge. A contact is a neighbouring token and the side that it is on:
        # `2 * id + side`. The next three are indexed by it, and are all zero between merges.
        self.contact_weights = vec[i64]([0] * (2 * len(vocabulary)))
        self.contact_sizes = vec[i32]([0] * (2 * len(vocabulary)))
        self.contact_cursors = vec[i32]([0] * (2 * len(vocabulary)))
        self.contacts = vec[i32]()
        self.last_count: i64 = 0
        self.fetched: i64 = 0  # keeps the loads that warm the cache from being optimised away
        self._index_pairs(vec[i64](weights))

    def records(self) -> int:
        return len(self.counts)

    def step(self) -> i64:
        """Merge the best pair and return its key, or -1 if no pair beats the floor."""
        while self.heap.size > 0:
            noted_count, key = self.heap.pop()
            record = self.record_of.count_of(key)
            count = self.counts[record]
            if count < noted_count:
                if self._beats_floor(count, key):
                    self.heap.push(count, key)
            elif self.vocabulary.within_limits(key) and self.vocabulary.is_learnable(key):
                self.last_count = count
                first, last = self.join(key, record)
                self.follow_new_pairs(key, record, first, last)
                return key
        return -1

    def _beats_floor(self, count: i64, key: i64) -> bool:
        return count > 0 and beats(count, key, self.floor_count, self.floor_key)

    def _add_record(self, key: i64, count: i64, places_end: i64) -> i64:
        record = len(self.counts)
        self.record_of.make_room(1)
        self.record_of.add(key, record)
        self.counts = append(self.counts, count)
        self.places_end = append(self.places_end, i32(places_end))
        return record

    def _index_pairs(self, weights: vec[i64]) -> None:
        cells = self.cells
        record_at = vec[i32]([0] * len(cells))
        keys = vec[i64]([0])
        word: i64 = 0
        for cell in range(len(cells) - 1):
            left, right = i64(cells[cell]), i64(cells[cell + 1])
            self.cell_weights[cell] = weights[word]
            if left | right >= 0:
                key = pair_key(left, right)
                record = self.record_of.count_of(key)
                if record == 0:
                    record = self._add_record(key, 0, 0)
                    keys = append(keys, key)
                record_at[cell] = i32(record)
                self.counts[record] += weights[word]
                self.places_end[record] += 1
            word += i64(left == BREAK)

        # `places_end` goes from sizes to starts, and reaches the ends as the places are filled in.
        places_end = self.places_end
        size: i32 = 0
        for record in range(1, len(keys)):
            places_end[record], size = size, size + places_end[record]
            if self._beats_floor(self.counts[record], keys[record]):
                self.heap.push(self.counts[record], keys[record])
        # A merged pair makes at most two new ones.
        self.places = vec[i32]([0] * (3 * i64(size)))
        for cell in range(len(cells)):
            record = i64(record_at[cell])
            if record > 0:
                self.places[i64(places_end[record])] = i32(cell)
                places_end[record] += 1

    def join(self, key: i64, record: i64) -> tuple[i64, i64]:
        """The first half of a merge. Returns the stretch of `places` where the new token is."""
        left, right = key >> ID_BITS, key & ID_MASK
        merged = self.vocabulary.add(key)
        self.spans = append(self.spans, self.spans[left] + self.spans[right])
        for _ in range(2):
            self.contact_weights = append(self.contact_weights, 0)
            self.contact_sizes = append(self.contact_sizes, 0)
            self.contact_cursors = append(self.contact_cursors, 0)
        first = i64(self.places_end[record - 1])
        return first, self._rewrite_cells(left, right, merged, first, i64(self.places_end[record]))

    def follow_new_pairs(self, key: i64, record: i64, first: i64, last: i64) -> None:
        """The second half of a merge."""
        merged = i64(len(self.spans)) - 1
        contacts = self.gather_contacts(merged, first, last)
        for index in range(contacts):
            self._move_count(i64(self.contacts[index]), key, merged)
        self._list_new_places(merged, first, last)
        for index in range(contacts):
            contact = i64(self.contacts[index])
            self.forget(contact)
            self.contact_cursors[contact] = 0
        self.counts[record] = 0

    def insist_on(self, contact: i64) -> None:
        """Between the halves: have this contact's new pair followed, whatever its count."""
        self.contact_cursors[contact] = _INSISTED_ON

    def forget(self, contact: i64) -> None:
        self.contact_weights[contact] = 0
        self.contact_sizes[contact] = 0

    def _rewrite_cells(self, left: i64, right: i64, merged: i64, first: i64, last: i64) -> i64:
        """Merge where the pair still stands, and keep only those places. Returns their end."""
        cells, places = self.cells, self.places
        left_span, span = i64(self.spans[left]), i64(self.spans[merged])
        kept = first
        for start in range(first, last, _BLOCK):
            end = min(start + _BLOCK, last)
            for index in range(kept, self._still_standing(left, right, start, end, kept)):
                cell = i64(places[index])
                if i64(cells[cell]) == left:  # in `aaa`, the first merge takes from the second
                    cells[cell + left_span] = _INSIDE
                    cells[cell] = cells[cell + span - 1] = i32(merged)
                    places[kept] = i32(cell)
                    kept += 1
        return kept

    def _still_standing(self, left: i64, right: i64, first: i64, last: i64, kept: i64) -> i64:
        """Move the places where the pair stands to `kept`, and return their end.

        With no branch, so that the cache misses overlap.
        """
        cells, places, weights = self.cells, self.places, self.cell_weights
        left_span = i64(self.spans[left])
        fetched: i64 = 0
        for index in range(first, last):
            cell = i64(places[index])
            assert_within(cell, len(cells))
            assert_within(cell, len(weights))
            fetched ^= i64(cells[cell]) ^ weights[cell]
        self.fetched = fetched
        for index in range(first, last):
            cell = i64(places[index])
            places[kept] = i32(cell)
            kept += i64(i64(cells[cell]) ^ left | i64(cells[cell + left_span]) ^ right == 0)
        return kept

    def gather_contacts(self, merged: i64, first: i64, last: i64) -> i64:
        """Sum up the new token's neighbours, and return how many `contacts` there are."""
        self.contacts = with_room(self.contacts, len(self.contact_sizes))
        cells, places, span = self.cells, self.places, i64(self.spans[merged])
        contacts: i64 = 0
        for index in range(first, last):
            cell = i64(places[index])
            weight = self.cell_weights[cell]
            before, after = i64(cells[cell - 1]), i64(cells[cell + span])
            if before != BREAK:
                contacts = self._note_contact(2 * before + _LEFT, weight, contacts)
            if after != BREAK and after != merged:  # two new tokens meet once, on the left
                contacts = self._note_contact(2 * after + _RIGHT, weight, contacts)
        return contacts

    def _note_contact(self, contact: i64, weight: i64, contacts: i64) -> i64:
        self.contacts[contacts] = i32(contact)
        self.contact_weights[contact] += weight
        self.contact_sizes[contact] += 1
        return contacts + i64(self.contact_sizes[contact] == 1)

    def _move_count(self, contact: i64, key: i64, merged: i64) -> None:
        """Take a contact's weight from the pair that stood at its seam, and start the new pair."""
        weight = self.contact_weights[contact]
        old_key, new_key = keys_at_seam(contact, key, merged)
        record = self.record_of.count_of(old_key)
        if record > 0:
            self.counts[record] -= weight
        may_win = self._beats_floor(weight, new_key)
        if may_win or self.contact_cursors[contact] == _INSISTED_ON:
            start = self.places_end[-1]
            self.contact_cursors[contact] = start
            self._add_record(new_key, weight, i64(start + self.contact_sizes[contact]))
        if may_win:
            self.heap.push(weight, new_key)

    def _list_new_places(self, merged: i64, first: i64, last: i64) -> None:
        cells, places, span = self.cells, self.places, i64(self.spans[merged])
        for index in range(first, last):
            cell = i64(places[index])
            before, after = i64(cells[cell - 1]), i64(cells[cell + span])
            if before != BREAK:
                self._list_place(2 * before + _LEFT, cell - i64(self.spans[before]))
            if after != BREAK:
                self._list_place(2 * after + _RIGHT, cell)

    def _list_place(self, contact: i64, cell: i64) -> None:
        cursor = self.contact_cursors[contact]
        if cursor > 0:  # else the new pair is not followed
            self.places[i64(cursor)] = i32(cell)
            self.contact_cursors[contact] = cursor + 1
