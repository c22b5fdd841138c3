"""`mmbpe.encode`"""

import os
from collections.abc import Collection, Iterable, Mapping
from typing import Any, Unpack

from mmbpe.cache.build.builder import CacheBuilder
from mmbpe.cache.build.encoding import Encoding
from mmbpe.cache.build.find import CacheFinder
from mmbpe.cache.build.keeping import names_to_keep
from mmbpe.cache.layout import KeyFolder, cache_folder
from mmbpe.cache.read.token_cache import TokenCache
from mmbpe.chat.reading import for_chats, messages_column
from mmbpe.chat.settings import ChatSettings
from mmbpe.corpus.corpus import Corpus, refuse_idle_options
from mmbpe.corpus.formats.registry import FORMATS
from mmbpe.corpus.options import ReadKeywords, ReadOptions
from mmbpe.corpus.sources.remote.addresses import is_address, shown
from mmbpe.errors import UsageError
from mmbpe.keywords import keywords_checked
from mmbpe.runtime.budget import RunOptions
from mmbpe.runtime.files import StrPath, explained_os_errors
from mmbpe.runtime.profiling import profile_paths, profiled
from mmbpe.tokenizer.loading_budget import LoadingBudget
from mmbpe.tokenizer.tokenizer import TokenizerSource, as_tokenizer, model_of

_INPUTS_RECORDED = 8


@keywords_checked
@profiled
def encode(
    inputs: StrPath | Iterable[StrPath] | None = None,
    tokenizer: TokenizerSource | None = None,
    *,
    texts: Iterable[str] | Iterable[Mapping[str, object]] | None = None,
    cache_dir: StrPath | None = None,
    pattern: str | None = None,
    add_eos: bool = True,
    add_bos: bool | None = None,
    eos_token: str | None = None,
    allow_special: bool | Collection[str] | None = None,
    compress: bool = False,
    keep: str | Iterable[str] | None = None,
    chat: bool = False,
    chat_template: StrPath | None = None,
    train_on: str | None = None,
    chat_options: Mapping[str, object] | None = None,
    storage_options: Mapping[str, Any] | None = None,
    memory: int | str | None = None,
    workers: int | None = None,
    ray: str | None = None,
    progress: bool = False,
    cpu_profile: StrPath | None = None,
    memory_profile: StrPath | None = None,
    **reading: Unpack[ReadKeywords],
) -> TokenCache:
    """The token cache of a corpus: found at once if it exists, and else built.

    >>> cache = mmbpe.encode(texts=["Hello world"], tokenizer="openai-community/gpt2")
    >>> cache[0]
    array([15496,   995, 50256], dtype=uint16)

    `inputs` are files, folders or globs, and `texts` is any iterable of strings. `tokenizer` is a
    `Tokenizer` or what `Tokenizer.load` takes. The keywords are the options of `mmbpe encode`.

    A document gets a start token if the tokenizer's post-processor adds one, or as `add_bos` says.
    Special tokens in the text stay text, and if most documents hold one, `allow_special` must say
    what they are: True or a set of tokens for their ids, or False for text.

    `keep` names columns of the records, which `cache.column` then gives. Asking later for another
    reads the inputs again, but tokenizes nothing.

    With `chat`, each record is a conversation. It is rendered by the tokenizer's chat template, or
    by `chat_template`, and `cache.loss_mask(i)` tells which of its tokens are learned.

    Only what no earlier cache holds is encoded, and an interrupted call goes on where it stopped.
    Many processes may make the same call at once: one builds, and the others wait.
    """
    if tokenizer is None:
        raise UsageError("encode needs a tokenizer: a Tokenizer, a path or a model name.")
    options = ReadOptions(**reading)
    if options.format and not FORMATS[options.format].has_documents:
        raise UsageError("Word counts hold no documents to encode. Give the text itself.")
    if not chat and (chat_template or train_on or chat_options):
        raise UsageError("--chat-template, --train-on and --chat-option need --chat. Add it.")
    if chat and (add_bos or not add_eos):
        option = "--add-bos" if add_bos else "--no-add-eos"
        raise UsageError(
            f"With --chat, the template writes the start and end tokens. Leave out {option}."
        )
    column = messages_column(options) if chat else None
    options = for_chats(options) if chat else options
    running = RunOptions(memory=memory, workers=workers, ray=ray, progress=progress)
    root = cache_folder(cache_dir)
    corpus = Corpus(
        inputs,
        texts,
        options,
        ignore=[root, *profile_paths(cpu_profile, memory_profile)],
        storage_options=storage_options,
        kept=names_to_keep(keep),
    )
    notes: list[str] = []
    loaded = as_tokenizer(
        tokenizer,
        pattern,
        LoadingBudget(running),
        tell=notes.append,
        storage_options=storage_options or {},
    )
    settings = None
    if chat:
        settings = ChatSettings.of(model_of(loaded), chat_template, train_on, chat_options, column)
    encoding = Encoding.of(
        loaded,
        add_eos=add_eos and not chat,
        add_bos=False if chat else add_bos,
        eos_token=eos_token,
        allow_special=allow_special,
        compress=compress,
        chat=settings,
    )
    finder = CacheFinder(
        corpus=corpus, encoding=encoding, running=running, folder=KeyFolder(root, encoding.key)
    )
    builder = CacheBuilder(
        finder=finder,
        tokenizer=loaded,
        input_names=recorded_inputs(corpus.inputs) + ["texts="] * (texts is not None),
        tokenizer_name=recorded_tokenizer(tokenizer),
        tokenizer_notes=notes,
    )
    with explained_os_errors(root):
        refuse_idle_options([corpus])
        return builder.run()


def recorded_inputs(names: list[str]) -> list[str]:
    more = len(names) - _INPUTS_RECORDED
    return [*map(_recorded_name, names[:_INPUTS_RECORDED])] + [f"and {more:,} more"] * (more > 0)


def recorded_tokenizer(tokenizer: TokenizerSource) -> str | None:
    if is_address(tokenizer):
        return shown(str(tokenizer))
    return _recorded_name(tokenizer) if isinstance(tokenizer, str | os.PathLike) else None


def _recorded_name(name: StrPath) -> str:
    """A name that still means something in another working folder."""
    if name == "-":
        return "standard input"
    return os.path.abspath(name) if os.path.exists(name) else os.fspath(name)
