"""A finished cache, open for reading."""

from collections.abc import Iterator, Mapping
from functools import cached_property
from itertools import pairwise
from pathlib import Path
from typing import Any, SupportsIndex, cast

import numpy as np
from numpy.typing import NDArray

from mmbpe.cache.document_sources import DocumentSource, Stretch, records_before_shard, stretch_of
from mmbpe.cache.layout import FORMAT, MANIFEST, SOURCES, TOKEN_LENGTHS
from mmbpe.cache.manifest import LENGTH, Manifest
from mmbpe.cache.read.tokens import IdReader, RunReader, Tokens, position_in
from mmbpe.cache.read.views import ViewReader
from mmbpe.corpus.sources.remote.addresses import is_remote
from mmbpe.corpus.sources.remote.paths import RemotePath, path_or_address
from mmbpe.errors import Error
from mmbpe.keywords import keywords_checked
from mmbpe.runtime.arrays import Int64s, Integers, bounds_of
from mmbpe.runtime.files import StrPath, explained_os_errors
from mmbpe.runtime.integrity import Damaged, checksum

_DOCUMENTS_AT_ONCE = 1 << 18
_TOKENS_AHEAD = 1 << 20
_LARGEST_SOURCES_CHECKED = 1 << 24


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
        self._sources_checked: object = None
        self._bases = _opened_bases(path, manifest)
        self._base_bounds = bounds_of([len(base) for base in self._bases], np.int64)
        self._stored = RunReader([(each._path, each._manifest) for each in self._bases or [self]])
        self._runs = (
            ViewReader(path, manifest.view, self._stored) if manifest.view else self._stored
        )

    @classmethod
    @keywords_checked
    def open(
        cls, path: StrPath, *, storage_options: Mapping[str, Any] | None = None
    ) -> "TokenCache":
        """Open the folder that `mmbpe encode` printed. It may be read-only.

        Or give the address of an `mmbpe` export, such as `s3://bucket/web.cache`. Only the ranges
        that are read are fetched. `storage_options` are those of `encode`.

        >>> len(mmbpe.TokenCache.open(cache.path))
        2
        """
        folder = path_or_address(path.path if isinstance(path, cls) else path, storage_options)
        if is_remote(folder):
            return cls(folder, remote_manifest(folder))
        with explained_os_errors(folder):
            manifest = Manifest.read(folder)
            manifest.check_for_use(folder, thoroughly=False)
        return cls(folder, manifest)

    @property
    def path(self) -> Path:
        """The cache's folder, as `mmbpe encode` prints it. An address can be printed or opened."""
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
        if self._bases:
            return self._bases[0].token_byte_lengths
        with explained_os_errors(self._path):
            data = (self._path / TOKEN_LENGTHS).read_bytes()
        if checksum(data) != self._manifest.token_lengths_checksum:
            raise FORMAT.damaged(self._path / TOKEN_LENGTHS)
        lengths = np.frombuffer(data, LENGTH).astype(np.int64)
        lengths.flags.writeable = False
        return lengths

    @cached_property
    def lengths(self) -> Int64s:
        """How many tokens each document has."""
        lengths = np.empty(len(self), np.int64)
        for start in range(0, len(self), _DOCUMENTS_AT_ONCE):
            stop = min(start + _DOCUMENTS_AT_ONCE, len(self))
            lengths[start:stop] = np.diff(self._runs.document_bounds(start, stop))
        lengths.flags.writeable = False
        return lengths

    def column(self, name: str) -> Any:
        """A `pyarrow.Array` with each document's value in a column that `encode` kept.

        >>> rows = [{"text": "Hi", "score": 3}, {"text": "Bye", "score": 4.5}]
        >>> mmbpe.encode(texts=rows, tokenizer=gpt2, keep=["score"]).column("score").to_pylist()
        [3.0, 4.5]
        """
        from mmbpe.cache.columns.reader import ColumnReader

        return ColumnReader(identified_bases(self), name).at(*origins(self, 0, len(self))[1:])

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
        if self._bases:
            bases, which, numbers = origins(self, document, document + 1)
            return bases[int(which[0])].source(numbers[0])
        if self._manifest.sources is None:
            raise Error(
                f"{self._path} is from a release that kept no sources. Run the same `mmbpe encode` "
                "with another --cache-dir: the documents keep their numbers, and states still load."
            )
        stretch, _ = numbered_stretch(self, document)
        if stretch.anchor:
            return DocumentSource(stretch.name, None)
        within = document - stretch.first_document + self._stored.gaps(document, document + 1)[0]
        return DocumentSource(stretch.name, stretch.records_before + int(within))

    @property
    def _sources(self) -> Path:
        """An export's may have been replaced since the cache was opened, or never looked at."""
        path, about = self._path / SOURCES, self._manifest.own_files[SOURCES]
        if self._manifest.portable:
            found = FORMAT.check_file(path, about["size"])
            version = found.st_ino, found.st_mtime_ns
            if version != self._sources_checked and about["size"] <= _LARGEST_SOURCES_CHECKED:
                FORMAT.check_file(path, about["size"], about["checksum"])
                self._sources_checked = version
        return path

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
        if self._runs.is_remote:
            return self._fetched_in_bulk()
        return map(self.__getitem__, range(len(self)))

    def _fetched_in_bulk(self) -> Iterator[Integers]:
        held, first = np.empty(0, self.dtype), 0
        for done in range(0, len(self), _DOCUMENTS_AT_ONCE // 8):
            bounds = self._runs.document_bounds(
                done, min(done + _DOCUMENTS_AT_ONCE // 8, len(self))
            )
            for start, stop in pairwise(bounds.tolist()):
                if stop > first + len(held):
                    further = min(max(stop, start + _TOKENS_AHEAD), self._runs.tokens)
                    held, first = self._runs.ids(start, further), start
                yield held[start - first : stop - first].copy()

    def __fspath__(self) -> str:
        return str(self._path)

    def __reduce__(self) -> tuple[Any, ...]:
        path = self._path if is_remote(self._path) else str(self._path)
        return _reopened, (path, self._manifest.identity)

    def __repr__(self) -> str:
        return f"<TokenCache {self._path}: {len(self):,} documents, {self._runs.tokens:,} tokens>"


def remote_manifest(folder: Path) -> Manifest:
    """No segment is looked at: there may be thousands, and as many ranks."""
    manifest = Manifest.read(folder)
    cast(RemotePath, folder / MANIFEST).require_ranges()
    if not manifest.portable:
        raise Error(
            f"{folder} is a copy of a cache whose ids lie outside its folder. Write it there with "
            "`mmbpe export CACHE --format mmbpe`."
        )
    return manifest


def _reopened(folder: StrPath, identity: str) -> TokenCache:
    if manifest_of(cache := TokenCache.open(folder)).identity != identity:
        raise Error(f"{folder} has changed: it now holds another cache. Put the first one back.")
    return cache


def _opened_bases(view: Path, manifest: Manifest) -> list[TokenCache]:
    bases = []
    records = manifest.view["bases"] if manifest.view else ()
    for path, record in zip(manifest.bases(view), records, strict=True):
        remedy = "Put that cache back, or make it again with the same command."
        if not (path / MANIFEST).exists():
            raise Damaged(f"{view} is a view of {path}, which is missing.", remedy)
        bases.append(TokenCache.open(path))
        if manifest_of(bases[-1]).identity != record["identity"]:
            raise Damaged(f"{view} is a view of {path}, which now holds another cache.", remedy)
    return bases


def as_cache(
    cache: TokenCache | StrPath, storage_options: Mapping[str, Any] | None = None
) -> TokenCache:
    if isinstance(cache, TokenCache):
        return cache
    return TokenCache.open(cache, storage_options=storage_options)


def manifest_of(cache: TokenCache) -> Manifest:
    """For the other packages. It is no method, since every member of `TokenCache` is public."""
    return cache._manifest


def runs_of(cache: TokenCache) -> IdReader:
    return cache._runs


def stored_runs_of(cache: TokenCache) -> RunReader:
    """Those of its bases, end to end."""
    return cache._stored


def numbered_stretch(cache: TokenCache, document: int) -> tuple[Stretch, int]:
    """As `stretch_of`, but with an `anchor` only if the records before that cannot be counted."""
    stretch, stop = stretch_of(cache._sources, document)
    if stretch.anchor and (before := cache._records_before_shard) is not None:
        stretch = stretch._replace(records_before=before + stretch.records_before, anchor=0)
    return stretch, stop


def bases_of(cache: TokenCache) -> list[TokenCache]:
    """The caches that hold its ids. One that is no view is its own base."""
    return cache._bases or [cache]


def identified_bases(cache: TokenCache) -> list[tuple[Path, str]]:
    return [(base.path, base._manifest.identity) for base in bases_of(cache)]


def origins(cache: TokenCache, start: int, stop: int) -> tuple[list[TokenCache], Int64s, Int64s]:
    """Its bases, and for each of these documents, which of them has it and its number there."""
    if not isinstance(cache._runs, ViewReader):
        return [cache], np.zeros(stop - start, np.int64), np.arange(start, stop, dtype=np.int64)
    numbers = cache._runs.rows(start, stop).numbers
    which = cache._base_bounds.searchsorted(numbers, "right") - 1
    return cache._bases, which, numbers - cache._base_bounds[which]
