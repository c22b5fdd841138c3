"""Refuses a tokenizer that is too large: for a job's budget, or for any."""

from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

import numpy as np

from mmbpe.errors import Error
from mmbpe.kernels.pairs import MOST_IDS
from mmbpe.pretokenize.limits import LONGEST_SOUGHT_TOKEN, MOST_GROWTH, require_within
from mmbpe.pretokenize.normalizers import growth_of, token_spellings
from mmbpe.pretokenize.rules import MarkSpaces, Replace, SplitRules
from mmbpe.pretokenize.splitter import Splitter, trie_nodes
from mmbpe.runtime.budget import PROCESS_BYTES, RunOptions, budget_of
from mmbpe.runtime.sizes import MIB, format_size, size_option
from mmbpe.tokenizer.conventions import frame
from mmbpe.tokenizer.formats.named_vocabulary import size_of_json
from mmbpe.tokenizer.formats.sentencepiece import is_model_file
from mmbpe.tokenizer.formats.tiktoken_file import holds_ranks
from mmbpe.tokenizer.model import Model
from mmbpe.tokenizer.segmenters import Unigram

_MOST_ADDED_BYTES = 1_000_000
_MOST_SETTINGS = 2_000
_MOST_FRAMING_TOKENS = 32
_PROBE_BYTES = 16

_LEAST_WORTH_A_LOOK = MIB // 4  # a smaller file loads within what any process is allowed
_MOST_PER_BYTE = 510  # that `_memory_to_load` can come to
_ORDINARY_JOB_BYTES = 160 * MIB  # with Parquet input
_DEEPEST_INDENT = 16
_LOADS_IN_A_JOB = 3  # the driver's copy, a worker's, and the tables made from them


class LoadingBudget(NamedTuple):
    options: RunOptions
    besides: int = _ORDINARY_JOB_BYTES  # what the job needs, whatever its tokenizer

    def check(self, path: Path, others: Iterable[Path], need: int | None) -> int | None:
        """`path` is the tokenizer's main file, and `others` may be read with it.

        Returns their `need`, if that is known by now, which spares a later check their reading.
        """
        files = [file for file in {path, *others} if file.is_file()]
        if (size := sum(file.stat().st_size for file in files)) < _LEAST_WORTH_A_LOOK:
            return need
        if PROCESS_BYTES + _MOST_PER_BYTE * size <= (budget := budget_of(self.options)):
            return need
        need = need or sum(_memory_to_load(file, is_main=file == path) for file in files)
        if PROCESS_BYTES + need > budget:
            enough = PROCESS_BYTES + _LOADS_IN_A_JOB * need + self.besides
            raise Error(
                f"The memory budget, {format_size(budget)}, is too small to load {path}. "
                f"There is room for it with --memory {size_option(enough)}."
            )
        return need


def _holds_ranks(path: Path) -> bool:
    with path.open("rb") as file:
        return holds_ranks(file.readline(MIB))


def _memory_to_load(path: Path, *, is_main: bool) -> int:
    """An upper estimate from the file's punctuation, which is far quicker than parsing it."""
    is_streamed = path.suffix.lower() == ".json" and path.stem not in ("vocab", "encoder")
    if is_main and is_streamed:  # a name with its id, and a part of a merge. Pairs are not kept.
        per_byte, per_mark = 2, {b":": 160, b",": 20, b"[": 90, b'["': -90, b"{}": 70}
    elif not is_main and path.suffix == ".json":  # read whole
        per_byte, per_mark = 6, {b":": 160, b",": 60, b"[": 90, b"{": 70}
    elif is_model_file(path) and not _holds_ranks(path):  # a piece has two tags that look like this
        per_byte, per_mark = 6, {b"\n": 220}
    else:  # a merge with its parts and its token, as objects
        per_byte, per_mark = 10, {b"\n": 500, b'":': 500}
    need = 0
    with path.open("rb") as file:
        while block := file.read(MIB):
            length = len(block)
            if is_main and is_streamed:  # what only indents takes no memory
                length -= min(block.count(b" "), _DEEPEST_INDENT * block.count(b"\n"))
                block = block.translate(None, b" \r\n")
            need += per_byte * length
            need += sum(size * block.count(mark) for mark, size in per_mark.items())
    return need


def check_limits(model: Model) -> None:
    """Those that could wait until the files were read. Call it within `reading(path)`."""
    require_within(MOST_IDS, model.vocab_size, "It has {} ids")
    if isinstance(model.segmenter, Unigram):
        longest = int(model.name_lengths.max(initial=0))
        require_within(LONGEST_SOUGHT_TOKEN, longest, "A Unigram piece has {} characters")
    _check_growth(model.rules)
    nodes = sum(map(trie_nodes, token_spellings(model.rules)))
    require_within(_MOST_ADDED_BYTES, nodes, "Its special and added tokens have {} bytes")
    processor = model.conventions.post_processor
    size = size_of_json([processor, model.conventions.settings])
    require_within(_MOST_SETTINGS, size, "Its post-processor and settings hold {} values")
    try:
        added = sum(map(len, frame(processor)))
    except (Error, LookupError, TypeError):  # that matters only where it is applied
        return
    require_within(_MOST_FRAMING_TOKENS, added, "Its post-processor adds {} tokens to a text")


def _check_growth(rules: SplitRules) -> None:
    """Of each normalizer alone, and of all the rules on texts that they are likely to change.

    Other texts meet the same limit when they are split.
    """
    for part in rules.normalizers:
        require_within(MOST_GROWTH, growth_of(part), "A normalizer makes {} bytes of one")
    growing = [part for part in rules.normalizers if growth_of(part) > 1]
    if len(growing) + sum(isinstance(step, MarkSpaces) for step in rules.steps) > 1:
        probes = (part.old for part in growing if isinstance(part, Replace))
        splitter = Splitter(SplitRules(rules.normalizers, rules.steps))
        for probe in sorted({*probes, *"a1. \n"}):
            data = probe.encode() * max(_PROBE_BYTES // len(probe), 1)
            splitter.split(data, np.array([0, len(data)], np.int32))
