"""Refuses a tokenizer that a job could not even load within its budget, before it is loaded."""

from pathlib import Path
from typing import NamedTuple

from mmbpe.errors import Error
from mmbpe.runtime.budget import PROCESS_BYTES, budget_of
from mmbpe.runtime.run_options import RunOptions
from mmbpe.runtime.sizes import MIB, format_size, size_option
from mmbpe.tokenizer.formats.sentencepiece_reader import is_model_file
from mmbpe.tokenizer.formats.tiktoken_file import holds_ranks

_LEAST_WORTH_A_LOOK = MIB // 4  # a smaller file loads within what any process is allowed
_MOST_PER_BYTE = 510  # that `_memory_to_load` can come to
_ORDINARY_JOB_BYTES = 160 * MIB  # with Parquet input
_LOADS_IN_A_JOB = 3  # the driver's copy, a worker's, and the tables made from them


class LoadingBudget(NamedTuple):
    options: RunOptions
    besides: int = _ORDINARY_JOB_BYTES  # what the job needs, whatever its tokenizer

    def check(self, path: Path) -> None:
        """`path` is the tokenizer's main file."""
        if not path.is_file() or (size := path.stat().st_size) < _LEAST_WORTH_A_LOOK:
            return
        if PROCESS_BYTES + _MOST_PER_BYTE * size <= (budget := budget_of(self.options)):
            return
        need = _memory_to_load(path)
        if PROCESS_BYTES + need > budget:
            enough = PROCESS_BYTES + _LOADS_IN_A_JOB * need + self.besides
            raise Error(
                f"The memory budget, {format_size(budget)}, is too small to load {path}. "
                f"There is room for it with --memory {size_option(enough)}."
            )


def _holds_ranks(path: Path) -> bool:
    with path.open("rb") as file:
        return holds_ranks(file.readline(MIB))


def _memory_to_load(path: Path) -> int:
    """An upper estimate from the file's punctuation, which is far quicker than parsing it."""
    is_streamed = path.suffix.lower() == ".json" and path.stem not in ("vocab", "encoder")
    if is_streamed:  # a name with its id, a part of a merge, and a space that only indents
        per_byte, per_mark = 2, {b":": 160, b",": 20, b" ": -2}
    elif is_model_file(path) and not _holds_ranks(path):  # a piece has two tags that look like this
        per_byte, per_mark = 6, {b"\n": 220}
    else:  # a merge with its parts and its token, as objects
        per_byte, per_mark = 10, {b"\n": 500, b'":': 500}
    need = 0
    with path.open("rb") as file:
        while block := file.read(MIB):
            need += per_byte * len(block)
            need += sum(size * block.count(mark) for mark, size in per_mark.items())
    return need
