"""A finished cache, open for reading."""

from collections.abc import Iterator
from functools import cached_property
from pathlib import Path
from typing import Any, SupportsIndex

import numpy as np
from numpy.typing import NDArray

from mmbpe.cache.document_sources import DocumentSource, records_before_shard, stretch_of
from mmbpe.cache.layout import SOURCES, TOKEN_LENGTHS
from mmbpe.cache.manifest import LENGTH, Manifest
from mmbpe.cache.read.tokens import RunReader, Tokens, position_in
from mmbpe.errors import Error
from mmbpe.runtime.arrays import Int64s, Integers
from mmbpe.runtime.files import StrPath, explained_os_errors, user_path


class TokenCache:
    """The token ids of a corpus, on disk, with random access to documents and to tokens.

    >>> cache = mmbpe.encode(texts=["Hello world", "Bye"], tokenizer="openai-community/gpt2")
    >>> len(cache), len(cache.tokens)
    (2, 6)
    >>> cache[0]
    array([15496,   995, 50256], dtype=uint16)

    It is safe to use from threads and after a fork, and it pickles as its path.
    """

    def __init__(self, path: Path, manifest: Manifest) -> None:
        """Not for users: call `TokenCache.open` or `mmbpe.encode`."""
        self._path, self._manifest = path, manifest
        self._runs = RunReader(path, manifest)

    @classmethod
    def open(cls, path: StrPath) -> "TokenCache":
        """Open the folder that `mmbpe encode` printed. It may be read-only.

        >>> len(mmbpe.TokenCache.open(cache.path))
        2
        """
        folder = user_path(path).resolve()
        with explained_os_errors(folder):
            manifest = Manifest.read(folder)
            manifest.check_for_use(folder, even_if_read_only=False)
        return cls(folder, manifest)

    @property
    def path(self) -> Path:
        """The cache's folder, as `mmbpe encode` prints it."""
        return self._path

    @property
    def tokens(self) -> Tokens:
        """The ids of all documents end to end: `cache.tokens[1000:2000]` is a numpy array."""
        return Tokens(self._runs)

    @property
    def dtype(self) -> np.dtype[Any]:
        """uint16 for up to 65,536 ids, else uint32."""
        return self._manifest.dtype

    @property
    def vocab_size(self) -> int:
        """That of the tokenizer that made the ids."""
        return self._manifest.vocab_size

    @property
    def eos_id(self) -> int | None:
        """The end token, whether or not it was added to the documents. None if there is none."""
        return self._manifest.eos_id

    @property
    def fingerprint(self) -> str:
        """The fingerprint of the tokenizer that made the ids."""
        return self._manifest.fingerprint

    @cached_property
    def token_byte_lengths(self) -> Int64s:
        """By id, the bytes of text that a token stands for; 0 for a special token.

        Bits per byte is `summed_loss / math.log(2) / lengths[targets[targets >= 0]].sum()`.
        """
        with explained_os_errors(self._path):
            lengths = np.fromfile(self._path / TOKEN_LENGTHS, LENGTH).astype(np.int64)
        lengths.flags.writeable = False
        return lengths

    def loss_mask(self, index: SupportsIndex) -> NDArray[np.bool_]:
        """For each token of `cache[index]`, whether it is learned. With no mask, all are.

        >>> smol = mmbpe.Tokenizer.load("HuggingFaceTB/SmolLM2-135M-Instruct")
        >>> chat = {"prompt": "Hi", "completion": "Hello!"}
        >>> chats = mmbpe.encode(texts=[chat], tokenizer=smol, chat=True)
        >>> smol.decode(chats[0][chats.loss_mask(0)])
        'Hello!<|im_end|>'
        """
        runs = self._runs
        return runs.mask(*runs.document_span(position_in(len(self), index, "document")))

    def source(self, index: SupportsIndex) -> DocumentSource:
        """The input that a document came from, and which of its records it was, from 0.

        >>> mmbpe.encode(["data/web.jsonl"], gpt2).source(13)
        DocumentSource(name='data/web.jsonl', record=13)

        Where a shard begins inside a file, the records before it are counted in that file, once.
        If it is gone or changed, there is a warning and `record` is None.
        """
        document = position_in(len(self), index, "document")
        if self._manifest.sources is None:
            raise Error(
                f"{self._path} is from a release that kept no sources. Run the same `mmbpe encode` "
                "with another --cache-dir: the documents keep their numbers, and states still load."
            )
        stretch = stretch_of(self._path / SOURCES, document)
        if (before := self._records_before_shard if stretch.anchor else 0) is None:
            return DocumentSource(stretch.name, None)
        within = document - stretch.first_document + int(self._runs.gaps(document, document + 1)[0])
        return DocumentSource(stretch.name, before + stretch.records_before + within)

    @cached_property
    def _records_before_shard(self) -> int | None:
        return records_before_shard(self._path, self._manifest)

    def __len__(self) -> int:
        return self._runs.documents

    def __getitem__(self, index: SupportsIndex) -> Integers:
        """The ids of one document, with any start and end token that was added."""
        runs = self._runs
        return runs.ids(*runs.document_span(position_in(len(self), index, "document")))

    def __iter__(self) -> Iterator[Integers]:
        return map(self.__getitem__, range(len(self)))

    def __fspath__(self) -> str:
        return str(self._path)

    def __reduce__(self) -> tuple[Any, ...]:
        return TokenCache.open, (str(self._path),)

    def __repr__(self) -> str:
        return f"<TokenCache {self._path}: {len(self):,} documents, {self._runs.tokens:,} tokens>"


def as_cache(cache: TokenCache | StrPath) -> TokenCache:
    return cache if isinstance(cache, TokenCache) else TokenCache.open(cache)


def manifest_of(cache: TokenCache) -> Manifest:
    """For the other packages. It is no method, since every member of `TokenCache` is public."""
    return cache._manifest


def runs_of(cache: TokenCache) -> RunReader:
    return cache._runs
