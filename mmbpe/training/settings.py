"""The options of `train`, and the part of them that decides its result."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import MISSING, asdict, dataclass, fields, replace
from typing import Any, Literal, TypeAlias, TypedDict

from mmbpe.errors import UsageError, require_at_least
from mmbpe.kernels.pairs import MOST_IDS
from mmbpe.keywords import strings
from mmbpe.runtime.files import StrPath
from mmbpe.runtime.integrity import Json
from mmbpe.tokenizer.conventions import read_chat_template
from mmbpe.tokenizer.model import Model
from mmbpe.tokenizer.token_names import Unit
from mmbpe.tokenizer.tokenizer import TokenizerSource
from mmbpe.training.bpe.limits import Limits, make_plain, script_names
from mmbpe.training.languages import NO_DEV, Parity
from mmbpe.training.mix import Mix

Algorithm: TypeAlias = Literal["bpe", "unigram"]

_FOR_EXTEND = ("keep_merges", "add_tokens", "script", "change_splitting")
_FOR_PARITY = ("parity_dev", "global_merges")
_FOR_BPE = ("extend", *_FOR_EXTEND, "parity", *_FOR_PARITY)

# Unigram's seed is a larger BPE vocabulary.
_SEED_FACTOR = 3  # a larger seed takes longer, and gave more held-out tokens
MOST_PIECE_CHARACTERS = 16  # unless --max-token-bytes is given
_MOST_PIECE_BYTES = 1024  # whatever is given, so that a piece fits in the lattice's window


class TrainKeywords(TypedDict, total=False):
    """The keywords of `train`. One that is left out is None, False, 0 or empty."""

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
    change_splitting: bool
    script: str | Sequence[str]
    balance: float | None
    parity: bool
    parity_dev: StrPath | Sequence[StrPath]
    global_merges: int
    pattern: str | None
    hot_pairs: int | None
    overwrite: bool
    storage_options: Mapping[str, Any] | None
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

    @classmethod
    def of(cls, options: Mapping[str, Any], **known: Any) -> "Settings":
        """From the keywords of `train`, but for the fields that are `known`."""
        limits: dict[str, Any] = {each.name: options.get(each.name) for each in fields(Limits)}
        limits["forbid"] = strings(options.get("forbid", ()))
        values: dict[str, Any] = {
            each.name: options.get(each.name, None if each.default is MISSING else each.default)
            for each in fields(cls)
        }
        template = values["chat_template"]
        values |= {
            "special": strings(options.get("special", ())),
            "added_token": strings(options.get("added_token", ())),
            "chat_template": None if template is None else read_chat_template(template),
            "min_frequency": options.get("min_frequency", 0),
            "limits": Limits(**limits),
            "script": script_names(strings(values["script"])),
        }
        return cls(**values | known)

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

    def check_weights(self, mix: Mix) -> None:
        """With a parallel text for every store, only a few options go by the weighted counts."""
        if not (self.parity and self.parity.dev) or NO_DEV in self.parity.dev:
            return
        needs_counts = self.parity.global_merges or self.min_frequency > 1 or self.alphabet_size
        if len(set(mix.given_weights)) > 1 and not needs_counts:
            raise UsageError(
                "With --parity-dev, the parallel texts decide, and the weights would change "
                "nothing. Leave them out, or leave --parity-dev out to make them target rates."
            )

    def check_base(self, base: Model | None) -> None:
        """`base` is the tokenizer to extend."""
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
        if self.algorithm == "bpe":
            return self.limits
        most_bytes = self.limits.max_token_bytes or 4 * MOST_PIECE_CHARACTERS
        return replace(self.limits, max_token_bytes=min(most_bytes, _MOST_PIECE_BYTES))

    @property
    def prunes(self) -> bool:
        return self.min_word_count is not None or self.max_words is not None


def seed_size(vocab_size: int) -> int:
    return min(_SEED_FACTOR * vocab_size, MOST_IDS)


def check_combination(options: Mapping[str, Any]) -> None:
    """Refuse the keywords of `train` that the others would leave without effect."""
    if (algorithm := options.get("algorithm")) not in (None, "bpe", "unigram"):
        raise UsageError(f"--algorithm must be bpe or unigram, not {algorithm!r}.")
    given_even_if_falsy = ("extend", "keep_merges", "add_tokens")
    for names, needed, is_met in (
        (_FOR_BPE, "--algorithm bpe, not unigram", algorithm != "unigram"),
        (_FOR_EXTEND, "--extend", options.get("extend") is not None),
        (_FOR_PARITY, "--parity", options.get("parity")),
    ):
        for name in () if is_met else names:
            if options.get(name) is not None and (name in given_even_if_falsy or options[name]):
                raise UsageError(f"--{name.replace('_', '-')} goes with {needed}.")


def asked_sizes(
    vocab_size: int | Sequence[int] | None, add_tokens: int | None, base_size: int = 0
) -> tuple[int, ...]:
    if add_tokens is None:
        if vocab_size is None:
            raise UsageError("Give --vocab-size, or --add-tokens with --extend.")
        return tuple(vocab_size) if isinstance(vocab_size, Iterable) else (vocab_size,)
    if vocab_size is not None:
        raise UsageError("--add-tokens goes with --extend, in place of --vocab-size.")
    require_at_least(1, "--add-tokens", add_tokens)
    if base_size + add_tokens > MOST_IDS:
        raise UsageError(
            f"--add-tokens {add_tokens} passes the limit of {MOST_IDS:,} tokens in all."
        )
    return (base_size + add_tokens,)


def require_unit(unit: str, alphabet_size: int | None) -> None:
    if unit not in ("byte", "unicode"):
        raise UsageError(f"--unit must be byte or unicode, not {unit!r}.")
    require_at_least(0, "--alphabet-size", alphabet_size)
    if alphabet_size is not None and unit != "unicode":
        raise UsageError("--alphabet-size goes with --unit unicode. The byte alphabet is fixed.")
