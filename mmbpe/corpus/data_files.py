"""Which entries of one folder are data, by the conventions of `datasets`, Spark and pyarrow."""

import fnmatch
import json
import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any, TypeAlias

from mmbpe.corpus.sources.folders import WILDCARD
from mmbpe.corpus.sources.source import Source
from mmbpe.errors import Error
from mmbpe.runtime.sizes import MIB

# Paths below a folder, as a tree of their parts, which may have wildcards. None takes everything.
_Tree: TypeAlias = "dict[str, _Tree] | None"
# What a dataset lists, by split. The files of a configuration without splits are under "".
Listed: TypeAlias = dict[str, _Tree]

SIDE_FILE = "side file"

_SIDE_FILE = re.compile(
    r"""\..* | ~\$.* | __pycache__ | __macosx | thumbs\.db | desktop\.ini
    | (readme|licen[cs]e|copying|citation) ([-_.][a-z]{2})? (\.(md|txt|rst|cff|bib))?
    | (dataset_infos?|dataset_dict|state)\.json | .*\.manifest\.json | cache-[0-9a-f]{16}.*\.arrow
    | _success | _(common_)?metadata | _(started|committed)_\d+ | (md5|sha\d+)sums(\.txt)?
    | dummy_data\.zip | .*\.(lock|crc|md5|sha\d+|incomplete|crdownload)""",
    re.VERBOSE | re.IGNORECASE | re.DOTALL,
)
# Source code has such names too, so they are side files only beside a dataset's own files.
_BESIDE_TABLES = re.compile(
    r"_(?!.*\.(py|pyi|txt|md|rst|jsonl|csv|tsv)\b).*|config\.json", re.DOTALL
)
_TABLE = re.compile(r"_SUCCESS$|part-\d{5}|\w+=|.*\.(?i:jsonl|ndjson|parquet|arrow)(\.\w+)?$")
_CARD_HEADER = re.compile(rb"\s*---\r?\n(.*?)\n---", re.DOTALL)
_LONGEST_LIST = 16 * MIB

# What mmbpe or a model's maker wrote. The packages that write these import this one.
_STORE = r"manifest\.json|words\.lmdb|journal\.(lmdb|seal)|chunks|spills|lock|scratch"
_CACHE = r"manifest\.json|token_lengths\.bin|sources\.bin|segments"
_TOKENIZER = r"""(tokenizer|special_tokens_map|added_tokens|vocab|meta|(\w+_)?config|.*\.index)
    \.json | tokenizer\.model | chat_template\.jinja | merges\.txt"""
_CACHE_KEY = "[0-9a-f]{16}-[0-9a-f]{8}"
# A file that marks such a folder, what it must hold, and the entries that go with it.
_OUTPUTS = {
    "words.lmdb": (b"", _STORE),
    "journal.lmdb": (b"", _STORE),
    "token_lengths.bin": (b"", _CACHE),
    "tokenizer.json": (b"", _TOKENIZER),
    "meta.json": (b'"mmbpe tokenizer"', _TOKENIZER),
}
_MARKS = frozenset({"state.json", "dataset_dict.json", "README.md", "builds", *_OUTPUTS})


def is_side_file(name: str) -> bool:
    """Whether a file or folder of this name goes with a dataset without being part of it."""
    return _SIDE_FILE.fullmatch(name) is not None


