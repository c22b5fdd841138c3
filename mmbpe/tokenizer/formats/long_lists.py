"""A model's vocabulary and merges as text, a little at a time, so that neither is copied whole."""

from collections.abc import Iterator

from mmbpe.kernels.name_lists import json_members, name_pairs
from mmbpe.tokenizer.model import Model, short_slices


def vocabulary_members(model: Model, before: bytes, colon: bytes) -> Iterator[bytes]:
    """As `json_members` lays them out."""
    for part in short_slices(model.name_lengths):
        yield json_members(model.names, part.start, part.stop, before, colon)


def merge_pairs(
    model: Model, layout: tuple[bytes, bytes, bytes], *, quoted: bool
) -> Iterator[bytes]:
    """As `name_pairs` lays them out."""
    merges = model.bpe().merges
    for part in short_slices(model.name_lengths[merges[:, 2]]):
        yield name_pairs(model.names, merges[part].ravel(), layout, quoted)


def without_first_comma(texts: Iterator[bytes]) -> Iterator[bytes]:
    for number, text in enumerate(filter(None, texts)):
        yield text if number else text.removeprefix(b",")
