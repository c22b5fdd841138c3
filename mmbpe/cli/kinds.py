"""Tells a store, a token cache and a tokenizer apart."""

from typing import Literal

import click
from click.core import ParameterSource

from mmbpe.errors import Error, UsageError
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


def refuse_pattern(source: str, kind: str) -> None:
    """Unless `source` is a tokenizer. MMBPE_PATTERN may be set for other commands."""
    origin = click.get_current_context().get_parameter_source("pattern")
    if kind != "tokenizer" and origin == ParameterSource.COMMANDLINE:
        raise UsageError(f"--pattern is for a tokenizer, and {source} is a {kind}. Leave it out.")
