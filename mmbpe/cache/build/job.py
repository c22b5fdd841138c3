"""One call of `encode`: it finds its cache, or builds it."""

import logging
import os
import tempfile
import time
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import chain, islice
from pathlib import Path

from mmbpe.cache.build.encoding import Encoding
from mmbpe.cache.build.index import has_index
from mmbpe.cache.build.ledger import Content, Ledger
from mmbpe.cache.build.memos import memorize, recall
from mmbpe.cache.build.passes import Reuse, encode_corpus, hash_corpus
from mmbpe.cache.build.stamps import take_stamps
from mmbpe.cache.build.tasks import EncodeUnit, least_table_memory
from mmbpe.cache.cache_info import is_cache
from mmbpe.cache.cache_layout import FORMAT, MANIFEST, TOKEN_LENGTHS, Damaged, KeyFolder
from mmbpe.cache.locks import building, clear_up_after, folder_locked
from mmbpe.cache.manifest import LENGTH, Manifest
from mmbpe.cache.read.token_cache import TokenCache, manifest_of
from mmbpe.corpus.corpus import Corpus, Survey
from mmbpe.corpus.planning.piece import Piece
from mmbpe.corpus.read_options import ReadOptions
from mmbpe.corpus.statistics import ReadStatistics
from mmbpe.errors import Error, warn
from mmbpe.pretokenize.cuts import Cutter
from mmbpe.pretokenize.splitter import Splitter
from mmbpe.runtime.budget import Needs
from mmbpe.runtime.files import require_writable_folder, user_path
from mmbpe.runtime.integrity import Json, checksum, json_checksum
from mmbpe.runtime.pool.pool import Pool
from mmbpe.runtime.pool.start import start_workers
from mmbpe.runtime.progress import BYTES, show_progress
from mmbpe.runtime.run_options import RunOptions
from mmbpe.runtime.sizes import KIB, MIB, counted, format_size
from mmbpe.tokenizer.encoder import encoder_memory, warn_of_dropped
from mmbpe.tokenizer.tokenizer import Tokenizer

_DRIVER_MEMORY = 24 * MIB  # the index's mapped pages, a chunk of pieces, the list of runs
_BYTES_WORTH_A_WORKER = 8 * MIB
_BYTES_WORTH_A_FILE = 8 * KIB

log = logging.getLogger(__name__)


