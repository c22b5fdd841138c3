"""`mmbpe.prune`: shrinks a tokenizer to what some stores use.

It counts the uses of each token. Those stay that must, and those that would be missed most.
"""

import base64
import heapq
import logging
import operator
from collections.abc import Callable, Mapping
from dataclasses import replace
from fractions import Fraction
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from mmbpe.corpus.batch import Batch
from mmbpe.corpus.outputs.destination import Destination
from mmbpe.errors import Error, UsageError, warn
from mmbpe.kernels.merge_list import MergeList
from mmbpe.kernels.pairs import BREAK
from mmbpe.keywords import keywords_checked
from mmbpe.pretokenize.rules import MarkSpaces, Prepend, Split, SplitRules, contrasted
from mmbpe.runtime.arrays import Int64s, bounds_of, view
from mmbpe.runtime.budget import Needs, RunOptions, table_memory
from mmbpe.runtime.files import StrPath
from mmbpe.runtime.integrity import StoredFormat, json_checksum
from mmbpe.runtime.pool.pool import Pool
from mmbpe.runtime.pool.processes import start_workers
from mmbpe.runtime.profiling import profiled
from mmbpe.runtime.progress import BYTES, advance, show_progress
from mmbpe.runtime.sizes import MIB, counted, format_size
from mmbpe.store.chunks import PAGE_SYMBOLS
from mmbpe.tokenizer.conventions import named_ids
from mmbpe.tokenizer.decoder import space_mark
from mmbpe.tokenizer.encoder import BatchEncoder, encoder_memory
from mmbpe.tokenizer.loading_budget import LoadingBudget
from mmbpe.tokenizer.model import Model
from mmbpe.tokenizer.segmenters import Bpe, Unigram
from mmbpe.tokenizer.token_bounds import rules_for_training
from mmbpe.tokenizer.tokenizer import Tokenizer, TokenizerSource, as_tokenizer, model_of
from mmbpe.training import workspace
from mmbpe.training.mix import Mix, Stores, WeightedChunk, summed_in_shares
from mmbpe.training.report import as_number

_KEPT_PERCENT = 75  # of a Unigram vocabulary, in a round
_CHOICE_BYTES = 300  # for each token: its parts, its count and its place in the heap
_BYTES_PER_PAGE_SYMBOL = 64

USAGE = StoredFormat("mmbpe token usage", 1, "Delete it, and the tokens are counted again.")

_MOST_CACHE_BYTES = 16 * MIB  # a store's words never come twice, but their parts do

Parts = list[tuple[int, ...]]  # by id, the tokens that it is built from

log = logging.getLogger(__name__)


@keywords_checked
@profiled
def prune(
    tokenizer: TokenizerSource,
    stores: Stores,
    output: StrPath | None = None,
    *,
    vocab_size: int,
    pattern: str | None = None,
    overwrite: bool = False,
    storage_options: Mapping[str, Any] | None = None,
    work_dir: StrPath | None = None,
    memory: int | str | None = None,
    workers: int | None = None,
    ray: str | None = None,
    progress: bool = False,
    cpu_profile: StrPath | None = None,
    memory_profile: StrPath | None = None,
) -> Tokenizer:
    """Shrink a BPE or Unigram tokenizer to the `vocab_size` tokens that the stores need most.

    Every byte stays, as do the special tokens and whatever a kept token is built from. The ids
    close up, and `id_map` tells the old one of each. With `output`, the result is also saved.

    >>> store = mmbpe.ingest(texts=["hello world"], output="hello.store", template=gpt2)
    >>> small = mmbpe.prune(gpt2, [store], vocab_size=300)
    >>> small.vocab_size, len(small.encode("hello world"))
    (300, 2)
    """
    run = RunOptions(memory=memory, workers=workers, ray=ray, progress=progress)
    mix, vocab_size = Mix(stores), operator.index(vocab_size)
    budget, storage = LoadingBudget(run), storage_options or {}
    model = model_of(
        as_tokenizer(tokenizer, pattern, budget, for_ids=False, storage_options=storage)
    )
    rules = _rules_for_words(model, mix.rules)
    folder, needs = None, _memory_needs(model, mix)
    settings = {"prune": model.fingerprint, "vocab_size": vocab_size}
    if output is not None:
        folder = Destination.of(output, storage, overwrite=overwrite, progress=progress).absolute()
        needs = replace(needs, driver=needs.driver + folder.memory)
        workspace.check_output(folder, mix, settings)
    name = json_checksum(
        ["prune", model.fingerprint, mix.identity, mix.rules.to_json(), str(folder)]
    )

    with workspace.entered(work_dir, folder, name[:16], 0) as place:
        with start_workers(run, needs) as pool:
            parts = parts_of(model)
            _require_size(model, parts, vocab_size)
            uses_of = partial(_token_uses, mix, rules, pool, place.checkpoint, progress)
            small, before, after = _shrunk(model, parts, uses_of, vocab_size)
        old, new = (Fraction(int(uses.sum()), mix.scale) for uses in (before, after))
        meta = {
            "settings": settings,
            "stores": mix.describe(),
            "tokens_before": as_number(old),
            "tokens_after": as_number(new),
        }
        result = Tokenizer(small, meta=meta)
        if folder is not None:
            place.save([result], [folder])
    log.info(
        "Kept %s of %s. The stores used %s of them, and now take %s in place of %s (%+.2f%%).",
        f"{vocab_size:,}",
        counted(len(model.ids), "token"),
        f"{np.count_nonzero(before):,}",
        counted(round(new), "token"),
        f"{round(old):,}",
        100 * float((new - old) / (old or 1)),
    )
    return result


