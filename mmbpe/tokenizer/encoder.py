"""From batches of documents to ids."""

from itertools import pairwise

import numpy as np

from mmbpe.corpus.batch import Batch
from mmbpe.errors import Error, UsageError
from mmbpe.kernels.best_path import BestPath
from mmbpe.kernels.encode import Encoder
from mmbpe.kernels.hot_words import MEMO_BYTES
from mmbpe.pretokenize.rules import Transform
from mmbpe.pretokenize.splitter import Splitter, Words, rules_memory
from mmbpe.runtime.arrays import Int32s, Integers, bounds_of, id_dtype, view
from mmbpe.runtime.sizes import MIB
from mmbpe.tokenizer.model import Model
from mmbpe.tokenizer.segmenters import Bpe
from mmbpe.tokenizer.token_bounds import encoding_rules
from mmbpe.tokenizer.token_names import spelling_of

AllowSpecial = bool | frozenset[str]

_KEEP_ASCII = {Transform("NFC"), Transform("NFD"), Transform("NFKC"), Transform("NFKD")}


class BatchEncoder:
    """For one thread at a time. It remembers the ids of words within `cache_bytes`."""

    def __init__(self, model: Model, cache_bytes: int) -> None:
        self.splitter = Splitter(encoding_rules(model))
        self._scanner = self.splitter.lone_scanner
        self._normalizes = bool(model.rules.normalizers)
        self._keeps_ascii = _KEEP_ASCII.issuperset(self.splitter.rules.normalizers)
        self._id_type = id_dtype(model.vocab_size).type
        # Indexed by a run's token, where -1, for none, picks the last.
        self._run_ids = np.array([*model.added_ids, -1], np.int32)
        self._kernel = _kernel_for(model, cache_bytes)

    @property
    def dropped(self) -> int:
        """The bytes that had no token, so far."""
        return self._kernel.dropped()

    def encode(self, batch: Batch, *, allow_special: AllowSpecial) -> tuple[Int32s, Int32s]:
        """The ids, and their offsets by document."""
        ids, offsets = self.encode_for_storing(batch, allow_special=allow_special)
        return ids.astype(np.int32), offsets

    def encode_for_storing(
        self,
        batch: Batch,
        *,
        allow_special: AllowSpecial,
        bos: int | None = None,
        eos: int | None = None,
    ) -> tuple[Integers, Int32s]:
        """As `encode`, in the ids' `id_dtype`. Only a document's true ends get `bos` and `eos`."""
        split = self.splitter.split if self._scanner is None else self.splitter.unsplit
        words = split(batch.data, batch.offsets, allow_special, continued=batch.continued)
        run_ends, run_ids = words.run_ends, self._run_ids[words.run_tokens]
        document_ends = words.document_ends
        if eos is not None:  # a document's last run ends in no added token
            run_ids[document_ends[: len(document_ends) - batch.unfinished] - 1] = eos
        if bos is not None:  # as a run of no words
            first_runs = np.r_[0, document_ends][batch.continued : -1]
            run_ends = np.insert(run_ends, first_runs, np.r_[0, run_ends][first_runs])
            run_ids = np.insert(run_ids, first_runs, bos)
            document_ends = document_ends + np.arange(len(document_ends)) + (not batch.continued)
        ids, id_ends = self._kernel.encode(
            words.data, words.bounds, run_ends, run_ids, batch.continued, self._scanner
        )
        offsets = np.zeros(len(document_ends) + 1, np.int32)
        offsets[1:] = view(id_ends, np.int32)[document_ends - 1]
        return view(ids, self._id_type), offsets

    def encode_words(self, words: Words) -> tuple[Int32s, Int32s]:
        """The ids of the words alone, without added tokens, and their offsets by word."""
        if self._kernel.summing is not None and len(words.bounds) > 2:
            return self._encode_in_turn(words)
        each = np.arange(len(words.bounds), dtype=np.int32)
        ids, ends = self._kernel.encode(
            words.data, words.bounds, each, np.full_like(each, -1), False
        )
        return view(ids, self._id_type).astype(np.int32), view(ends, np.int32)

    def _encode_in_turn(self, words: Words) -> tuple[Int32s, Int32s]:
        """SentencePiece's sum of scores, which breaks ties, goes on from word to word of a run."""
        openers, parts = {0, *words.run_ends.tolist()}, []
        one, no_id = np.ones(1, np.int32), np.full(1, -1, np.int32)
        for index, (start, end) in enumerate(pairwise(words.bounds.tolist())):
            word, bounds = words.data[start:end], np.array([0, end - start], np.int32)
            ids, _ = self._kernel.encode(word, bounds, one, no_id, index not in openers)
            parts.append(view(ids, self._id_type).astype(np.int32))
        return np.concatenate(parts), bounds_of(list(map(len, parts)), np.int32)

    def encode_text(self, data: bytes, allow_special: AllowSpecial) -> list[int]:
        """The ids of one document. A short one spends most of `encode` on setting up arrays."""
        if (
            self._scanner is not None
            and (not self._normalizes or (self._keeps_ascii and data.isascii()))
            and not self.splitter.may_find_tokens(data, allow_special)
        ):
            return self._kernel.encode_text(self._scanner, data)
        batch = Batch(data, np.array([0, len(data)], np.int32))
        ids: list[int] = self.encode(batch, allow_special=allow_special)[0].tolist()
        return ids


