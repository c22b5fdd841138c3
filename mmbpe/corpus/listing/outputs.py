"""Recognises the folders that mmbpe writes, so that a walk does not take them for a corpus.

The packages that write them import this one, so their files' names are repeated here.
"""

import re
from collections.abc import Callable, Iterable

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
_CACHE = frozenset({"manifest.json", "token_lengths.bin", "sources.bin", "segments"})
_TOKENIZER = frozenset(
    {"tokenizer.json", "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json"}
    | {"tokenizer.model", "chat_template.jinja", "vocab.json", "merges.txt", "meta.json"}
)
# A file that marks such a folder, what it must hold, and the folder's entries.
MARKS = {
    "words.lmdb": (b"", _STORE),
    "journal.lmdb": (b"", _STORE),
    "token_lengths.bin": (b"", _CACHE),
    "tokenizer.json": (b"", _TOKENIZER),
    "meta.json": (b'"mmbpe tokenizer"', _TOKENIZER),
}
_DATASET_FILE = re.compile(r"\.(jsonl|ndjson|parquet|arrow|csv|tsv)(\.\w+)?$", re.IGNORECASE)
_CACHE_FAMILY = re.compile(r"[0-9a-f]{16}-[0-9a-f]{8}")


def output_entries(entries: frozenset[str], content: Callable[[str], bytes]) -> frozenset[str]:
    """The names that belong to a store, a token cache or a tokenizer, if `entries` show one."""
    found: frozenset[str] = frozenset()
    for name, (mark, names) in MARKS.items():
        if name in entries and (not mark or mark in content(name)):
            found |= names
    return found


def is_output(folder_name: str, outputs: frozenset[str], entries: Iterable[str]) -> bool:
    """Whether a folder is a store, a cache, what caches share, a tokenizer or a work folder."""
    if folder_name.startswith(".mmbpe-"):
        return True
    if outputs:  # unless it is a dataset that keeps its tokenizer with it
        return not any(_DATASET_FILE.search(name) for name in entries if name not in outputs)
    return folder_name == "shared" and any(map(_CACHE_FAMILY.fullmatch, entries))
