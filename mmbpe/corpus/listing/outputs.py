"""Recognises the folders that mmbpe writes, so that a walk does not take them for a corpus.

The packages that write them import this one, so their files' names are repeated here.
"""

import os
import re

from mmbpe.runtime.sizes import MIB

_STORE = frozenset(
    {
        "manifest.json",
        "words.lmdb",
        "journal.lmdb",
        "journal.seal",
        "chunks",
        "spills",
        "lock",
        "scratch",
    }
)
_CACHE = frozenset({"manifest.json", "token_lengths.bin", "sources.bin"})
_TOKENIZER = frozenset(
    {"tokenizer.json", "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json"}
    | {"tokenizer.model", "chat_template.jinja", "vocab.json", "merges.txt", "meta.json"}
)
# A file that marks such a folder, what it must hold, and the folder's entries.
_MARKS = (
    ("words.lmdb", b"", _STORE),
    ("journal.lmdb", b"", _STORE),
    ("token_lengths.bin", b"", _CACHE),
    ("tokenizer.json", b"", _TOKENIZER),
    ("meta.json", b'"mmbpe tokenizer"', _TOKENIZER),
)
_DATASET_FILE = re.compile(r"\.(jsonl|ndjson|parquet|arrow|csv|tsv)(\.\w+)?$", re.IGNORECASE)
_CACHE_FAMILY = re.compile(r"[0-9a-f]{16}-[0-9a-f]{8}")


def output_entries(folder: str) -> frozenset[str]:
    """The names that belong to a store, a token cache or a tokenizer, if `folder` holds one."""
    entries: frozenset[str] = frozenset()
    for name, mark, names in _MARKS:
        path = os.path.join(folder, name)
        if os.path.exists(path) and (not mark or _holds(path, mark)):
            entries |= names
    return entries


def is_output(folder: str) -> bool:
    """Whether `folder` is a store, a cache, what caches share, a tokenizer or a work folder."""
    name = os.path.basename(folder)
    if name.startswith(".mmbpe-"):
        return True
    outputs = output_entries(folder)
    if not outputs and name != "shared":
        return False
    with os.scandir(folder) as entries:
        if outputs:  # unless it is a dataset that keeps its tokenizer with it
            others = (entry.name for entry in entries if entry.name not in outputs)
            return not any(map(_DATASET_FILE.search, others))
        return any(_CACHE_FAMILY.fullmatch(entry.name) for entry in entries)


def _holds(path: str, mark: bytes) -> bool:
    if not os.path.isfile(path):
        return False
    with open(path, "rb") as file:
        return mark in file.read(MIB // 16)
