"""Tells a store, a token cache and a tokenizer apart."""

from typing import Literal

from mmbpe.errors import Error
from mmbpe.runtime.files import user_path

_TOKENIZER_FILES = ("tokenizer.json", "merges.txt", "meta.json", "*.tiktoken")


def kind_of(source: str) -> Literal["store", "cache", "tokenizer"]:
    """What is no folder is left to the tokenizer loader, which also takes Hub names."""
    from mmbpe.cache.cache_info import is_cache
    from mmbpe.store.contents import is_store

    path = user_path(source)
    if is_store(path):
        return "store"
    if is_cache(path):
        return "cache"
    if path.is_dir() and not any(any(path.glob(name)) for name in _TOKENIZER_FILES):
        raise Error(f"{source} is not a store, a tokenizer or a token cache. Check the path.")
    return "tokenizer"
