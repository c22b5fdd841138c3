"""What kind of folder an input is, and so which of its files are read. It is decided once."""

import re
from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from itertools import groupby
from typing import Literal, NamedTuple

from mmbpe.corpus.account import SPLIT
from mmbpe.corpus.formats.registry import NamedKind, kind_of
from mmbpe.errors import Error
from mmbpe.runtime.sizes import MIB

DATASET, REPOSITORY, SAMPLES, LOOSE = "dataset", "source repository", "WebDataset", "loose files"
FIRST_NAMES = 64  # from which the kind of a tar is told, and whether files are samples
TRAIN = "train"
HELD_OUT = "held-out"  # asks for all that is not for training, unless there is nothing else

_CODE = re.compile(
    r"\.(pyi?|ipynb|(ba)?sh|[jt]sx?|mjs|vue|s?css|[ch](pp)?|cc|cu|rs|go|java|kt|scala|cs|swift|rb"
    r"|php|pl|lua|r|jl|hs|ml|dart|zig|sql|toml|ya?ml|cfg|ini)"
)
_PROJECT_FILE = re.compile(
    r"(.*/)?(package(-lock)?|composer|.*config(\.\w+)?|settings|\w*launch)\.json", re.DOTALL
)
_BUILD_FILE = re.compile(
    r"([^/]*/)?((package|[jt]sconfig)\.json|pyproject\.toml|Cargo\.toml|CMakeLists\.txt)"
)
_FEW_SCRIPTS, _MOST_SCRIPTS = 3, 20  # beside a dataset
_SAMPLE_LABELS = frozenset({"json", "cls", "cls2", "index", "inx", "id"})
# The Hub's conventions, as in `datasets`, and Hive's `split=test`.
_SHARD = re.compile(r"data/([^/]+?)-\d{5}-of-\d{5}[^/]*")
_KEYWORDS = {
    **dict.fromkeys(("train", "training"), TRAIN),
    **dict.fromkeys(("validation", "valid", "dev", "val"), "validation"),
    **dict.fromkeys(("test", "testing", "eval", "evaluation"), "test"),
}
_KEYWORD = re.compile(rf"[-._ 0-9/=]({'|'.join(_KEYWORDS)})(?=[-._ 0-9/])")

_Role = Literal["code", "table", "json", "archive", "text", "other"]


class Verdict(NamedTuple):
    reason: str | None = None  # for passing a file over
    is_document: bool = False