def _kernel_for(model: Model, cache_bytes: int) -> Encoder:
    alphabet, segmenter = model.alphabet(), model.segmenter
    is_narrow = id_dtype(model.vocab_size).itemsize == 2
    if isinstance(segmenter, Bpe):
        merges, ids = segmenter.merges.ravel(), model.whole_word_ids.tolist()
        whole_words = {spelling_of(model.names[id_] or "", model.unit) or b"": id_ for id_ in ids}
        return Encoder(alphabet, merges, whole_words, cache_bytes, is_narrow, None, segmenter.ranks)
    names = model.names[: len(segmenter.scores)]
    pieces = [spelling_of(name or "", model.unit) or b"" for name in names]
    # Plain text never yields a special token.
    for id_ in [*model.special_ids.values(), *np.flatnonzero(~segmenter.usable()).tolist()]:
        if id_ < len(pieces):
            pieces[id_] = b""
    bounds = bounds_of(list(map(len, pieces)), np.int32)
    paths = BestPath(
        alphabet,
        b"".join(pieces),
        bounds,
        segmenter.summed_scores,
        segmenter.unknown_score,
        segmenter.single_precision,
    )
    return Encoder(alphabet, Bpe().merges.ravel(), {}, cache_bytes, is_narrow, paths)


def with_shared_tables(model: Model) -> Model:
    """Builds what encoders only read, so that the workers forked later have one copy."""
    if isinstance(model.segmenter, Bpe):
        _ = model.segmenter.ranks, model.whole_word_ids, model.character_ids
    return model


def encoder_memory(model: Model) -> int:
    """What a `BatchEncoder` and its model take, besides `cache_bytes` and the batch."""
    characters = int(model.name_lengths.sum())
    if isinstance(bpe := model.segmenter, Bpe):
        own = vocabulary_memory(model.vocab_size, characters, len(bpe.merges))
        tables = 120 * model.vocab_size + 2 * characters if bpe.ignore_merges else 0
    else:
        own = vocabulary_memory(model.vocab_size, characters, 0)
        tables = 120 * model.vocab_size + 24 * characters
    return 4 * MIB + MEMO_BYTES + own + tables + rules_memory(model.rules)


def vocabulary_memory(tokens: int, characters: int, merges: int) -> int:
    """The names, their index and the merges, also while they are loaded or sent to a worker."""
    return 160 * tokens + 6 * characters + 60 * merges


def start_token(model: Model, add_bos: bool | None) -> int | None:
    """The id that begins each document. For None, the post-processor says whether one does."""
    if add_bos is not None and not add_bos:
        return None
    if add_bos and (id_ := model.role_id("bos")) is not None:
        return id_
    try:
        before, _ = model.frame_ids()
    except Error:
        before = None
    if add_bos and len(before or ()) != 1:
        raise UsageError(
            "The tokenizer names no start token. Pass --no-add-bos, or set bos_token in its "
            "tokenizer_config.json."
        )
    if before is None or len(before) > 1 or max(before, default=0) >= model.vocab_size:
        raise Error(
            "The tokenizer's post-processor does not simply put one of its tokens before a text. "
            "Pass --add-bos for the start token alone, or --no-add-bos for none."
        )
    return before[0] if before else None


def end_token(model: Model, eos_token: str | None) -> int:
    """The id that ends each document: of `eos_token`, else the tokenizer's own."""
    id_ = model.role_id("eos") if eos_token is None else model.find(eos_token)
    if id_ is not None:
        return id_
    if eos_token is not None:
        raise UsageError(f"--eos-token {eos_token!r} is not a token of this tokenizer.")
    raise Error(
        "The tokenizer has no end token. Name one of its tokens with --eos-token, "
        "or pass --no-add-eos."
    )
