"""The options of `train`, and the part of them that decides its result."""

from collections.abc import Iterable, Sequence
from dataclasses import asdict, dataclass, fields, replace
from typing import Literal, TypeAlias, TypedDict

from mmbpe.errors import UsageError, require_at_least
from mmbpe.kernels.pairs import MOST_IDS
from mmbpe.runtime.files import StrPath
from mmbpe.runtime.integrity import Json
from mmbpe.tokenizer.model import Model
from mmbpe.tokenizer.token_names import Unit
from mmbpe.tokenizer.tokenizer import TokenizerSource
from mmbpe.training.bpe.limits import Limits, make_plain
from mmbpe.training.languages import Parity
from mmbpe.training.unigram.seed import seed_limits, seed_size

Algorithm: TypeAlias = Literal["bpe", "unigram"]


class TrainKeywords(TypedDict, total=False):
    """All the keywords of `train`, for its overloads."""

    algorithm: Algorithm | None
    unit: Unit | None
    alphabet_size: int | None
    special: str | Sequence[str]
    added_token: str | Sequence[str]
    eos_token: str | None
    bos_token: str | None
    pad_token: str | None
    chat_template: StrPath | None
    auto_bos: bool
    auto_eos: bool
    max_length: int | None
    min_frequency: int
    max_token_bytes: int | None
    max_token_words: int | None
    forbid: str | Sequence[str]
    min_word_count: int | None
    max_words: int | None
    extend: TokenizerSource | None
    keep_merges: int | None
    add_tokens: int | None
    script: str | Sequence[str]
    balance: float | None
    parity: bool
    parity_dev: StrPath | Sequence[StrPath]
    global_merges: int
    pattern: str | None
    hot_pairs: int | None
    report: StrPath | None
    work_dir: StrPath | None
    memory: int | str | None
    workers: int | None
    ray: str | None
    progress: bool
    cpu_profile: StrPath | None
    memory_profile: StrPath | None


@dataclass(frozen=True, kw_only=True)
class Settings:
    """A setting that the first release lacked has a default, which stands for leaving it out."""

    vocab_sizes: tuple[int, ...]
    unit: Unit | None
    alphabet_size: int | None
    special: tuple[str, ...]
    added_token: tuple[str, ...]
    eos_token: str | None
    bos_token: str | None
    pad_token: str | None
    min_frequency: int
    limits: Limits
    min_word_count: int | None
    max_words: int | None
    keep_merges: int | None
    chat_template: str | None = None  # the Jinja itself
    auto_bos: bool = False
    auto_eos: bool = False
    max_length: int | None = None
    script: tuple[str, ...] = ()
    balance: float | None = None
    parity: Parity | None = None
    algorithm: Algorithm = "bpe"

    def __post_init__(self) -> None:
        if not self.vocab_sizes:
            raise UsageError("--vocab-size needs at least one size.")
        for size in self.vocab_sizes:
            require_at_least(1, "--vocab-size", size)
            if size > MOST_IDS:
                raise UsageError(f"--vocab-size can be at most {MOST_IDS:,}, not {size:,}.")
        require_at_least(0, "--min-frequency", self.min_frequency)
        require_at_least(0, "--min-word-count", self.min_word_count)
        require_at_least(1, "--max-words", self.max_words)
        require_at_least(0, "--keep-merges", self.keep_merges)
        require_at_least(1, "--max-length", self.max_length)
        if self.parity and self.balance is not None:
            raise UsageError("--parity and --balance are two ways to even out stores. Choose one.")
        if self.parity and self.prunes:
            raise UsageError(
                "--min-word-count and --max-words sum the stores, which --parity keeps apart. "
                "Leave them out: the budget holds without them."
            )
        make_plain(self)

    @property
    def identity(self) -> Json:
        """What names a run's folder. Without the defaults, so that an old checkpoint is found."""
        unset = {each.name for each in fields(self) if getattr(self, each.name) == each.default}
        given = {name: value for name, value in asdict(self).items() if name not in unset}
        return given | {"vocab_sizes": None}

    def with_defaults(self, defaults: Json) -> "Settings":
        unset = {name: value for name, value in defaults.items() if getattr(self, name) is None}
        return replace(self, **unset)

    def check_base(self, base: Model | None) -> None:
        """`base` is the tokenizer to extend."""
        if base is None and self.keep_merges is not None:
            raise UsageError("--keep-merges goes with --extend.")
        if base is None and self.script:
            raise UsageError("--script goes with --extend.")
        if base is not None and self.unit not in (None, base.unit):
            raise UsageError(f"The tokenizer to extend has the unit {base.unit}. Leave --unit out.")
        require_unit(base.unit if base else self.unit or "byte", self.alphabet_size)

    @property
    def bpe_sizes(self) -> tuple[int, ...]:
        """The vocabularies that the run holds. BPE learns the largest, for Unigram as its seed."""
        seed = (seed_size(max(self.vocab_sizes)),) if self.algorithm == "unigram" else ()
        return (*self.vocab_sizes, *seed)

    @property
    def bpe_limits(self) -> Limits:
        return seed_limits(self.limits) if self.algorithm == "unigram" else self.limits

    @property
    def prunes(self) -> bool:
        return self.min_word_count is not None or self.max_words is not None


def check_algorithm(algorithm: str, **for_bpe_alone: object) -> None:
    """Each keyword is an option of `train`, and true if it was given."""
    if algorithm not in ("bpe", "unigram"):
        raise UsageError(f"--algorithm must be bpe or unigram, not {algorithm!r}.")
    for name, given in for_bpe_alone.items():
        if given and algorithm == "unigram":
            raise UsageError(f"--{name.replace('_', '-')} goes with --algorithm bpe, not unigram.")


def asked_sizes(
    vocab_size: int | Sequence[int] | None, add_tokens: int | None, *, extends: bool
) -> tuple[int, ...]:
    """With --add-tokens, the size of the base has yet to be added."""
    if add_tokens is None:
        if vocab_size is None:
            raise UsageError("Give --vocab-size, or --add-tokens with --extend.")
        return tuple(vocab_size) if isinstance(vocab_size, Iterable) else (vocab_size,)
    if vocab_size is not None or not extends:
        raise UsageError("--add-tokens goes with --extend, in place of --vocab-size.")
    require_at_least(1, "--add-tokens", add_tokens)
    return (add_tokens,)


def require_unit(unit: str, alphabet_size: int | None) -> None:
    if unit not in ("byte", "unicode"):
        raise UsageError(f"--unit must be byte or unicode, not {unit!r}.")
    require_at_least(0, "--alphabet-size", alphabet_size)
    if alphabet_size is not None and unit != "unicode":
        raise UsageError("--alphabet-size goes with --unit unicode. The byte alphabet is fixed.")
