"""One column of a cache, or of the bases of a view, which may have stored it in other types."""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from mmbpe.cache.columns.stored import columns_in
from mmbpe.cache.columns.values import array_of, arrow_type, taken, type_name
from mmbpe.corpus.columns import plain_name, quoted
from mmbpe.corpus.records import widened
from mmbpe.errors import Error
from mmbpe.runtime.arrays import Int64s


class ColumnReader:
    def __init__(self, bases: Sequence[tuple[Path, str]], name: str) -> None:
        """Each base is its path and its identity."""
        self._bases, self.stored = [base for base, _ in bases], []
        for base, identity in bases:
            columns = columns_in(base, identity)
            # As in the reader, a name that is not there may be so in another letter case.
            alike = (each for each in columns if plain_name(each) == plain_name(str(name)))
            if (found := name if name in columns else next(alike, None)) is None:
                known = ", ".join(quoted([each]) for each in columns)
                raise Error(
                    f"{base} has no column {quoted([str(name)])}. "
                    + (f"Its columns are {known}. " if columns else "It has no columns. ")
                    + "To add one to a cache that `mmbpe encode` made, run the same command with "
                    "--keep: nothing is tokenized again. An export or an import takes no more."
                )
            self.stored.append(columns[found])
        self.kinds = {kind for column in self.stored for kind in column.kinds}
        self.type = type_name(self.kinds)

    def at(self, which: Int64s, numbers: Int64s, most_bytes: float = math.inf) -> Any:
        """An array with the value of document `numbers[i]` of base `which[i]`, in any order."""
        from mmbpe.corpus.formats.arrow_values import pa

        steps = np.diff(which)
        is_in_order = ((steps > 0) | ((steps == 0) & (np.diff(numbers) >= 0))).all()
        if not is_in_order:
            order = np.lexsort((numbers, which))
            return taken(self.at(which[order], numbers[order], most_bytes), order.argsort())
        found = [pa.nulls(0, arrow_type(self.type))]
        for base in np.flatnonzero(np.bincount(which)).tolist():
            own = numbers[slice(*which.searchsorted([base, base + 1]))]
            array = self.stored[base].values(self._bases[base], own, most_bytes)
            most_bytes -= array.nbytes
            if (own_type := self.stored[base].type) != self.type:
                values = array.to_pylist()
                if own_type == "float32":
                    values = [value and widened(value) for value in values]
                array = array_of(values, self.type)
            found.append(array)
        return pa.concat_arrays(found)
