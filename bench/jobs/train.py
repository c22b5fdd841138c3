"""The peers' trainers. Each leaves its merges in merges.txt, in GPT-2's spelling, if it has any."""

import os
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from bench.jobs.common import SEPARATOR, Answer, byte_spellings, documents

_GPT2_PATTERN = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"


def gigabpe(corpus: str, vocab_size: int) -> Answer:
    from gigabpe import train_bpe

    _, merges = train_bpe(
        [corpus], vocab_size=vocab_size, special_tokens=[SEPARATOR], pretokenizer="bytelevel"
    )
    return _save(merges)


def gigatoken(corpus: str, vocab_size: int) -> Answer:
    from gigatoken import TextFileSource, train_bpe

    _, merges = train_bpe(TextFileSource([corpus], separator=SEPARATOR), vocab_size, [SEPARATOR])
    spellings = byte_spellings()
    return _save([part.decode("latin-1").translate(spellings) for part in pair] for pair in merges)


def ffbpe(corpus: str, vocab_size: int) -> Answer:
    from ffbpe import BpeTrainer, PreTokenizer

    counter = PreTokenizer([SEPARATOR]).word_counter()
    counter.add_source(documents(corpus))
    trainer = BpeTrainer([SEPARATOR], initial_alphabet="byte_level")
    trainer.add_word_counter(counter)
    trainer.train(vocab_size)
    trainer.save_files("vocab.json", "counted.txt")
    return _save(
        line.split(" ")[:2] for line in Path("counted.txt").read_text("utf-8").splitlines()
    )


def rustbpe(corpus: str, vocab_size: int) -> Answer:
    from rustbpe import Tokenizer

    tokenizer = Tokenizer()
    # It has no special tokens, so one id fewer gives as many merges.
    tokenizer.train_from_iterator(documents(corpus), vocab_size - 1, pattern=_GPT2_PATTERN)
    return {"vocab_size": tokenizer.vocab_size}


def tokenizers(corpus: str, vocab_size: int) -> Answer:
    tokenizer, trainer = _byte_level("BpeTrainer", vocab_size=vocab_size)
    tokenizer.train_from_iterator(documents(corpus), trainer)
    tokenizer.model.save(".")
    return {}


def parity(corpora: list[str], merges: int) -> Answer:
    tokenizer, trainer = _byte_level("ParityBpeTrainer", num_merges=merges)
    trainer.train_from_iterator(tokenizer, [*map(documents, corpora)], ratio=[1.0] * len(corpora))
    tokenizer.model.save(".")
    return {}


def sentencepiece(corpus: str, vocab_size: int, model: str = "unigram") -> Answer:
    """Unigram or BPE, with the words of mmbpe's `sentencepiece` preset."""
    from sentencepiece import SentencePieceTrainer

    SentencePieceTrainer.train(
        sentence_iterator=documents(corpus),
        model_prefix=model,
        model_type=model,
        vocab_size=vocab_size,
        byte_fallback=True,
        normalization_rule_name="identity",
        remove_extra_whitespaces=False,
        split_by_unicode_script=False,
        split_by_number=False,
        max_sentence_length=1 << 30,
        num_threads=len(os.sched_getaffinity(0)),
        minloglevel=2,
    )
    return {}


def sentencepiece_tokens(corpus: str) -> Answer:
    from sentencepiece import SentencePieceProcessor

    encode = SentencePieceProcessor("unigram.model").encode
    return {"tokens": sum(len(encode(text)) for text in documents(corpus))}


def _byte_level(trainer: str, **size: int) -> tuple[Any, Any]:
    """An empty tokenizer of `tokenizers` that splits as GPT-2, and the trainer of this name."""
    from tokenizers import Tokenizer, models, pre_tokenizers, trainers

    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    return tokenizer, getattr(trainers, trainer)(
        **size,
        special_tokens=[SEPARATOR],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )


def _save(merges: Iterable[Sequence[str]]) -> Answer:
    Path("merges.txt").write_text("".join(f"{left} {right}\n" for left, right in merges), "utf-8")
    return {}
