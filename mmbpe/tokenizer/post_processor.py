"""The post-processor of a tokenizer.json: the tokens that go around a text, or a pair of texts."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from mmbpe.errors import Error
from mmbpe.runtime.arrays import Int32s
from mmbpe.runtime.integrity import Json

FIRST, SECOND = "$A", "$B"


def template(single: Sequence[str], pair: Sequence[str] | None = None) -> Json:
    """A TemplateProcessing of tokens and `$A`, such as `["<s>", "$A"]`.

    Without `pair`, the second text is framed as the first and has the type id 1.
    """
    second = [SECOND if piece == FIRST else piece for piece in single] if pair is None else []
    first = single if pair is None else pair
    tokens = dict.fromkeys(piece for piece in (*single, *first) if piece not in (FIRST, SECOND))
    return {
        "type": "TemplateProcessing",
        "single": _pieces(single, 0),
        "pair": _pieces(first, 0) + _pieces(second, 1),
        "special_tokens": {name: {"id": name, "ids": [0], "tokens": [name]} for name in tokens},
    }


def _pieces(pieces: Sequence[str], type_id: int) -> list[Json]:
    return [
        {"Sequence": {"id": piece[1], "type_id": type_id}}
        if piece in (FIRST, SECOND)
        else {"SpecialToken": {"id": piece, "type_id": type_id}}
        for piece in pieces
    ]


def frame(processor: Json | None) -> tuple[list[str], list[str]]:
    """The tokens that go before one text, and those that go after it."""
    match processor:
        case None | {"type": "ByteLevel"}:
            return [], []
        case {"cls": [str(first), _], "sep": [str(last), _]}:  # BERT's and RoBERTa's
            return [first], [last]
        case {"processors": list(members)}:
            frames = list(map(frame, members))
            before = [name for names, _ in reversed(frames) for name in names]
            return before, [name for _, names in frames for name in names]
        case {"single": list(pieces), "special_tokens": dict(tokens)}:
            sides: list[list[str]] = [[]]
            for piece in pieces:
                if "Sequence" in piece:
                    sides.append([])
                else:
                    sides[-1] += tokens[piece["SpecialToken"]["id"]]["tokens"]
            if len(sides) == 2:
                return sides[0], sides[1]
    raise Error(
        "The tokenizer's post-processor does more than put tokens around a text, so mmbpe cannot "
        "apply it. Use to_transformers(), or add the tokens yourself."
    )


def frame_ids(processor: Json | None, ids: Mapping[str, int]) -> tuple[list[int], list[int]]:
    """`frame` as ids. A token that the vocabulary lacks has the id that the processor states."""
    stated = dict(named_ids(with_current_ids(processor, ids)))
    before, after = frame(processor)
    return [stated[name] for name in before], [stated[name] for name in after]


def framed(
    ids: Int32s, offsets: Int32s, before: list[int], after: list[int]
) -> tuple[Int32s, Int32s]:
    """The texts `ids[offsets[i]:offsets[i + 1]]`, each with these ids around it."""
    added = np.array(before + after, np.int32)
    places = np.column_stack([offsets[:-1], offsets[1:]]).repeat([len(before), len(after)], axis=1)
    grown = np.insert(ids, places.ravel(), np.tile(added, len(places)))
    return grown, offsets + np.arange(len(offsets), dtype=np.int32) * len(added)


def named_ids(part: Any) -> Iterator[tuple[str, int]]:
    """Each token that a post-processor names, with the id that it states."""
    match part:
        case [str(name), int(id_)]:
            yield name, id_
        case {"ids": list(ids), "tokens": list(names)}:
            yield from zip(names, ids, strict=False)
        case dict() | list():
            for member in part.values() if isinstance(part, dict) else part:
                yield from named_ids(member)


def with_current_ids(part: Any, ids: Mapping[str, int]) -> Any:
    """A post-processor for a vocabulary in which its tokens may have moved."""
    match part:
        case [str(name), int()] if name in ids:
            return [name, ids[name]]
        case {"ids": list(), "tokens": list(names)} if all(str(name) in ids for name in names):
            return {**part, "ids": [ids[str(name)] for name in names]}
        case dict():
            return {key: with_current_ids(value, ids) for key, value in part.items()}
        case list():
            return [with_current_ids(member, ids) for member in part]
    return part
