"""`mmbpe.import_tokens`: the search and the build of `encode`, with ids in place of text."""

import logging
import os
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from contextlib import ExitStack, suppress
from dataclasses import asdict, dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar

import numpy as np

from mmbpe.cache.build.assembly import Assembly
from mmbpe.cache.build.builder import CacheBuilder
from mmbpe.cache.build.encode import recorded_inputs, recorded_tokenizer
from mmbpe.cache.build.encoding import Encoding
from mmbpe.cache.build.find import CacheFinder
from mmbpe.cache.imports.copying import CopyTokens, TokenCorpus
from mmbpe.cache.imports.listing import SUFFIXES
from mmbpe.cache.imports.readers import ImportOptions, TokenReader
from mmbpe.cache.layout import KeyFolder, cache_folder
from mmbpe.cache.manifest import Manifest
from mmbpe.cache.read.token_cache import TokenCache
from mmbpe.corpus.account import Account
from mmbpe.corpus.options import ReadOptions
from mmbpe.errors import Error, UsageError, warn
from mmbpe.keywords import keywords_checked
from mmbpe.runtime.budget import RunOptions, alone_in_budget
from mmbpe.runtime.files import StrPath, explained_os_errors
from mmbpe.runtime.integrity import json_checksum
from mmbpe.runtime.profiling import profile_paths, profiled
from mmbpe.runtime.sizes import MIB, counted
from mmbpe.tokenizer.encoder import BatchEncoder, start_token
from mmbpe.tokenizer.loading_budget import LoadingBudget
from mmbpe.tokenizer.tokenizer import Tokenizer, TokenizerSource, as_tokenizer, model_of

DTYPES = ("uint16", "uint32", "uint64")
_USUAL_ENDS = (".", "\n", ".\n", "\n\n", ".\n\n")
_SAMPLE_TOKENS, _LEAST_SAMPLE, _LEAST_RUN = 8192, 256, 16
_MOST_CHANGED = 0.02  # of a sample's ids, when their text is encoded again

log = logging.getLogger(__name__)


@keywords_checked
@profiled
def import_tokens(
    files: StrPath | Iterable[StrPath],
    tokenizer: TokenizerSource,
    *,
    format: str | None = None,
    split: str | Sequence[str] | None = None,
    eos_token: str | None = None,
    dtype: str | None = None,
    column: str | None = None,
    mask_column: str | None = None,
    drop_mask: bool = False,
    check: bool = True,
    cache_dir: StrPath | None = None,
    pattern: str | None = None,
    storage_options: Mapping[str, Any] | None = None,
    memory: int | str | None = None,
    workers: int | None = None,
    ray: str | None = None,
    progress: bool = False,
    cpu_profile: StrPath | None = None,
    memory_profile: StrPath | None = None,
) -> TokenCache:
    """The token files of Megatron, datatrove, nanoGPT or llm.c, or Parquet of ids, as a cache.

    >>> import numpy
    >>> numpy.array([15496, 995, 50256, 3886, 50256], numpy.uint16).tofile("train.bin")
    >>> cache = mmbpe.import_tokens(["train.bin"], "openai-community/gpt2")
    >>> cache[1], cache.source(1)
    (array([ 3886, 50256], dtype=uint16), DocumentSource(name='train.bin', record=1))

    `files` are files, folders or globs, and `tokenizer` is the one that made them. The keywords are
    the options of `mmbpe import`. As with `encode`, a cache that exists is found at once, and an
    interrupted call goes on where it stopped.
    """
    for option, value, choices in (("--format", format, SUFFIXES), ("--dtype", dtype, DTYPES)):
        if value is not None and value not in choices:
            raise UsageError(f"{option} is one of {', '.join(choices)}, not {value!r}.")
    if mask_column and drop_mask:
        raise UsageError("--drop-mask goes without a mask, and --mask-column names one. Keep one.")
    running = RunOptions(memory=memory, workers=workers, ray=ray, progress=progress)
    budget, storage = LoadingBudget(running), storage_options or {}
    loaded = as_tokenizer(tokenizer, pattern, budget, for_ids=False, storage_options=storage)
    encoding = Encoding.of(
        loaded,
        add_eos=False,
        add_bos=False,
        eos_token=eos_token,
        allow_special=False,
        compress=False,
        chat=None,
    )
    bos_id = None
    with suppress(Error):
        bos_id = start_token(encoding.model, True)
    importing = ImportOptions(
        format=format,
        dtype=dtype,
        column=column,
        mask_column=mask_column,
        drop_mask=bool(drop_mask),
        check=bool(check),
        vocab_size=loaded.vocab_size,
        bos_id=bos_id,
        eos_id=encoding.eos_id,
    )
    root = cache_folder(cache_dir)
    ignore = [root, *profile_paths(cpu_profile, memory_profile)]
    corpus = TokenCorpus(files, ReadOptions(split=split), importing, ignore, storage_options)
    folder = KeyFolder(root, encoding.key)
    builder = _ImportBuilder(
        finder=_ImportFinder(corpus=corpus, encoding=encoding, running=running, folder=folder),
        tokenizer=loaded,
        input_names=recorded_inputs(corpus.inputs),
        tokenizer_name=recorded_tokenizer(tokenizer),
        tokenizer_notes=[],
    )
    with explained_os_errors(root):
        return builder.run()