@dataclass
class Layout:
    """`see` each file of a folder, a glob or an archive by its path inside. Then `decide`."""

    name: str
    asked: tuple[str, ...]  # --split
    wants: Literal["records", "text", None]  # where the options tell
    kind: str = LOOSE
    splits: set[str] = field(default_factory=set)  # that it has. A card adds its own.
    cards: tuple[str, ...] = ()  # the folders whose cards choose their splits
    first_names: list[str] = field(default_factory=list)
    warning: str | None = None
    _files: Counter[_Role] = field(default_factory=Counter)
    _bytes: Counter[_Role] = field(default_factory=Counter)
    _extensions: Counter[str] = field(default_factory=Counter)
    _named: Counter[str] = field(default_factory=Counter)  # the bytes of each split that names show
    _unnamed: Counter[_Role] = field(default_factory=Counter)  # the bytes of the files in none
    _named_roles: set[_Role] = field(default_factory=set)
    _shard_folders: set[str] = field(default_factory=set)
    _has_build_file: bool = False
    _chosen: Collection[str | None] | None = None  # of the splits that names show
    _labels: Collection[str] = ()  # the extensions that go with a sample's text

    def see(self, path: str, size: int) -> _Role:
        role = _role_of(path, kind := kind_of(path))
        self._files[role] += 1
        self._bytes[role] += size
        if len(self.first_names) < FIRST_NAMES:
            self.first_names.append(path)
        if kind.type:
            self._extensions[kind.extension] += 1
        if role in ("code", "text") and path.count("/") < 2 and _BUILD_FILE.fullmatch(path):
            self._has_build_file = True
        if role == "archive":
            self._shard_folders.add(path.rpartition("/")[0])
        if role != "code" and not path.startswith(self.cards):
            if split := split_of(path):
                self._named[split] += size
                self._named_roles.add(role)
            else:
                self._unnamed[role] += size
        return role

    def decide(self, *, has_sample_shards: bool = False) -> None:
        files, size = self._files, self._bytes
        records, code = size["table"] + size["json"] + size["archive"], files["code"]
        is_beside = size["code"] < records or (files["table"] and code <= _FEW_SCRIPTS)
        is_split = self._has_train_and_more() and self._is_all_in_splits()
        is_few = code <= _MOST_SCRIPTS and (
            code <= files["table"]
            or 10 * size["code"] < records
            or ((is_beside or is_split) and not self._has_build_file)
        )
        is_mostly_code = size["table"] + size["archive"] <= max(MIB, size.total() // 100)
        is_code = code and (self.wants == "text" or (not is_few and self.wants is None))
        if "" in self.cards or (self.cards and not (is_code and self._has_build_file)):
            self.kind = DATASET
        elif is_code and (self.wants or self._has_build_file):
            self.kind = REPOSITORY
        elif has_sample_shards or self._has_samples():
            self.kind = SAMPLES
        elif is_code:
            self.kind = REPOSITORY if is_mostly_code else LOOSE
        elif records and (self.wants == "records" or is_few) and (code or not files["text"]):
            self.kind = DATASET
        if self.kind != REPOSITORY and self._named:
            self._find_splits()

    def _has_train_and_more(self) -> bool:
        """Among many texts, some have such a word in their titles by chance."""
        named = self._named
        is_meant = self._named_roles & {"table", "json"} or named.total() > self._unnamed.total()
        return TRAIN in named and len(named) > 1 and bool(is_meant)

    def _is_all_in_splits(self) -> bool:
        """But for notes: a few files of no known format, and small ones such as labels."""
        has_notes = self._files["other"] <= _MOST_SCRIPTS and self._named_roles != {"other"}
        rest = {role: n for role, n in self._unnamed.items() if role != "other" or not has_notes}
        is_small = 20 * sum(rest.values()) <= self._named.total()
        return is_small and not rest.keys() & {"table", "archive"}

    def _has_samples(self) -> bool:
        """Unpacked ones, each with its text in a file of its own."""
        fields = sample_fields(self.first_names, is_all=self._files.total() <= FIRST_NAMES)
        if self.wants == "records" or "txt" not in fields:
            return False
        self._labels = {f".{name}" for name in fields if name != "txt"}
        return self._extensions[".json"] in (0, self._extensions[".txt"])

    def _find_splits(self) -> None:
        """By the names, if each file of data has one, or if --split asks for some."""
        named, is_all = self._named.keys(), self._is_all_in_splits()
        if not is_all and not self._has_train_and_more():
            return
        self.splits |= named
        if is_all and len(named) > 1 and self.kind == LOOSE:
            self.kind = DATASET
        if "all" in self.asked or (len(named) == 1 and not self.asked and not self.cards):
            return  # whoever names a folder of one split means that split
        if HELD_OUT in self.asked:
            self._chosen = {None, *chosen_splits(self.splits, self.asked, self.name)}
        elif is_all or self.asked:
            self._chosen = chosen_splits(self.splits, self.asked, self.name)
        else:
            self.warning = mixed_splits(self.name)

    @property
    def takes_all(self) -> bool:
        """Whether each file's verdict is the default, so that none need be asked for."""
        has_exceptions = self.kind == SAMPLES or (self.kind != LOOSE and self._files["code"] > 0)
        return self._chosen is None and not has_exceptions

    def verdict(self, path: str) -> Verdict:
        role = _role_of(path, kind := kind_of(path))
        if self.kind == REPOSITORY:
            if (kind.type and kind.type.memory) or (role == "archive" and self._has_build_file):
                return Verdict("data in a source repository")
            return Verdict(is_document=kind.format is not None)
        are_scripts = self.wants == "records" or self._files["code"] <= _MOST_SCRIPTS
        if self.kind == DATASET and role == "code" and are_scripts:  # a card may list code as data
            return Verdict("script of a dataset")
        if self.kind == SAMPLES:
            is_beside = role != "archive" and path.rpartition("/")[0] in self._shard_folders
            if kind.extension in self._labels if self._labels else is_beside:
                return Verdict("describes a sample")
        split = split_of(path)
        if self._chosen is None or split in self._chosen or path.startswith(self.cards):
            return Verdict()
        return Verdict(f"{SPLIT}{split}" if split else "in no split")


def _role_of(path: str, kind: NamedKind) -> _Role:
    role = _role_of_kind(kind)
    return "code" if role == "json" and _PROJECT_FILE.fullmatch(path) else role


@lru_cache(maxsize=64)
def _role_of_kind(kind: NamedKind) -> _Role:
    if kind.type is None:
        return "code" if _CODE.fullmatch(kind.extension) else "other"
    if kind.type.role == "archive":
        return "archive"
    if "column" not in kind.type.options:
        return "text" if kind.format else "other"
    return "json" if kind.extension == ".json" else "table"


def has_records(path: str) -> bool:
    return _role_of(path, kind_of(path)) in ("table", "json")


def split_of(path: str) -> str | None:
    """By the Hub's conventions for names. A folder's name comes before a file's."""
    if shard := _SHARD.fullmatch(path):
        return shard[1]
    return _KEYWORDS[keyword[1]] if (keyword := _KEYWORD.search(f"/{path}")) else None


def chosen_splits(present: Collection[str], asked: Sequence[str], name: str) -> set[str]:
    """Those of a dataset's splits that are read."""
    if "all" in asked:
        return set(present)
    if HELD_OUT in asked:
        return {split for split in present if TRAIN not in split} or set(present)
    wanted = {*asked, *map(_KEYWORDS.get, asked)} if asked else {TRAIN}
    if not asked and len(present) == 1 and _KEYWORDS.get(min(present), TRAIN) == TRAIN:
        wanted = {*present}
    if chosen := {split for split in present if split in wanted}:
        return chosen
    raise Error(
        f"{name} has no split {' or '.join(asked) or TRAIN}. Pass --split with one that it has: "
        f"{', '.join(sorted(present)[:20])}; or all."
    )


def mixed_splits(name: str) -> str:
    return (
        f"{name} has files named for splits, and others that are not, so all are read. To leave "
        "out the other splits, pass --split train."
    )


def is_among(split: str, present: Collection[str]) -> bool:
    return split in present or _KEYWORDS.get(split) in present


def sample_key(path: str) -> tuple[str, str]:
    """As WebDataset divides a name: `a/1.seg.png` is the field `seg.png` of the sample `a/1`."""
    folder, slash, base = path.rpartition("/")
    stem, _, field = base.partition(".")
    return folder + slash + stem, field.lower()


def sample_fields(paths: Sequence[str], *, is_all: bool) -> set[str]:
    """The fields that each of the first files' samples has, if they are WebDataset samples."""
    samples = [
        (key, {field for _, field in files})
        for key, files in groupby(map(sample_key, paths), lambda each: each[0])
    ][: None if is_all else -1]
    if not samples or (len(samples) == 1 and not samples[0][0][-1:].isdigit()):
        return set()
    fields = set.intersection(*(fields for _, fields in samples))
    kinds = [kind_of(f"a.{field}") for _, fields in samples for field in fields]
    has_media = any(kind.type and kind.type.role == "binary" for kind in kinds)
    has_files = any(_role_of_kind(kind) in ("code", "table", "archive") for kind in kinds)
    is_labelled = len(fields) > 1 and (has_media or fields & _SAMPLE_LABELS)
    return fields if is_labelled and not has_files else set()
