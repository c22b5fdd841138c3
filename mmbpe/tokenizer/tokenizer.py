"""The public `Tokenizer`."""

import logging
import operator
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import cached_property
from itertools import pairwise
from typing import TYPE_CHECKING, Any, Never, TypeAlias, cast

import numpy as np

from mmbpe.corpus.sources.remote.addresses import is_address
from mmbpe.errors import UsageError
from mmbpe.keywords import keywords_checked, wrong_keyword
from mmbpe.runtime.arrays import Int32s, Int64s, bounds_of, view
from mmbpe.runtime.files import StrPath
from mmbpe.runtime.integrity import Json
from mmbpe.runtime.sizes import MIB, counted
from mmbpe.tokenizer.conventions import framed
from mmbpe.tokenizer.decoder import Decoder, DecodeStream, byte_lengths
from mmbpe.tokenizer.encoder import AllowSpecial, BatchEncoder
from mmbpe.tokenizer.formats.folder import save_folder
from mmbpe.tokenizer.formats.loaded_objects import LoadedObject, to_transformers
from mmbpe.tokenizer.loading import load_model, refuse_unused
from mmbpe.tokenizer.loading_budget import LoadingBudget
from mmbpe.tokenizer.model import Model
from mmbpe.tokenizer.texts import batches_of, utf8_of

if TYPE_CHECKING:
    from mmbpe.corpus.outputs.destination import Destination
    from mmbpe.tokenizer.offsets import OffsetFinder

# The most that remembered words may take. The table starts small and grows with the text.
_WORD_CACHE_BYTES = 128 * MIB

log = logging.getLogger(__name__)


class TokenBatch:
    """The ids of several texts: text `i` is `ids[offsets[i]:offsets[i + 1]]`, or `batch[i]`.

    >>> batch = gpt2.encode_batch(["hello world", "", "hello"])
    >>> len(batch), batch[0].tolist(), batch.ids.tolist(), batch.offsets.tolist()
    (3, [31373, 995], [31373, 995, 31373], [0, 2, 2, 3])
    """

    def __init__(self, ids: Int32s, offsets: Int64s) -> None:
        self.ids = ids
        self.offsets = offsets

    def __len__(self) -> int:
        return len(self.offsets) - 1

    def __getitem__(self, index: int) -> Int32s:
        index = operator.index(index)
        if not -len(self) <= index < len(self):
            raise IndexError(f"There is no text {index} in a batch of {len(self)}.")
        index %= len(self)
        return self.ids[self.offsets[index] : self.offsets[index + 1]]

    def __iter__(self) -> Iterator[Int32s]:
        return (self.ids[start:end] for start, end in pairwise(self.offsets.tolist()))

    def __repr__(self) -> str:
        return f"<TokenBatch of {counted(len(self), 'text')}, {counted(len(self.ids), 'token')}>"


