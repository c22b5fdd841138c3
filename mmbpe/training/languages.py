"""The languages of `train --parity`: a store for each, and perhaps a parallel text."""

import hashlib
import logging
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from mmbpe.errors import Error, UsageError, require_at_least
from mmbpe.pretokenize.wording import contrasted
from mmbpe.runtime.files import explained_os_errors
from mmbpe.runtime.integrity import json_checksum
from mmbpe.runtime.run_options import RunOptions
from mmbpe.runtime.sizes import counted
from mmbpe.store.contents import Contents, is_store
from mmbpe.tokenizer.model import Model
from mmbpe.tokenizer.tokenizer import Tokenizer
from mmbpe.training.mix import Mix
from mmbpe.training.weighted_chunks import WeightedChunk, chunks_of

MOST_LANGUAGES = 1 << 14  # with their parallel texts, they are numbered in 15 bits

log = logging.getLogger(__name__)


@dataclass(frozen=True, kw_only=True)
class Parity:
    """What decides the result, beside the stores' words."""

    targets: tuple[float, ...]
    dev: tuple[str, ...]  # a checksum of each parallel text
    global_merges: int

    @classmethod
    def of(cls, mix: Mix, parity: bool, dev: Sequence[Path], global_merges: int) -> "Parity | None":
        require_at_least(0, "--global-merges", global_merges)
        if not parity:
            if dev or global_merges:
                raise UsageError("--parity-dev and --global-merges go with --parity.")
            return None
        if len(mix.parts) > MOST_LANGUAGES:
            raise UsageError(f"--parity takes at most {MOST_LANGUAGES:,} stores.")
        if dev and len(dev) != len(mix.parts):
            raise UsageError(
                f"Give --parity-dev once for each store, in their order: it is given "
                f"{counted(len(dev), 'time')} for {counted(len(mix.parts), 'store')}."
            )
        return cls(
            targets=(1.0,) * len(dev) or tuple(map(float, mix.given_weights)),
            dev=tuple(map(_checksum, dev)),
            global_merges=int(global_merges),
        )


class Languages(NamedTuple):
    training: list[list[WeightedChunk]]
    parallel: list[list[WeightedChunk]]  # as many, or none
    targets: tuple[float, ...]
    global_merges: int

    @classmethod
    def of(
        cls, mix: Mix, parity: Parity, dev: Sequence[Path], scratch: Path, options: RunOptions
    ) -> "Languages":
        parallel = [_counted(path, mix, scratch / f"dev{n}", options) for n, path in enumerate(dev)]
        training = [mix.sources_of(part) for part in mix.parts]
        return cls(training, parallel, parity.targets, parity.global_merges)

    def report(self, mix: Mix, tokens: list[int]) -> None:
        for part, count in zip(mix.parts, tokens, strict=True):
            if self.parallel:
                log.info("%s: its parallel text takes %s.", part.name, counted(count, "token"))
            else:
                log.info("%s: %.3f bytes per token.", part.name, part.text_bytes / count)


def _checksum(path: Path) -> str:
    with explained_os_errors(path):
        if path.is_dir() and is_store(path):
            return json_checksum([chunk.checksum for chunk in Contents.of(path).chunks])
        if not path.is_file():
            raise Error(f"--parity-dev {path} is neither a file nor a store. Check the path.")
        with path.open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()


def _counted(path: Path, mix: Mix, folder: Path, options: RunOptions) -> list[WeightedChunk]:
    """A parallel text is streamed as the stores are, so it may be of any size."""
    from mmbpe.store.ingest import ingest

    store = path
    if not path.is_dir():
        template = Tokenizer(Model.initial(mix.rules, "unicode"))
        try:
            ingest(path, store := folder, template=template, memory=options.memory, workers=1)
        except Error as error:
            raise Error(f"--parity-dev {path}: {error}") from None
    contents = Contents.of(store)
    if not contents.rules.splits_like(mix.rules):
        own, of_stores = contrasted(contents.rules, mix.rules)
        raise Error(
            f"The splitting of --parity-dev {path} ({own}) is not the stores' ({of_stores}). "
            "Ingest it with the same --pattern or --template."
        )
    if not (chunks := chunks_of(contents, 1)):
        raise Error(f"--parity-dev {path} holds no text. Give each language the same sentences.")
    return chunks
