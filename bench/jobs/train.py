"""The peers' trainers. Each leaves its merges in merges.txt, in GPT-2's spelling."""

from collections.abc import Iterable, Sequence
from pathlib import Path

from bench.jobs.common import SEPARATOR, Answer, byte_spellings, documents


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


def _save(merges: Iterable[Sequence[str]]) -> Answer:
    Path("merges.txt").write_text("".join(f"{left} {right}\n" for left, right in merges), "utf-8")
    return {}