def _shrunk(
    model: Model, parts: Parts, uses_of: Callable[[Model], Int64s], vocab_size: int
) -> tuple[Model, Int64s, Int64s]:
    """With the uses of the tokens before and after."""
    before = uses = uses_of(model)
    while True:
        size = vocab_size
        if isinstance(model.segmenter, Unigram):
            # Which pieces stand in for a lost one is only known by counting again.
            step = min(len(model.ids) * _KEPT_PERCENT // 100, 2 * int(np.count_nonzero(uses)))
            size = max(step, vocab_size)
        model = _restricted(model, choose(model, parts, uses, size))
        uses = uses_of(model)
        if size == vocab_size:
            return model, before, uses
        parts = parts_of(model)


def _require_size(model: Model, parts: Parts, vocab_size: int) -> None:
    if vocab_size > len(model.ids):
        raise UsageError(
            f"--vocab-size {vocab_size} is more than the tokenizer's "
            f"{counted(len(model.ids), 'token')}. To grow it, use `mmbpe train --extend`."
        )
    if vocab_size < (least := len(_required_ids(model, parts))):
        raise UsageError(
            f"--vocab-size {vocab_size} is too small: the alphabet and the special tokens take "
            f"{least} ids. Ask for at least that many."
        )


def _memory_needs(model: Model, mix: Mix) -> Needs:
    longest = max(source.chunk.longest_word for source in mix.sources)
    encoder = encoder_memory(model)
    return Needs(
        driver=16 * MIB + encoder + _CHOICE_BYTES * model.vocab_size,
        tables=8 * MIB,
        reserve=encoder + _BYTES_PER_PAGE_SYMBOL * (PAGE_SYMBOLS + longest),
        most_workers=workspace.useful_workers(mix),
        reason=f"for a word of {format_size(longest)}" if longest > MIB else "",
    )


def _rules_for_words(model: Model, store: SplitRules) -> SplitRules:
    """What a store's words still have to go through to become the tokenizer's words."""
    tokenizer = model.rules
    if tokenizer.splits_like(store) or rules_for_training(model).splits_like(store):
        return replace(tokenizer, normalizers=(), steps=())
    own, of_store = contrasted(tokenizer, store)
    difference = f"The tokenizer's splitting ({own}) is not the store's ({of_store})"
    remedy = "Ingest the text with this tokenizer as --template"
    if store.normalizers or not all(isinstance(step, Split) for step in store.steps):
        raise Error(f"{difference}, which changes the text. {remedy}.")
    warn(f"{difference}, so the counts of its tokens are estimates. {remedy} for exact ones.")
    return replace(  # a word is not the start of a text
        tokenizer,
        normalizers=tuple(part for part in tokenizer.normalizers if not isinstance(part, Prepend)),
        steps=tuple(
            replace(step, prefix="never") if isinstance(step, MarkSpaces) else step
            for step in tokenizer.steps
        ),
    )


def _token_uses(
    mix: Mix, rules: SplitRules, pool: Pool, checkpoint: Path, progress: bool, model: Model
) -> Int64s:
    """By id, in weighted counts. They go to the `checkpoint`, so that a restart has them."""
    known = USAGE.read(checkpoint) if checkpoint.exists() else {}
    if model.fingerprint not in known:
        job = partial(_count_tokens, replace(model, rules=rules))
        with show_progress("Counting", mix.symbols, BYTES, enabled=progress):
            uses = summed_in_shares(job, mix.sources, pool)
        known[model.fingerprint] = base64.b64encode(uses.astype("<i8").data).decode()
        USAGE.write(checkpoint, known)
    return np.frombuffer(base64.b64decode(known[model.fingerprint]), "<i8").astype(np.int64)


def _count_tokens(model: Model, sources: list[WeightedChunk]) -> Int64s:
    encoder = BatchEncoder(model, min(table_memory(), _MOST_CACHE_BYTES))
    uses = np.zeros(model.vocab_size, np.int64)
    for source in sources:
        for words in source.read():
            ids, ends = encoder.encode(Batch(words.data, words.bounds), allow_special=False)
            np.add.at(uses, ids, np.repeat(words.counts, np.diff(ends)))
        advance(source.chunk.symbols)
    return uses


def parts_of(model: Model) -> Parts:
    """The two halves of a merge, or the characters of a Unigram piece."""
    parts: Parts = [()] * model.vocab_size
    if isinstance(model.segmenter, Unigram):
        for id_, spelling in enumerate(model.spellings()):
            if spelling and len(name := model.names[id_] or "") > 1:
                parts[id_] = tuple(model.ids[unit] for unit in name if unit in model.ids)
        return parts
    merges = model.segmenter.merges
    for left, right, merged in zip(*(column.data for column in merges.T), strict=True):
        parts[merged] = left, right
    # Converted vocabularies list every way to split a token, of which encoding takes only one.
    # It is what becomes of the token's text under the merges that make shorter tokens.
    lengths, spellings, alphabet = model.name_lengths, model.spellings(), model.alphabet()
    ambiguous = np.flatnonzero(np.bincount(merges[:, 2], minlength=model.vocab_size) > 1)
    for length in np.unique(lengths[ambiguous]):
        ids = ambiguous[lengths[ambiguous] == length].tolist()
        bounds = bounds_of([len(spellings[id_]) for id_ in ids], np.int32)
        symbols = alphabet.spell_words(b"".join(spellings[id_] for id_ in ids), bounds)
        shorter = MergeList(merges[lengths[merges[:, 2]] < length].ravel())
        stream, owners = shorter.merge_words(view(symbols, np.int32), np.array(ids, np.int64))
        halves = view(stream, np.int32).tolist()
        start = 0
        for id_ in view(owners, np.int64).tolist():
            end = halves.index(BREAK, start)
            parts[id_], start = tuple(halves[start:end]), end + 1
    return parts


def _required_ids(model: Model, parts: Parts) -> set[int]:
    """The bytes, the added tokens, those with a role, and characters that have no fallback."""
    marking, has_fallback = space_mark(model.rules), min(model.byte_ids) >= 0
    characters = [
        id_
        for character, id_ in model.character_ids.items()
        if not has_fallback or character.isascii() or (marking and character == marking.mark)
    ]
    conventions = model.conventions
    names = [model.unknown or "", *conventions.roles.values(), *conventions.extra_special_tokens]
    names += [name for name, _ in named_ids(conventions.post_processor)]
    named = [model.ids.get(name, -1) for name in names]
    required: set[int] = set()
    waiting = [*model.byte_ids, *model.added_ids, *characters, *named]
    while waiting:
        if (id_ := waiting.pop()) >= 0 and id_ not in required:
            required.add(id_)
            waiting += parts[id_]
    return required


def choose(model: Model, parts: Parts, uses: Int64s, vocab_size: int) -> NDArray[np.bool_]:
    """By id, whether it stays.

    Again and again, the cheapest token goes that no other is built from, and its parts take over
    its uses. A use costs one more token, or for a character as many as it has further bytes.
    """
    required, counts = _required_ids(model, parts), uses.tolist()
    extra = {id_: len(character.encode()) - 1 for character, id_ in model.character_ids.items()}
    dependents = [0] * model.vocab_size
    for some in parts:
        for part in some:
            dependents[part] += 1

    def entry(id_: int) -> tuple[int, int]:
        return counts[id_] * extra.get(id_, 1), -id_  # of equals, the later token goes

    stays = np.array([name is not None for name in model.names])
    free = (id_ for id_ in model.ids.values() if not dependents[id_] and id_ not in required)
    heap = sorted(map(entry, free))
    for _ in range(int(stays.sum()) - vocab_size):
        id_ = -heapq.heappop(heap)[1]
        stays[id_] = False
        for part in parts[id_]:
            counts[part] += counts[id_]
            dependents[part] -= 1
            if not dependents[part] and part not in required:
                heapq.heappush(heap, entry(part))
    return stays


def _restricted(model: Model, stays: NDArray[np.bool_]) -> Model:
    """`model` with only these tokens, in their old order and with no gaps."""
    segmenter = model.segmenter
    if isinstance(segmenter, Bpe):
        new_ids = (np.cumsum(stays) - 1).astype(np.int32)
        merges = segmenter.merges[stays[segmenter.merges].all(axis=1)]
        segmenter = replace(segmenter, merges=new_ids[merges])
    else:
        segmenter = replace(segmenter, scores=segmenter.scores[stays[: len(segmenter.scores)]])
    names = tuple(model.names[id_] for id_ in np.flatnonzero(stays).tolist())
    return replace(model, names=names, segmenter=segmenter)