class Tokenizer:
    """A tokenizer, from `Tokenizer.load` or `mmbpe.train`.

    It never changes. Threads may share one, and it works in forked and spawned processes.

    >>> gpt2 = mmbpe.Tokenizer.load("openai-community/gpt2")
    >>> gpt2.decode(gpt2.encode("hello world"))
    'hello world'
    """

    _has_warned_of_uncovered = False

    def __init__(self, model: Model, *, meta: Json | None = None) -> None:
        self._model = model
        self._meta = meta or {}
        # A call takes an encoder and puts it back. Unlike a lock, that is safe across a fork.
        self._idle_encoders: list[BatchEncoder] = []

    def __getstate__(self) -> dict[str, Any]:
        return {"_model": self._model, "_meta": self._meta, "_idle_encoders": []}

    def __repr__(self) -> str:
        return f"<Tokenizer of {counted(self.vocab_size, 'token')}, {self.fingerprint}>"

    @classmethod
    @keywords_checked
    def load(
        cls,
        source: "TokenizerSource",
        *,
        pattern: str | None = None,
        storage_options: Mapping[str, Any] | None = None,
    ) -> "Tokenizer":
        """Load a folder, a file such as tokenizer.json or tokenizer.model, or a Hub name.

        `NAME@REVISION` pins the latter. An object of `tokenizers` or `transformers` is taken too.
        `pattern` is for files that hold none: `gpt2` by default, and required for .tiktoken.
        The folder or file may be an address, such as `s3://bucket/tok`, with `storage_options`.

        >>> mmbpe.Tokenizer.load("openai-community/gpt2").vocab_size
        50257
        """
        loaded = as_tokenizer(source, pattern, storage_options=storage_options or {})
        return cls(loaded._model, meta=loaded._meta)

    def save(
        self,
        folder: StrPath,
        *,
        overwrite: bool = False,
        storage_options: Mapping[str, Any] | None = None,
    ) -> None:
        """Write tokenizer.json and its side files, as `transformers.AutoTokenizer` loads them.

        A tokenizer that mmbpe saved in `folder` is replaced. Another tool's, or a chat template
        that was added since, is replaced only with `overwrite`. Other files stay. At an
        address, such as `s3://bucket/tok`, any other tokenizer needs `overwrite`.

        >>> gpt2.save("copy")
        >>> mmbpe.Tokenizer.load("copy").fingerprint == gpt2.fingerprint
        True
        """
        from mmbpe.corpus.outputs.destination import Destination  # not needed to load and encode

        save_to(self, Destination.of(folder, storage_options, overwrite=overwrite))

    @property
    def vocab_size(self) -> int:
        """One more than the highest id, special and added tokens included."""
        return self._model.vocab_size

    @property
    def fingerprint(self) -> str:
        """A hash of all that decides the ids of a text, and of nothing else."""
        return self._model.fingerprint

    @property
    def eos_id(self) -> int | None:
        """The id of the configured end token, else of `<|endoftext|>` or `</s>`."""
        return self._model.role_id("eos")

    @property
    def bos_id(self) -> int | None:
        """The id of the configured start token, else of `<s>`."""
        return self._model.role_id("bos")

    @property
    def pad_id(self) -> int | None:
        """The id of the configured padding token, else of `<pad>`."""
        return self._model.role_id("pad")

    def encode(
        self,
        text: str,
        *,
        allow_special: bool | Iterable[str] = False,
        add_special_tokens: bool = False,
        **mistyped: Never,
    ) -> list[int]:
        """The ids of `text`. `add_special_tokens` puts the post-processor's tokens around them.

        A special token in the text is plain text, unless `allow_special` is True or holds it.

        >>> gpt2.encode("hello world"), gpt2.encode("<|endoftext|>", allow_special=True)
        ([31373, 995], [50256])
        """
        if mistyped:
            raise wrong_keyword(self.encode, mistyped)
        allowed = False if allow_special is False else allowed_tokens(self._model, allow_special)
        data = utf8_of(text)
        encoder = self._take_encoder()
        dropped_before = encoder.dropped
        ids = encoder.encode_text(data, allowed)
        self._put_back(encoder, dropped_before)
        return [*self._frame[0], *ids, *self._frame[1]] if add_special_tokens else ids

    @keywords_checked
    def encode_batch(
        self,
        texts: Iterable[str],
        *,
        allow_special: bool | Iterable[str] = False,
        add_special_tokens: bool = False,
    ) -> TokenBatch:
        """The ids of each of `texts`: strings, or an Arrow array of them.

        >>> [ids.tolist() for ids in gpt2.encode_batch(["hello world", "hello"])]
        [[31373, 995], [31373]]
        """
        allowed = allowed_tokens(self._model, allow_special)
        batches = batches_of(texts)
        ids = bytearray()  # grows in place, where joining parts would hold them twice
        lengths = [np.zeros(0, np.int32)]
        encoder = self._take_encoder()
        dropped_before = encoder.dropped
        for batch in batches:
            batch_ids, offsets = encoder.encode(batch, allow_special=allowed)
            if add_special_tokens:
                batch_ids, offsets = framed(batch_ids, offsets, *self._frame)
            ids += batch_ids.data
            lengths.append(np.diff(offsets))
        self._put_back(encoder, dropped_before)
        return TokenBatch(view(ids, np.int32), bounds_of(np.concatenate(lengths), np.int64))

    @keywords_checked
    def encode_with_offsets(
        self,
        text: str,
        *,
        allow_special: bool | Iterable[str] = False,
        add_special_tokens: bool = False,
    ) -> tuple[list[int], list[tuple[int, int]]]:
        """The ids as `encode` gives them, and for each its start and end among the characters.

        >>> gpt2.encode_with_offsets("hello world")
        ([31373, 995], [(0, 5), (5, 11)])
        """
        allowed, data = allowed_tokens(self._model, allow_special), utf8_of(text)
        encoder = self._take_encoder()
        dropped_before = encoder.dropped
        ids, spans = self._offset_finder.encode(encoder, text, data, allowed)
        self._put_back(encoder, dropped_before)
        before, after = self._frame if add_special_tokens else ([], [])
        return [*before, *ids, *after], [(0, 0)] * len(before) + spans + [(0, 0)] * len(after)

    def decode(self, ids: Iterable[int], *, skip_special: bool = False, **mistyped: Never) -> str:
        """The text of `ids`, with or without the special tokens. Part of a character gives U+FFFD.

        >>> gpt2.decode([31373, 995])
        'hello world'
        """
        if mistyped:
            raise wrong_keyword(self.decode, mistyped)
        return (self._skipping_decoder if skip_special else self._decoder).text(ids)

    @keywords_checked
    def decode_bytes(self, ids: Iterable[int], *, skip_special: bool = False) -> bytes:
        r"""As `decode`, in UTF-8 and with parts of characters as they are.

        >>> gpt2.decode_bytes([23877]), gpt2.decode_bytes([23877, 229]).decode()
        (b'\xe6\x96', '文')
        """
        return (self._skipping_decoder if skip_special else self._decoder).decode(ids)

    @keywords_checked
    def decode_batch(
        self, rows: Iterable[Iterable[int]], *, skip_special: bool = False
    ) -> list[str]:
        """The text of each row: of lists, a matrix or a `TokenBatch`.

        >>> gpt2.decode_batch([[31373, 995], [31373, 50256]], skip_special=True)
        ['hello world', 'hello']
        """
        decoder = self._skipping_decoder if skip_special else self._decoder
        return decoder.texts(rows)

    @keywords_checked
    def decode_stream(self, *, skip_special: bool = False) -> DecodeStream:
        """For ids that come one at a time: `step` gives the new text, and "" inside a character.

        >>> stream = gpt2.decode_stream()
        >>> [stream.step(id_) for id_ in (31373, 995)]
        ['hello', ' world']
        """
        return DecodeStream(self._skipping_decoder if skip_special else self._decoder)

    def token_to_id(self, token: str | bytes) -> int | None:
        """The id of one token, by its text or else by its name in vocab.json. None if it has none.

        >>> gpt2.token_to_id(" world"), gpt2.token_to_id("Ġworld"), gpt2.token_to_id("a b")
        (995, 995, None)
        """
        if not isinstance(token, str | bytes):
            raise UsageError(f"A token is a str or bytes, not {type(token).__name__}.")
        return self._model.find(token)

    def id_to_token(self, id_: int) -> str | None:
        """The token's name in `get_vocab`, or None for an id that is not in use.

        >>> gpt2.id_to_token(995), gpt2.id_to_token(60_000)
        ('Ġworld', None)
        """
        if not hasattr(id_, "__index__"):
            raise UsageError(f"An id is a whole number, not {id_!r}.")
        return self._model.names[id_] if 0 <= id_ < self.vocab_size else None

    def get_vocab(self) -> dict[str, int]:
        """A new dict of every token's id by its name, special and added tokens included.

        >>> gpt2.get_vocab()["Ġworld"]
        995
        """
        return self._model.vocabulary()

    def to_transformers(self) -> Any:
        """The tokenizer that `transformers.AutoTokenizer` would load from a saved folder.

        >>> gpt2.to_transformers()("hello world").input_ids
        [31373, 995]
        """
        return to_transformers(self._model)

    @cached_property
    def token_byte_lengths(self) -> Int64s:
        """By id, how many bytes of text the token stands for: 0 for a special token.

        >>> gpt2.token_byte_lengths[[31373, 995, 50256]].tolist()
        [5, 6, 0]
        """
        return byte_lengths(self._model)

    @cached_property
    def _decoder(self) -> Decoder:
        return Decoder(self._model)

    @cached_property
    def _skipping_decoder(self) -> Decoder:
        return Decoder(self._model, skip_special=True)

    @cached_property
    def _offset_finder(self) -> "OffsetFinder":
        from mmbpe.tokenizer.offsets import OffsetFinder  # which no job needs

        return OffsetFinder(self._model)

    @cached_property
    def _frame(self) -> tuple[list[int], list[int]]:
        return self._model.frame_ids()

    def _take_encoder(self) -> BatchEncoder:
        try:
            return self._idle_encoders.pop()
        except IndexError:
            return BatchEncoder(self._model, _WORD_CACHE_BYTES)

    def _put_back(self, encoder: BatchEncoder, dropped_before: int) -> None:
        dropped = encoder.dropped - dropped_before
        self._idle_encoders.append(encoder)
        if dropped and not self._has_warned_of_uncovered:
            self._model.warn_of_uncovered(dropped, " This tokenizer will not say so again.")
            self._has_warned_of_uncovered = True


