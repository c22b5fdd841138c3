"""The peers' encoders. They count their tokens, and write nothing."""

from collections.abc import Iterator
from typing import Any

from bench.jobs import inputs
from bench.jobs.common import SEPARATOR, Answer, files_of, hash_ids


def gigatoken(corpus: str, folder: str) -> Answer:
    return {"tokens": sum(len(batch.layout.content) for batch in _gigatoken(corpus, folder))}


def gigatoken_ids(corpus: str, folder: str) -> Answer:
    """Not timed."""
    from itertools import pairwise

    from gigatoken import Tokenizer

    kind = "u2" if Tokenizer(f"{folder}/tokenizer.json").vocab_size <= 1 << 16 else "u4"
    return hash_ids(
        batch.layout.content.data[start:end].astype(kind)
        for batch in _gigatoken(corpus, folder)
        for start, end in pairwise(batch.layout.offsets.data)
    )


def _gigatoken(corpus: str, folder: str) -> Iterator[Any]:
    from gigatoken import BytesSource, Tokenizer

    parts: Iterator[Any]
    if corpus.endswith(".txt"):
        parts = (BytesSource(block, SEPARATOR) for block in inputs.text_blocks(corpus))
    elif corpus.endswith(".parquet"):
        parts = map(_awkward_strings, inputs.arrow_columns(corpus))
    else:
        parts = inputs.strings(corpus)
    return map(Tokenizer(f"{folder}/tokenizer.json").encode_batch, parts)


def _awkward_strings(column: Any) -> Any:
    """Arrow's own bytes, without the mask of nulls, which gigatoken refuses."""
    import awkward

    layout = awkward.from_arrow(column).layout
    while layout.is_option:
        layout = layout.content
    return awkward.Array(layout.to_ListOffsetArray64())


def gigatoken_file(corpus: str, folder: str) -> Answer:
    """It reads the file itself, and holds all the ids."""
    from gigatoken import JsonlFileSource, ParquetFileSource, TextFileSource, Tokenizer

    if corpus.endswith(".txt"):
        source = TextFileSource([corpus], separator=SEPARATOR)
    elif corpus.endswith(".parquet"):
        source = ParquetFileSource([corpus])
    else:
        source = JsonlFileSource([str(path) for path in files_of(corpus)])
    encoded = Tokenizer(f"{folder}/tokenizer.json").encode_files(source)
    return {"tokens": len(encoded.layout.content)}


def snaptokens(corpus: str, folder: str) -> Answer:
    from snaptokens import Tokenizer

    encode = Tokenizer.from_file(f"{folder}/tokenizer.json").encode_batch_flat
    return {"tokens": sum(len(encode(batch)[0]) // 4 for batch in inputs.strings(corpus))}


def tokenizers(corpus: str, folder: str) -> Answer:
    from tokenizers import Tokenizer

    encode = Tokenizer.from_file(f"{folder}/tokenizer.json").compile().encode_batch
    encoded = (encode(batch, add_special_tokens=False) for batch in inputs.strings(corpus))
    return {"tokens": sum(sum(map(len, batch)) for batch in encoded)}
