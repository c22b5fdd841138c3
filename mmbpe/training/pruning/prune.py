"""`mmbpe.prune`: shrinks a tokenizer to what some stores use."""

import logging
import operator
from fractions import Fraction

import numpy as np

from mmbpe.errors import UsageError
from mmbpe.keywords import keywords_checked
from mmbpe.runtime.arrays import Int64s
from mmbpe.runtime.budget import Needs
from mmbpe.runtime.files import StrPath, require_writable_folder, user_cache_folder, user_path
from mmbpe.runtime.integrity import json_checksum
from mmbpe.runtime.pool.processes import start_workers
from mmbpe.runtime.profiling import profiled
from mmbpe.runtime.run_options import RunOptions
from mmbpe.runtime.sizes import MIB, counted, format_size
from mmbpe.store.chunks import PAGE_SYMBOLS
from mmbpe.tokenizer.encoder import encoder_memory
from mmbpe.tokenizer.formats.folder import check_can_save
from mmbpe.tokenizer.loading_budget import LoadingBudget
from mmbpe.tokenizer.model import Model
from mmbpe.tokenizer.segmenters import Unigram
from mmbpe.tokenizer.tokenizer import Tokenizer, TokenizerSource, as_tokenizer, model_of
from mmbpe.training import workspace
from mmbpe.training.mix import Mix, Stores
from mmbpe.training.pruning.choice import Parts, choose, parts_of, required_ids, restricted
from mmbpe.training.pruning.usage import Usage, rules_for_words
from mmbpe.training.report import as_number

_KEPT_PERCENT = 75  # of a Unigram vocabulary, in a round
_CHOICE_BYTES = 300  # for each token: its parts, its count and its place in the heap
_BYTES_PER_PAGE_SYMBOL = 64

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
    model = model_of(as_tokenizer(tokenizer, pattern, LoadingBudget(run), for_ids=False))
    rules = rules_for_words(model, mix.rules)
    folder = None if output is None else user_path(output).absolute()
    if folder is not None:
        require_writable_folder(folder)
        check_can_save(folder, overwrite=overwrite)
    if work_dir is None:
        work_dir = folder.parent if folder else user_cache_folder()
    name = json_checksum(
        ["prune", model.fingerprint, mix.identity, mix.rules.to_json(), str(folder)]
    )

    with workspace.entered(user_path(work_dir), name[:16], 0) as place:
        with start_workers(run, _memory_needs(model, mix)) as pool:
            parts = parts_of(model)
            _require_size(model, parts, vocab_size)
            usage = Usage(mix, rules, pool, place.checkpoint, progress)
            small, before, after = _shrunk(model, parts, usage, vocab_size)
        old, new = (Fraction(int(uses.sum()), mix.scale) for uses in (before, after))
        meta = {
            "settings": {"prune": model.fingerprint, "vocab_size": vocab_size},
            "stores": mix.describe(),
            "tokens_before": as_number(old),
            "tokens_after": as_number(new),
        }
        result = Tokenizer(small, meta=meta)
        if folder is not None:
            result.save(folder, overwrite=overwrite)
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
    model: Model, parts: Parts, usage: Usage, vocab_size: int
) -> tuple[Model, Int64s, Int64s]:
    """With the uses of the tokens before and after."""
    before = uses = usage.of(model)
    while True:
        size = vocab_size
        if isinstance(model.segmenter, Unigram):
            # Which pieces stand in for a lost one is only known by counting again.
            step = min(len(model.ids) * _KEPT_PERCENT // 100, 2 * int(np.count_nonzero(uses)))
            size = max(step, vocab_size)
        model = restricted(model, choose(model, parts, uses, size))
        uses = usage.of(model)
        if size == vocab_size:
            return model, before, uses
        parts = parts_of(model)


def _require_size(model: Model, parts: Parts, vocab_size: int) -> None:
    if vocab_size > len(model.ids):
        raise UsageError(
            f"--vocab-size {vocab_size} is more than the tokenizer's "
            f"{counted(len(model.ids), 'token')}. To grow it, use `mmbpe train --extend`."
        )
    if vocab_size < (least := len(required_ids(model, parts))):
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
