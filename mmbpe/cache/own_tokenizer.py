"""Finds the tokenizer that made a cache's ids."""

from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from mmbpe.cache.layout import KeyFolder
from mmbpe.cache.read.token_cache import TokenCache, bases_of, manifest_of
from mmbpe.corpus.sources.remote.addresses import is_remote
from mmbpe.errors import Error, UsageError
from mmbpe.runtime.files import move
from mmbpe.tokenizer import tables
from mmbpe.tokenizer.loading_budget import LoadingBudget
from mmbpe.tokenizer.model import Model
from mmbpe.tokenizer.tokenizer import Tokenizer, TokenizerSource, as_tokenizer


def keep_tokenizer(folder: KeyFolder, model: Model, scratch: Path) -> None:
    """Its tables take milliseconds to write. No cache depends on them, so they are not synced."""
    if tables.recall(folder.tokenizer) is None:
        tables.keep(draft := scratch / folder.tokenizer.name, tables.Loaded(model, {}))
        with suppress(OSError):
            move(draft, folder.tokenizer)


def tokenizer_of(
    cache: TokenCache,
    given: TokenizerSource | None = None,
    pattern: str | None = None,
    budget: LoadingBudget | None = None,
    storage_options: Mapping[str, Any] | None = None,
) -> Tokenizer:
    """`given`, else the copy that `encode` kept, else the one that it names. Each is checked."""
    if given is not None:
        tokenizer = as_tokenizer(
            given, pattern, budget, for_ids=False, storage_options=storage_options
        )
        if tokenizer.fingerprint != cache.fingerprint:
            raise UsageError(
                f"That tokenizer did not make {cache.path}: its fingerprint is "
                f"{tokenizer.fingerprint}, not {cache.fingerprint}. Leave out -t, or give the "
                "tokenizer and any --pattern that `encode` was given."
            )
        return tokenizer
    bases = bases_of(cache)
    for base in (each for each in bases if not is_remote(each.path)):
        model = tables.restored(
            KeyFolder(base.path.parent, manifest_of(base).encoding_key).tokenizer
        )
        if model is not None and model.fingerprint == cache.fingerprint:
            return Tokenizer(model)
    why = "It was given as an object, which has no name."
    for name in dict.fromkeys(filter(None, (manifest_of(base).tokenizer for base in bases))):
        try:
            tokenizer = as_tokenizer(name, pattern, budget, for_ids=False)
        except Error as error:
            why = f"It was {name}, which does not load ({error})"
            continue
        if tokenizer.fingerprint == cache.fingerprint:
            return tokenizer
        why = f"It was {name}, which has changed since, or was given a --pattern."
    raise Error(
        f"This needs the tokenizer of {cache.path}. {why} Give it with -t, and any --pattern."
    )
