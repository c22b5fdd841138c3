"""Which entries of a folder are data, by the conventions of `datasets`, Spark and pyarrow."""

import fnmatch
import json
import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, TypeAlias

from mmbpe.corpus.listing import outputs
from mmbpe.corpus.source import Source
from mmbpe.errors import Error
from mmbpe.runtime.sizes import MIB

# Paths below a folder, as a tree of their parts, which may have wildcards. None takes everything.
Listed: TypeAlias = "dict[str, Listed] | None"
SourceOf: TypeAlias = Callable[[str], Source | None]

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
_MARKS = frozenset({"state.json", "dataset_dict.json", "README.md", *outputs.MARKS})
_WILDCARD = re.compile(r"[*?[]")


def is_side_file(name: str) -> bool:
    """Whether a file or folder of this name goes with a dataset without being part of it."""
    return _SIDE_FILE.fullmatch(name) is not None


@dataclass
class DataFiles:
    """The rules of one folder, wherever it lies.

    >>> data = DataFiles.among(entries, source_of)
    >>> [name for name in entries if data.takes(name)]
    ['data-00000-of-00001.arrow']
    """

    _entries: Iterable[str]
    outputs: frozenset[str]  # the entries that mmbpe wrote, or a tokenizer's
    _saved: frozenset[str]  # what `save_to_disk` wrote last, if it wrote this folder
    _listed: Listed  # by a dataset card, here or above
    _has_tables: bool | None = None

    @classmethod
    def among(
        cls, entries: Iterable[str], source_of: SourceOf, listed: Listed = None
    ) -> "DataFiles":
        """`entries` are the names of the files and folders, and can be gone through again.

        `source_of` gives the file of such a name, or None for a folder. `listed` is what `below`
        gave in the folder above.
        """
        marks = _MARKS.intersection(entries)

        def content(name: str) -> bytes:
            source = source_of(name) if name in marks else None
            return source.read(0, _LONGEST_LIST) if source else b""

        saved = frozenset(_saved_files(content("state.json"), content("dataset_dict.json")))
        if saved and (missing := saved.difference(entries)):
            record = source_of("state.json" if "state.json" in marks else "dataset_dict.json")
            name = record.name if record else "A dataset"
            raise Error(f"{name} lists {min(missing)}, which is missing. Copy or save it again.")
        listed = _card_files(content("README.md"), entries) or listed
        return cls(entries, outputs.output_entries(marks, content), saved, listed)

    def takes(self, name: str) -> bool:
        """Whether the file or folder `name` is data."""
        return self.allows(name) and (self._listed is None or self.below(name) != {})

    def allows(self, name: str) -> bool:
        """As `takes`, for a glob, which may choose other files than the dataset card does."""
        if is_side_file(name) or name in self.outputs:
            return False
        if self._saved:
            return name in self._saved
        if name[0] in "_c" and _BESIDE_TABLES.fullmatch(name):
            if self._has_tables is None:
                self._has_tables = any(map(_TABLE.match, self._others()))
            return not self._has_tables
        return True

    def below(self, name: str) -> Listed:
        """What the dataset lists inside its folder `name`."""
        return _below(self._listed, name)

    def is_output(self, folder_name: str) -> bool:
        """Whether the whole folder is a store, a cache, a tokenizer or a work folder."""
        return outputs.is_output(folder_name, self.outputs, self._entries)

    def _others(self) -> Iterable[str]:
        return (name for name in self._entries if name[0] != "_" or name == "_SUCCESS")


def _saved_files(state: bytes, dataset_dict: bytes) -> list[str]:
    """What `save_to_disk` wrote last. It leaves the shards and splits of earlier calls behind."""
    try:
        if b'"_data_files"' in state:
            return [str(entry["filename"]) for entry in json.loads(state)["_data_files"]]
        return [*map(str, json.loads(dataset_dict)["splits"])]
    except (ValueError, LookupError, TypeError, RecursionError):
        return []  # some other program's file of that name


def _card_files(card: bytes, entries: Iterable[str]) -> Listed:
    """The files of a dataset card's default configuration, or else of all its configurations."""
    if not (header := _CARD_HEADER.match(card)) or b"data_files" not in header[1]:
        return None
    import yaml

    try:
        configs = yaml.load(header[1], getattr(yaml, "CSafeLoader", yaml.SafeLoader))["configs"]
        default = [c for c in configs if c.get("default") or c.get("config_name") == "default"]
        choices = [_tree(path for c in some for path in _paths(c)) for some in (default, configs)]
    except (yaml.YAMLError, LookupError, TypeError, AttributeError, RecursionError):
        return None
    # Only part of a dataset may have been downloaded.
    return next((tree for tree in choices if any(_below(tree, e) != {} for e in entries)), None)


def _paths(config: dict[str, Any]) -> Iterable[str]:
    def items(value: Any) -> list[Any]:
        return value if isinstance(value, list) else [value]

    for split in items(config.get("data_files", "**")):
        for path in items(split["path"] if isinstance(split, dict) else split):
            yield config.get("data_dir", "") + "/" + path


def _tree(paths: Iterable[str]) -> Listed:
    tree: Listed = {}
    for path in paths:
        branch: Listed = None
        for part in reversed([part for part in path.split("/") if part not in ("", ".")]):
            branch = {part: branch}
        tree = _union(tree, branch)
    return tree


def _union(one: Listed, other: Listed) -> Listed:
    if one is None or other is None:
        return None
    return one | other | {part: _union(one[part], other[part]) for part in one.keys() & other}


def _below(listed: Listed, name: str) -> Listed:
    if listed is None or listed.get(name, {}) is None:
        return None
    found: Listed = {}
    for part, rest in listed.items():
        if part == "**":
            found = _union(found, _union({part: rest}, _below(rest, name)))
        elif part == name or (_WILDCARD.search(part) and fnmatch.fnmatchcase(name, part)):
            found = _union(found, rest)
    return found