@dataclass
class DataFiles:
    """The rules of one folder, wherever it lies."""

    _entries: Iterable[str]
    _outputs: re.Pattern[str] | None
    _saved: frozenset[str]  # what `save_to_disk` wrote last, if it wrote this folder
    listed: Listed | None  # by the folder's own dataset card or `dataset_dict.json`
    _has_tables: bool | None = None

    @classmethod
    def among(
        cls, entries: Iterable[str], source_of: Callable[[str], Source | None]
    ) -> "DataFiles":
        """`entries` are the names of the files and folders, and can be gone through again.

        `source_of` gives the file of such a name, or None for a folder.
        """
        marks = _MARKS.intersection(entries)

        def content(name: str) -> bytes:
            source = source_of(name) if name in marks else None
            return source.read(0, _LONGEST_LIST) if source else b""

        shards = _names_in(content("state.json"), "_data_files")
        splits = _names_in(content("dataset_dict.json"), "splits")
        if (saved := frozenset(shards or splits)) and (missing := saved.difference(entries)):
            record = source_of("state.json" if shards else "dataset_dict.json")
            name = record.name if record else "A dataset"
            raise Error(f"{name} lists {min(missing)}, which is missing. Copy or save it again.")
        outputs = [
            names
            for name, (mark, names) in _OUTPUTS.items()
            if name in marks and (not mark or mark in content(name))
        ]
        if "builds" in marks and any(re.fullmatch(_CACHE_KEY, entry) for entry in entries):
            outputs.append(f"builds|lock|{_CACHE_KEY}")  # what the caches of a folder share
        pattern = re.compile("|".join(outputs), re.VERBOSE) if outputs else None
        listed: Listed | None = {split: {split: None} for split in splits}
        return cls(entries, pattern, saved, listed or _card_files(content("README.md"), entries))

    def reason_against(self, name: str) -> str | None:
        """Why the file or folder `name` is no data, whatever a dataset card says."""
        if is_side_file(name):
            return SIDE_FILE
        if self._outputs and self._outputs.fullmatch(name):
            return "of a store, a cache or a tokenizer"
        if self._saved:
            return None if name in self._saved else "of an earlier save_to_disk"
        if name[0] in "_c" and _BESIDE_TABLES.fullmatch(name):
            if self._has_tables is None:
                others = (each for each in self._entries if each[0] != "_" or each == "_SUCCESS")
                self._has_tables = any(map(_TABLE.match, others))
            return SIDE_FILE if self._has_tables else None
        return None


def listed_below(listed: Listed, name: str, *, is_file: bool = False) -> Listed:
    """The splits that have the file `name`, or something inside that folder."""
    below = {split: _below(tree, name) for split, tree in listed.items()}
    return {split: tree for split, tree in below.items() if tree is None or (tree and not is_file)}


def _names_in(record: bytes, key: str) -> list[str]:
    """What `save_to_disk` wrote last. It leaves the shards and splits of earlier calls behind."""
    try:
        items = json.loads(record)[key] if key.encode() in record else []
        return [str(item["filename"] if isinstance(item, dict) else item) for item in items]
    except (ValueError, LookupError, TypeError, RecursionError):
        return []  # some other program's file of that name


def _card_files(card: bytes, entries: Iterable[str]) -> Listed | None:
    """The files of a dataset card's default configuration, or else of all its configurations."""
    if not (header := _CARD_HEADER.match(card)) or b"data_files" not in header[1]:
        return None
    import yaml

    try:
        configs = yaml.load(header[1], getattr(yaml, "CSafeLoader", yaml.SafeLoader))["configs"]
        default = [c for c in configs if c.get("default") or c.get("config_name") == "default"]
        choices = [_trees(path for c in some for path in _paths(c)) for some in (default, configs)]
    except (yaml.YAMLError, LookupError, TypeError, AttributeError, RecursionError):
        return None
    # Only part of a dataset may have been downloaded.
    return next((each for each in choices if any(listed_below(each, e) for e in entries)), None)


def _paths(config: dict[str, Any]) -> Iterator[tuple[str, str]]:
    def items(value: Any) -> list[Any]:
        return value if isinstance(value, list) else [value]

    for files in items(config.get("data_files", {"split": "", "path": "**"})):
        files = files if isinstance(files, dict) else {"split": "train", "path": files}
        for path in items(files["path"]):
            yield str(files["split"]), config.get("data_dir", "") + "/" + path


def _trees(paths: Iterable[tuple[str, str]]) -> Listed:
    trees: Listed = {}
    for split, path in paths:
        branch: _Tree = None
        for part in reversed([part for part in path.split("/") if part not in ("", ".")]):
            branch = {part: branch}
        trees[split] = _union(trees.get(split, {}), branch)
    return trees


def _union(one: _Tree, other: _Tree) -> _Tree:
    if one is None or other is None:
        return None
    return one | other | {part: _union(one[part], other[part]) for part in one.keys() & other}


def _below(tree: _Tree, name: str) -> _Tree:
    if tree is None or tree.get(name, {}) is None:
        return None
    found: _Tree = {}
    for part, rest in tree.items():
        if part == "**":
            found = _union(found, _union({part: rest}, _below(rest, name)))
        elif part == name or (WILDCARD.search(part) and fnmatch.fnmatchcase(name, part)):
            found = _union(found, rest)
    return found