@dataclass(kw_only=True)
class Job:
    corpus: Corpus
    reading: ReadOptions
    tokenizer: Tokenizer
    encoding: Encoding
    running: RunOptions
    family: KeyFolder
    has_pipe: bool
    input_names: list[str]
    tokenizer_name: str | None
    _damage_reported: set[str] = field(default_factory=set)

    def run(self) -> TokenCache:
        stamps = take_stamps(self.corpus, self._settings)
        memo = None if self.corpus.has_stream else stamps.of_files
        if (cache := self._found(recall(self.family, memo) if memo else None)) is not None:
            clear_up_after(self.family, stamps.of_sizes)
            return cache
        if not _is_writable(self.family.root):
            return self._find_read_only()
        require_writable_folder(self.family.root)
        # Two pipes are never known to carry the same text, and one may be what feeds the other.
        twins = os.urandom(16).hex() if self.has_pipe else stamps.of_sizes
        with building(self.family, twins) as scratch:
            if (cache := self._found(recall(self.family, memo) if memo else None)) is not None:
                return cache  # built by the process that this one waited for
            cache = self._build(scratch)
            if memo and take_stamps(self.corpus, self._settings) == stamps:
                memorize(self.family, memo, cache.path)
        return cache

    def _find_read_only(self) -> TokenCache:
        content = Content(self._cache_settings)
        with (
            tempfile.TemporaryDirectory(prefix="mmbpe-") as scratch,
            self._started(Path(scratch)) as (pool, pieces),
            self._progress("Hashing"),
        ):
            hash_corpus(pool, pieces, content, None)
        if (cache := self._found(self.family.cache_path(content.identity()))) is not None:
            return cache
        raise Error(
            f"{self.family.root} has no cache of this input and cannot be written to. "
            "Choose another --cache-dir."
        )

    def _build(self, scratch: Path) -> TokenCache:
        started, family = time.monotonic(), self.family
        has_past = has_index(family) or any(family.root.glob(f"{family.name}-*"))
        reuse = Reuse(family, self._report_damage) if has_past else None
        with self._started(scratch) as (pool, pieces), (scratch / "ledger").open("w+b") as file:
            to_encode = self._survey.bytes
            if reuse and not self.corpus.has_stream:
                content = Content(self._cache_settings)
                with self._progress("Hashing"):
                    to_encode = hash_corpus(pool, pieces, content, reuse)
                if (cache := self._found(family.cache_path(content.identity()))) is not None:
                    return cache
                pieces = self._pieces(scratch)
            ledger = Ledger(self._cache_settings, file)
            job = EncodeUnit(self.encoding, self._cutter, scratch)
            with self._progress("Encoding"):
                encoded = encode_corpus(
                    pool, job, pieces, to_encode, family=family, ledger=ledger, reuse=reuse
                )
            self.corpus.report(ledger.statistics)
            if not ledger.statistics.documents and not self.reading.share:
                raise self._no_document()
            cache = self._publish(ledger, scratch / "cache")
        warn_of_dropped(ledger.dropped_bytes)
        reused = ledger.statistics.bytes - encoded
        log.info(
            "Encoded %s of text in %.1f s%s: %s.",
            format_size(encoded),
            time.monotonic() - started,
            f" and reused {format_size(reused)}" if reused else "",
            _contents(cache),
        )
        return cache

    def _no_document(self) -> Error:
        root, remedy = self.family.root, "Check the inputs and the options that select from them."
        paths = (user_path(name).resolve() for name in self.corpus.inputs)
        if any(path.is_relative_to(root) and not path.is_file() for path in paths):
            remedy = f"The cache folder {root} is never read as input. Choose another --cache-dir."
        return Error(f"There is no document in {', '.join(self.input_names)}. {remedy}")

    @contextmanager
    def _started(self, scratch: Path) -> Iterator[tuple[Pool, Iterator[Piece]]]:
        """As many workers as the input is worth, and its pieces."""
        survey = self._survey
        size, pieces = survey.bytes, None
        if size is None:
            pieces = self._pieces(scratch)
            first = list(islice(pieces, 2))
            size, pieces = (0 if len(first) < 2 else None), chain(first, pieces)
        work = None if size is None else size + survey.files * _BYTES_WORTH_A_FILE
        most_workers = None if work is None else max(work // _BYTES_WORTH_A_WORKER, 1)
        with start_workers(self.running, replace(survey.needs, most_workers=most_workers)) as pool:
            yield pool, pieces or self._pieces(scratch)

    def _publish(self, ledger: Ledger, draft: Path) -> TokenCache:
        """Give the cache its folder, which appears whole or not at all."""
        encoding = self.encoding
        lengths = self.tokenizer.token_byte_lengths.astype(LENGTH).tobytes()
        manifest = Manifest(
            identity=ledger.content.identity(),
            family=self.family.name,
            fingerprint=encoding.fingerprint,
            tokenizer=self.tokenizer_name,
            vocab_size=encoding.model.vocab_size,
            bos_id=encoding.bos_id,
            eos_id=encoding.eos_id,
            add_bos=encoding.add_bos,
            add_eos=encoding.add_eos,
            allow_special=encoding.allowed_json,
            compressed=encoding.compress,
            inputs=self.input_names,
            reading=self.reading.to_json(),
            shard=self._shard,
            statistics=ledger.statistics.to_json(),
            dropped_bytes=ledger.dropped_bytes,
            token_lengths_checksum=checksum(lengths),
            runs=ledger.runs(),
        )
        draft.mkdir()
        (draft / TOKEN_LENGTHS).write_bytes(lengths)
        manifest.write(draft)
        path = self.family.cache_path(manifest.identity)
        with folder_locked(self.family.root):
            if (cache := self._opened(path)) is not None:
                return cache
            if path.exists():
                for name in (TOKEN_LENGTHS, MANIFEST):
                    (draft / name).replace(path / name)
            else:
                draft.rename(path)
        return TokenCache(path, manifest)

    def _found(self, path: Path | None) -> TokenCache | None:
        """The cache at `path`, with the warnings that building it gave."""
        cache = None if path is None else self._opened(path)
        if cache is not None:
            statistics = ReadStatistics.from_json(manifest_of(cache).statistics)
            if statistics.skipped:
                skipped = counted(statistics.skipped, "bad record")
                warn(f"Skipped {skipped} when this cache was built.")
            self.corpus.report(
                ReadStatistics(replaced=statistics.replaced, replaced_in=statistics.replaced_in)
            )
            warn_of_dropped(manifest_of(cache).dropped_bytes)
            log.info("Found the cache: %s.", _contents(cache))
        return cache

    def _opened(self, path: Path) -> TokenCache | None:
        """The cache at `path`, if it is there and sound."""
        if not is_cache(path):
            return None
        try:
            manifest = Manifest.read(path)
            manifest.check_for_use(path, even_if_read_only=True)
        except Damaged as damage:
            if not _is_writable(self.family.root):
                raise
            self._report_damage(damage)
            return None
        return TokenCache(path, manifest)

    def _report_damage(self, damage: Damaged) -> None:
        if str(damage) not in self._damage_reported:
            self._damage_reported.add(str(damage))
            warn(f"{str(damage).removesuffix(FORMAT.remedy).strip()} What it held is made again.")

    def _pieces(self, scratch: Path) -> Iterator[Piece]:
        return self.corpus.pieces(self._cutter, scratch, whole_documents=bool(self.reading.share))

    def _progress(self, label: str) -> AbstractContextManager[None]:
        return show_progress(label, self._survey.bytes, BYTES, enabled=self.running.progress)

    @cached_property
    def _settings(self) -> str:
        return json_checksum([self.encoding.checksum, self.reading.to_json()])

    @cached_property
    def _cache_settings(self) -> str:
        """A shard is known by its job too, since equal shares of two jobs are not the same."""
        return json_checksum([self._settings, self._shard])

    @cached_property
    def _shard(self) -> Json | None:
        if self.reading.share is None:
            return None
        index, count = self.reading.share
        job = None if self.corpus.has_stream else self._survey.identity
        return {"index": index, "count": count, "job": job}

    @cached_property
    def _cutter(self) -> Cutter:
        return Cutter(Splitter(self.encoding.model.rules))

    @cached_property
    def _survey(self) -> Survey:
        model = self.encoding.model
        copied, tables = encoder_memory(model), least_table_memory(model)
        needs = Needs(driver=_DRIVER_MEMORY + copied, tables=tables, copied=copied)
        return self.corpus.survey(self.running, needs)


def _is_writable(folder: Path) -> bool:
    return not folder.is_dir() or os.access(folder, os.W_OK)


def _contents(cache: TokenCache) -> str:
    size = format_size(sum(segment.size for segment in manifest_of(cache).segments))
    return f"{counted(len(cache), 'document')}, {counted(len(cache.tokens), 'token')}, {size}"
