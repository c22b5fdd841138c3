"""Says which columns were chosen, and what that choice leaves out or runs together."""

import re
import shlex
from collections import Counter
from collections.abc import Iterable, Sequence
from itertools import islice

from mmbpe.corpus.reading.columns import SAMPLE_RECORDS, is_prose, leaves, quoted, steps_of
from mmbpe.corpus.reading.reading import Reading
from mmbpe.corpus.reading.records import inside
from mmbpe.runtime.sizes import MIB

MUCH = 0.2  # of a file's text
_RECORDS_TO_TRUST = 8  # if that many leave nothing out, no more are parsed
_CONVERSATION = re.compile(
    r"(?i)(messages|conversations?|turns|chat|chosen|dialog(ue)?|content)\[\]|^\["
)


def text_sizes(records: Iterable[object], columns: Sequence[str]) -> Counter[str]:
    """The bytes of text at each path of the first records. Of other columns, only prose counts."""
    sizes: Counter[str] = Counter()
    for count, record in enumerate(islice(records, SAMPLE_RECORDS), 1):
        for path, value in leaves(record):
            if isinstance(value, str) and (is_taken(path, columns) or is_prose(value)):
                sizes[path] += len(value.encode(errors="replace"))
        if sizes.total() > MIB or (count == _RECORDS_TO_TRUST and not _others(sizes, columns)):
            break
    return sizes


def is_taken(path: str, columns: Sequence[str]) -> bool:
    """Whether `path` is one of `columns`, or lies inside or around one."""
    return path in columns or any(
        all(map(str.__eq__, steps_of(path), steps_of(column)))
        for column in columns
        if column != "."
    )


def share_left_out(sizes: Counter[str], columns: Sequence[str]) -> float:
    return round(sum(map(sizes.__getitem__, _others(sizes, columns))) / max(sizes.total(), 1), 3)


def wants_sizes(reading: Reading) -> bool:
    """Only the first piece of a file is looked at."""
    return not (reading.start or reading.records_before or reading.recipe.whole_records)


def note_columns(reading: Reading, columns: Sequence[str], sizes: Counter[str] | None) -> None:
    """Have the summary name the columns that the user did not, and doubt them where it must."""
    recipe, statistics, name = reading.recipe, reading.statistics, reading.source.name
    if sizes:
        statistics.left_out = share_left_out(sizes, columns)
    if recipe.whole_records or (recipe.columns and not recipe.columns_chosen):
        return
    column = inside(recipe.records, columns[0])
    statistics.columns = [quoted([column])]
    statistics.column_files = {quoted([column]): name}
    if sizes and statistics.left_out >= MUCH:
        wanted = {columns[0], *_others(sizes, columns)[:3]}
        paths = [
            inside(recipe.records, path) for path in {**sizes, columns[0]: 0} if path in wanted
        ]
        options = " ".join(f"--column {shlex.quote(path[:80])}" for path in paths)
        statistics.doubt(
            "column",
            f"The column {quoted([column])} leaves out about {statistics.left_out:.0%} of the text "
            f"in {name}. To take that too, pass {options}; or name the one that you mean.",
        )
    if sizes is not None and "[]" in column and not _CONVERSATION.search(column):
        path = f"{recipe.records}[]." * bool(recipe.records) + column.rpartition("[]")[0]
        statistics.doubt(
            "records",
            f"In {name}, the items of {quoted([path])} make one document. Pass --records "
            f"{shlex.quote(path)} to make each a document, or --column {shlex.quote(column)} to "
            "join them.",
        )


def _others(sizes: Counter[str], columns: Sequence[str]) -> list[str]:
    return [path for path, size in sizes.most_common() if size and not is_taken(path, columns)]
