"""The languages of `train --parity`: a store for each, and perhaps a parallel text."""

import hashlib
import logging
import os
import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass
from fractions import Fraction
from pathlib import Path
from typing import NamedTuple

from mmbpe.errors import Error, UsageError, require_at_least
from mmbpe.pretokenize.rules import contrasted
from mmbpe.runtime.budget import RunOptions
from mmbpe.runtime.files import StrPath, explained_os_errors, user_path
from mmbpe.runtime.integrity import json_checksum
from mmbpe.runtime.sizes import counted
from mmbpe.store.contents import Contents, is_store
from mmbpe.tokenizer.model import Model
from mmbpe.tokenizer.tokenizer import Tokenizer
from mmbpe.training.characters import characters_in
from mmbpe.training.mix import Mix, Part, WeightedChunk, chunks_of

MOST_LANGUAGES = 1 << 14  # with their parallel texts, they are numbered in 15 bits
NO_DEV = "none"

# A wide character, as in Chinese, says about as much as three letters. Counted so, each of 521
# translations of the Universal Declaration of Human Rights is 0.4 to 2.6 times their median.
_WIDE_LETTERS, _MOST_LENGTH_RATIO = 3, 3
_MOST_RATIO_WITH_LINES = 1.5  # where the number of lines is as far off
_SMALL_STORE_RATIO, _HARMLESS_MERGES = 10, 256

log = logging.getLogger(__name__)


@dataclass(frozen=True, kw_only=True)
class Parity:
    """What decides the result, beside the stores' words."""

    targets: tuple[float, ...]
    dev: tuple[str, ...]  # a checksum of each parallel text, or NO_DEV
    global_merges: int

    @classmethod
    def of(cls, mix: Mix, dev: Sequence[Path | None], global_merges: int) -> "Parity":
        require_at_least(0, "--global-merges", global_merges)
        if dev and not any(dev):
            raise UsageError("Every --parity-dev is none, which is plain BPE. Leave --parity out.")
        if len(mix.parts) > MOST_LANGUAGES:
            raise UsageError(f"--parity takes at most {MOST_LANGUAGES:,} stores.")
        if dev and len(dev) != len(mix.parts):
            raise UsageError(
                f"Give --parity-dev once for each store, in their order: it is given "
                f"{counted(len(dev), 'time')} for {counted(len(mix.parts), 'store')}. For a store "
                "that has no parallel text, give --parity-dev none."
            )
        return cls(
            targets=(1.0,) * len(dev) or tuple(map(float, mix.given_weights)),
            dev=tuple(_checksum(path) if path else NO_DEV for path in dev),
            global_merges=int(global_merges),
        )


class _DevText(NamedTuple):
    path: Path
    chunks: list[WeightedChunk]
    characters: int
    length: int  # in letters
    lines: int

    def __str__(self) -> str:
        size = f"{counted(self.characters, 'character')} in {counted(self.lines, 'line')}"
        return f"{self.path} ({size})"


class Languages(NamedTuple):
    parts: list[Part]  # that are evened out
    training: list[list[WeightedChunk]]  # one for each, and then the rest together, if any
    parallel: list[list[WeightedChunk]]  # one for each, or none
    targets: tuple[float, ...]
    global_merges: int
    rest: list[Part]  # with `--parity-dev none`
    share_of_rest: Fraction  # of the weighted text, and so of the merges

    @classmethod
    def of(
        cls,
        mix: Mix,
        parity: Parity,
        dev: Sequence[Path | None],
        scratch: Path,
        options: RunOptions,
    ) -> "Languages":
        texts = [
            _counted(path, mix, scratch / f"dev{n}", options) for n, path in enumerate(dev) if path
        ]
        if texts:
            _require_parallel(texts)
        parts = [part for n, part in enumerate(mix.parts) if not dev or dev[n]]
        rest = [part for n, part in enumerate(mix.parts) if dev and not dev[n]]
        training = [mix.sources_of(part) for part in parts]
        if rest:
            training.append([source for part in rest for source in mix.sources_of(part)])
        share = sum(map(mix.share_of, rest), Fraction(0))
        parallel = [text.chunks for text in texts]
        return cls(parts, training, parallel, parity.targets, parity.global_merges, rest, share)

    def starvation(self, mix: Mix, counts: Sequence[int]) -> Error | None:
        """A store too small to catch up takes merges for its rarest words. `counts` is by merge."""
        least = min(self.parts, key=lambda part: part.text_bytes)
        most = max(part.text_bytes for part in self.parts)
        if not self.parallel or most < _SMALL_STORE_RATIO * least.text_bytes:
            return None
        once = counts[self.global_merges :].count(int(least.weight * mix.scale))
        if once <= max(len(counts) // 4, _HARMLESS_MERGES):
            return None
        return Error(
            f"{once:,} of the {len(counts):,} merges went to pairs that occur only once, since a "
            f"store is too small to catch up with the others. The smallest is {least.name}. Give "
            "--min-frequency 2 to leave those merges to the others, or 1 to keep them."
        )

    def report(self, tokens: list[int]) -> None:
        for part, count in zip(self.parts, tokens, strict=False):
            if self.parallel:
                log.info("%s: its parallel text takes %s.", part.name, counted(count, "token"))
            else:
                log.info("%s: %.3f bytes per token.", part.name, part.text_bytes / count)
        if self.rest:
            names = ", ".join(part.name for part in self.rest)
            log.info("%s: a share of %.1f%% of the merges.", names, 100 * self.share_of_rest)


def dev_paths(given: StrPath | Sequence[StrPath]) -> list[Path | None]:
    """`./none` names a file."""
    names = [given] if isinstance(given, str | os.PathLike) else given
    return [None if name in (None, NO_DEV) else user_path(name) for name in names]


def _checksum(path: Path) -> str:
    with explained_os_errors(path):
        if path.is_dir() and is_store(path):
            return json_checksum([chunk.checksum for chunk in Contents.of(path).chunks])
        if not path.is_file():
            raise Error(f"--parity-dev {path} is neither a file nor a store. Check the path.")
        with path.open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()


def _counted(path: Path, mix: Mix, folder: Path, options: RunOptions) -> _DevText:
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
    codes, counts = characters_in(chunks)
    by_character = dict(zip(map(chr, codes.tolist()), counts.tolist(), strict=True))
    wide = sum(n for char, n in by_character.items() if unicodedata.east_asian_width(char) == "W")
    characters = sum(by_character.values())
    length = characters + (_WIDE_LETTERS - 1) * wide
    lines = max(by_character.get("\n", 0), contents.totals["documents"], 1)
    return _DevText(path, chunks, characters, length, lines)


def _require_parallel(texts: list[_DevText]) -> None:
    """The longer text would take the merges, and leave the other languages with bytes."""
    usual = sorted(texts, key=lambda text: text.length)[(len(texts) - 1) // 2]
    for text in texts:
        short, long = sorted([usual, text], key=lambda text: text.length)
        has_more_lines = long.lines > _MOST_RATIO_WITH_LINES * short.lines
        most = _MOST_RATIO_WITH_LINES if has_more_lines else _MOST_LENGTH_RATIO
        if long.length > most * short.length:
            raise Error(
                f"--parity-dev {text} cannot be a translation of {usual}, and the longer one's "
                "language would take the other's merges. Give each the same sentences, or "
                "--parity-dev none for a store that has no translation, such as code."
            )