@dataclass(kw_only=True)
class _ImportFinder(CacheFinder):
    corpus: TokenCorpus

    @cached_property
    def settings(self) -> str:
        return json_checksum([self.encoding.checksum, asdict(self.corpus.importing)])


@dataclass(kw_only=True)
class _ImportBuilder(CacheBuilder):
    finder: _ImportFinder
    verbs: ClassVar[tuple[str, str]] = ("Importing", "Imported the ids of")

    def _work(self, scratch: Path, stack: ExitStack) -> CopyTokens:
        corpus, encoding = self.finder.corpus, self.finder.encoding
        # Files that lie together were made together, so one speaks for all.
        samples = {
            (each.format, os.path.dirname(each.file.name), each.tokenizer_name, each.doubt): each
            for each in reversed(corpus.readers)
        }
        encoder = BatchEncoder(encoding.model, MIB)
        for reader in reversed(samples.values()) if corpus.importing.check else ():
            with alone_in_budget(self.finder.running, self.finder._survey.needs):
                changed = _share_changed(reader, self.tokenizer, encoder)
            if warning := self._judged(reader, changed):
                corpus.sources.account.warn("tokenizer", warning)
        usual = (encoder.encode_text(f"a{text}".encode(), False)[-1:] for text in _USUAL_ENDS)
        return CopyTokens(
            None,
            scratch,
            encoding,
            byte_lengths=self.tokenizer.token_byte_lengths.astype(np.uint32),
            usual_ends=frozenset(id_ for ids in usual for id_ in ids),
        )

    def _judged(self, reader: TokenReader, changed: float) -> str | None:
        """One sign of another tokenizer may have another cause, and gives a warning. Two stop."""
        name, named = reader.file.name, reader.tokenizer_name
        own = {_last_part(self.tokenizer_name or ""), self.tokenizer.fingerprint}
        doubt = reader.doubt
        if named and _last_part(named) not in own:
            log.info("%s.", doubt := f"The metadata of {name} names the tokenizer {named}")
        if changed <= _MOST_CHANGED:
            return reader.doubt and f"{reader.doubt}. It may be cut short."
        sign = (
            f"This tokenizer would give other ids for the text that {name} begins with "
            f"({changed:.0%} of them)"
        )
        if doubt:
            raise Error(
                f"{doubt}. {sign}. Give the tokenizer that made it with -t, or pass --no-check."
            )
        return f"{sign}. Unless a model or BPE dropout chose them, check -t."

    def _manifest(self, assembly: Assembly, read: Account, draft: Path) -> Manifest:
        """A document that a shard's edge or a length limit cut lacks a token, so most decide."""
        corpus, edges = self.finder.corpus, read.edges
        has_bos, has_eos = (edges[name] > edges[f"no {name}"] for name in ("bos", "eos"))
        is_chat = bool(edges["masked"]) and corpus.formats == {"parquet"}
        if not is_chat and (fewer := min(edges["eos"], edges["no eos"])) > read.files:
            warning = (
                f"{counted(fewer, 'document')} of {read.documents:,} "
                f"{'lack the' if has_eos else 'have an'} end token, unlike the others. "
                "They are imported as they are."
            )
            read.warn("end tokens", warning)  # for whoever finds the cache again
            warn(warning)
        manifest = super()._manifest(assembly, read, draft)
        return replace(
            manifest,
            bos_id=corpus.importing.bos_id if has_bos and not is_chat else None,
            add_bos=has_bos and not is_chat,  # as in encoded chats, whose template writes both
            add_eos=has_eos and not is_chat,
            chat={"imported": True} if is_chat else None,
            reading=manifest.reading | {"format": ", ".join(sorted(corpus.formats))},
        )


def _last_part(name: str) -> str:
    return Path(name.removesuffix("tokenizer.json")).name.partition("@")[0].lower()


def _share_changed(reader: TokenReader, tokenizer: Tokenizer, encoder: BatchEncoder) -> float:
    """Read with another tokenizer, ids are a jumble of tokens that it would never write."""
    part = next(reader.parts())[1]
    with explained_os_errors(reader.file.name):
        if (chunk := next(reader.chunks(part), None)) is None:
            return 0
    ids = chunk.ids[:_SAMPLE_TOKENS].astype(np.int64)
    special = np.flatnonzero(np.isin(ids, list(model_of(tokenizer).special_ids.values())))
    cuts = np.unique(np.r_[special, special + 1, chunk.ends[chunk.ends < len(ids)]])
    changed = total = 0
    for run in (run.tolist() for run in np.split(ids, cuts) if len(run) >= _LEAST_RUN):
        again = encoder.encode_text(tokenizer.decode(run).encode(), False)
        changed += (Counter(run[2:-2]) - Counter(again)).total()  # its ends may have been cut
        total += len(run) - 4
    return changed / total if total >= _LEAST_SAMPLE else 0
