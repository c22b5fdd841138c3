"""What a training run needs: memory, and a folder for its checkpoint and scratch files."""

import shutil
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

from mmbpe.corpus.outputs.destination import Destination
from mmbpe.errors import Error
from mmbpe.runtime.budget import Needs
from mmbpe.runtime.files import (
    StrPath,
    delete,
    explained_os_errors,
    locked_scratch,
    require_writable_folder,
    user_cache_folder,
    user_path,
)
from mmbpe.runtime.integrity import Json, json_checksum
from mmbpe.runtime.sizes import MIB, format_size
from mmbpe.store.chunks import PAGE_SYMBOLS
from mmbpe.tokenizer.encoder import encoder_memory
from mmbpe.tokenizer.formats.folder import check_can_save
from mmbpe.tokenizer.model import Model
from mmbpe.tokenizer.tokenizer import Tokenizer, save_to
from mmbpe.training.bpe.pages import symbol_dtype
from mmbpe.training.mix import Mix, WeightedChunk

# For each token:
_ROUNDS_BYTES = 340  # its spelling, merge and place in the learner, and its part of a checkpoint
_TOKENIZER_BYTES = 230  # its name and merge in a tokenizer that is being saved
_COPY_BYTES = 150  # in a worker's copy of the vocabulary, also while that is sent
_APPLYING_BYTES = 60  # in a worker that applies the merges
_MOST_TOKENS_ALWAYS_COPIED = 1 << 16
_BYTES_PER_SOURCE = 1000
_BYTES_PER_PAGE_SYMBOL = 32  # a page with the copies that the passes make of it
_SYMBOLS_WORTH_A_WORKER = 2 << 20
_SPILL_BYTES_PER_SYMBOL = 4  # an estimate: at the very worst, every pair is new and takes 16


class Workspace(NamedTuple):
    checkpoint: Path
    scratch: Path

    @property
    def words(self) -> Path:
        return self.checkpoint.with_name("words")

    @property
    def unsent(self) -> Path:
        return self.checkpoint.with_name("unsent")

    def save(self, tokenizers: Sequence[Tokenizer], folders: Sequence[Destination]) -> None:
        """If an upload fails, they are kept here until a run succeeds."""
        pairs = [*zip(tokenizers, folders, strict=False)]
        try:
            for tokenizer, folder in pairs:
                save_to(tokenizer, folder)
        except Error as error:
            if folders[0].local:
                raise
            kept = self.unsent / folders[0].name if len(pairs) == 1 else self.unsent
            for tokenizer, folder in pairs:
                tokenizer.save(self.unsent / folder.name, overwrite=True)
            raise Error(
                f"{error} The result is kept in {kept}, from where `mmbpe export --format hf` "
                "can send it too."
            ) from None
        shutil.rmtree(self.unsent, ignore_errors=True)


def check_output(folder: Destination, mix: Mix, settings: Json) -> None:
    """A bucket may hold the result of this very run, which is known by what meta.json records."""

    def is_alike(record: Json) -> bool:
        theirs = {key: record["settings"].get(key) for key in settings}
        return json_checksum([theirs, record.get("stores")]) == json_checksum(
            [settings, mix.describe()]
        )

    check_can_save(folder, is_alike)


def memory_needs(
    mix: Mix, vocab_sizes: Sequence[int], base: Model | None, parallel: Iterable[WeightedChunk] = ()
) -> Needs:
    longest = max(source.chunk.longest_word for source in (*mix.sources, *parallel))
    page_bytes = _BYTES_PER_PAGE_SYMBOL * (PAGE_SYMBOLS + longest)
    copied = min(max(vocab_sizes), _MOST_TOKENS_ALWAYS_COPIED)
    vocabulary = vocabulary_copy_memory(copied, 0) + _APPLYING_BYTES * max(vocab_sizes)
    return Needs(
        driver=32 * MIB + standing_memory(mix, vocab_sizes, base),
        tables=24 * MIB,
        reserve=page_bytes + vocabulary + _input_memory(mix, base),
        most_workers=useful_workers(mix),
        reason=f"for a word of {format_size(longest)}" if longest > MIB else "",
    )


def useful_workers(mix: Mix) -> int:
    return mix.symbols // _SYMBOLS_WORTH_A_WORKER + 1


def standing_memory(mix: Mix, vocab_sizes: Sequence[int], base: Model | None) -> int:
    """The part of the driver's memory that the rounds cannot use."""
    vocabulary = max(_ROUNDS_BYTES * max(vocab_sizes), _TOKENIZER_BYTES * sum(vocab_sizes))
    return vocabulary + _input_memory(mix, base)


def vocabulary_copy_memory(tokens: int, token_bytes: int) -> int:
    return _COPY_BYTES * tokens + 3 * token_bytes


def _input_memory(mix: Mix, base: Model | None) -> int:
    return _BYTES_PER_SOURCE * len(mix.sources) + (encoder_memory(base) if base else 0)


def disk_needs(mix: Mix, first_vocab_size: int, *, prunes: bool) -> int:
    words = sum(source.chunk.distinct_words for source in mix.sources)
    per_symbol = symbol_dtype(first_vocab_size).itemsize + _SPILL_BYTES_PER_SYMBOL
    summed_copy = sum(source.chunk.size for source in mix.sources) * (prunes and len(mix.parts) > 1)
    return per_symbol * mix.symbols + 8 * words + summed_copy


@contextmanager
def entered(
    given: StrPath | None, output: Destination | None, run_name: str, disk_bytes: int
) -> Iterator[Workspace]:
    """A run's own folder, in the `given` one. Its checkpoint and words stay if the run fails."""
    if given is None:
        given = output.local.parent if output and output.local else user_cache_folder()
    work_dir = user_path(given)
    folder = work_dir.absolute() / f".mmbpe-train-{run_name}"
    checkpoint, lock = folder / "checkpoint.json", folder.with_suffix(".lock")
    try:
        require_writable_folder(work_dir)
    except Error as error:
        raise Error(f"{error} --work-dir says where the scratch files go.") from None
    rival = f"the same training run in {folder}"
    with (
        explained_os_errors(work_dir),
        locked_scratch(folder / "scratch", lock, rival, keep_file=False) as scratch,
    ):
        place = Workspace(checkpoint, scratch)
        try:
            kept = sum(path.stat().st_size for path in place.words.glob("*"))
            _require_room(work_dir, disk_bytes - kept)
            yield place
            delete(checkpoint)
        finally:
            if not checkpoint.exists() and not place.unsent.exists():
                shutil.rmtree(folder, ignore_errors=True)


def _require_room(work_dir: Path, disk_bytes: int) -> None:
    if (free := shutil.disk_usage(work_dir).free) < disk_bytes:
        raise Error(
            f"{work_dir} has {format_size(free)} of free space, and training needs about "
            f"{format_size(disk_bytes)}. Free some, or choose another --work-dir."
        )