TokenizerSource: TypeAlias = Tokenizer | StrPath | LoadedObject


def as_tokenizer(
    tokenizer: TokenizerSource,
    pattern: str | None = None,
    budget: LoadingBudget | None = None,
    *,
    for_ids: bool = True,
    tell: Callable[[str], None] = log.warning,
    storage_options: Mapping[str, Any] | None = None,
) -> Tokenizer:
    """`for_ids` says that a model may get the ids, so `tell` hears if transformers' differ.

    An address is taken only with `storage_options`, which may be empty.
    """
    if isinstance(tokenizer, Tokenizer):
        refuse_unused(pattern, tokenizer._model, "a loaded Tokenizer")
        return tokenizer
    if storage_options is not None and is_address(tokenizer):
        from mmbpe.tokenizer.formats.remote import fetched

        with fetched(cast(StrPath, tokenizer), storage_options) as copy:
            return as_tokenizer(copy, pattern, budget, for_ids=for_ids, tell=tell)
    model, meta = load_model(tokenizer, pattern, budget, tell if for_ids else None)
    return Tokenizer(model, meta=meta)


def save_to(tokenizer: Tokenizer, folder: "Destination") -> None:
    save_folder(tokenizer._model, folder, tokenizer._meta)


def model_of(tokenizer: Tokenizer) -> Model:
    """For the other packages. It is no method, since every member of `Tokenizer` is public."""
    return tokenizer._model


def decoder_of(tokenizer: Tokenizer) -> Decoder:
    return tokenizer._decoder


def allowed_tokens(model: Model, allow_special: bool | Iterable[str]) -> AllowSpecial:
    if isinstance(allow_special, bool):
        return allow_special
    if isinstance(allow_special, str) or not isinstance(allow_special, Iterable):
        raise UsageError(
            f"allow_special takes True, False or a set of tokens, not {allow_special!r}."
        )
    allowed = frozenset(allow_special)
    for content in allowed.difference(model.special_ids):
        if all(token.content != content for token in model.rules.added_tokens):
            raise UsageError(f"allow_special names {content!r}, which is not a special token.")
    return allowed
