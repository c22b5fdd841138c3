"""Train BPE and Unigram tokenizers on corpora of any size, and turn datasets into token files.

The names listed here are the public interface. Every submodule is private.
"""

from importlib import import_module
from typing import TYPE_CHECKING

from mmbpe.errors import DataWarning, Error, UsageError
from mmbpe.version import VERSION

if TYPE_CHECKING:
    from mmbpe.cache.build.encode import encode
    from mmbpe.cache.imports.import_tokens import import_tokens
    from mmbpe.cache.read.token_cache import TokenCache
    from mmbpe.cache.select.select import select
    from mmbpe.loader.loader import Loader
    from mmbpe.loader.rows import BlockDataset
    from mmbpe.store.ingest import ingest
    from mmbpe.store.store import Store
    from mmbpe.tokenizer.id_map import id_map
    from mmbpe.tokenizer.tokenizer import TokenBatch, Tokenizer
    from mmbpe.training.bpe.trainer import Trainer
    from mmbpe.training.prune import prune
    from mmbpe.training.train import train

__version__ = VERSION
__all__ = [
    "BlockDataset",
    "DataWarning",
    "Error",
    "Loader",
    "Store",
    "TokenBatch",
    "TokenCache",
    "Tokenizer",
    "Trainer",
    "UsageError",
    "encode",
    "id_map",
    "import_tokens",
    "ingest",
    "prune",
    "select",
    "train",
]

# Each name is imported on first use, so that `mmbpe --help` and a worker load only what they need.
_HOMES = {
    "BlockDataset": "loader.rows",
    "Loader": "loader.loader",
    "Store": "store.store",
    "TokenBatch": "tokenizer.tokenizer",
    "TokenCache": "cache.read.token_cache",
    "Tokenizer": "tokenizer.tokenizer",
    "Trainer": "training.bpe.trainer",
    "encode": "cache.build.encode",
    "id_map": "tokenizer.id_map",
    "import_tokens": "cache.imports.import_tokens",
    "ingest": "store.ingest",
    "prune": "training.prune",
    "select": "cache.select.select",
    "train": "training.train",
}


def __dir__() -> list[str]:
    return list(__all__)


if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        if name not in _HOMES:
            raise AttributeError(f"module 'mmbpe' has no attribute {name!r}")
        value = globals()[name] = getattr(import_module(f"mmbpe.{_HOMES[name]}"), name)
        return value
