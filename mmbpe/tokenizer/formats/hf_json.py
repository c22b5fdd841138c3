"""Hugging Face's tokenizer.json."""

import json
from array import array
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from mmbpe.errors import Error, warn
from mmbpe.pretokenize.rules import AddedToken
from mmbpe.runtime.arrays import Int32s
from mmbpe.runtime.integrity import Json
from mmbpe.tokenizer.conventions import Conventions, with_current_ids
from mmbpe.tokenizer.formats import tekken
from mmbpe.tokenizer.formats.hf_rules import (
    decoder_json,
    normalizer_json,
    pre_tokenizer_json,
    read_rules,
)
from mmbpe.tokenizer.formats.json_stream import JsonStream, json_stream
from mmbpe.tokenizer.formats.named_vocabulary import (
    Malformed,
    Unsupported,
    is_in_order,
    joined_merges,
    merge_pairs,
    merge_parts,
    merge_rows,
    names_by_id,
    reading,
    size_of_json,
    vocabulary_members,
    without_first_comma,
)
from mmbpe.tokenizer.model import Model, short_slices
from mmbpe.tokenizer.segmenters import Bpe, Segmenter, Unigram
from mmbpe.tokenizer.token_names import FALLBACK_NAMES

FILE_NAME = "tokenizer.json"

_MODEL_END = b"\n  }\n}\n"


@dataclass
class Pieces:
    """The vocabulary of a Unigram model."""

    names: list[str]
    scores: "array[float]"

    def ids(self) -> dict[str, int]:
        ids = dict(zip(self.names, range(len(self.names)), strict=True))
        if len(ids) < len(self.names):
            twice = next(name for id_, name in enumerate(self.names) if ids[name] != id_)
            raise Unsupported(f"the piece {twice!r} twice")
        return ids

    def segmenter(self, settings: Json) -> Unigram:
        scores = np.array(self.scores, np.float64)
        if not (np.abs(scores) < 1e100).all():
            raise Malformed("a score is not a finite number")
        return Unigram(scores, bool(settings.get("single_precision")))

    def unknown(self, unk_id: int | None) -> str | None:
        if unk_id is not None and not 0 <= unk_id < len(self.names):
            raise Malformed(f"its unk_id {unk_id} is not in the vocabulary")
        return None if unk_id is None else self.names[unk_id]


def read_document(path: Path) -> Any:
    """What a JSON file holds, but with its long lists in compact forms."""
    with json_stream(path) as stream:
        if stream.peek() != "{":
            return stream.value()
        document: Json = {}
        for key in stream.keys():  # noqa: SIM118
            if key == "vocab" and stream.peek() == "[":
                document[key] = tekken.read_vocab(stream)
            else:
                document[key] = _read_model(stream) if key == "model" else stream.value()
        return document


def _read_model(stream: JsonStream) -> Any:
    if stream.peek() != "{":
        return stream.value()
    model: Json = {}
    for key in stream.keys():  # noqa: SIM118
        if key == "vocab" and stream.peek() == "{":
            model[key] = {}
            for ids in stream.slices():
                model[key].update(ids)
        elif key == "vocab" and stream.peek() == "[":
            model[key] = _read_pieces(stream)
        elif key == "merges":
            model[key] = list(_read_merges(stream, model.get("vocab", {})))
        else:
            model[key] = stream.value()
    return model


def _read_pieces(stream: JsonStream) -> Pieces:
    pieces = Pieces([], array("d"))
    for entries in stream.slices():
        pieces.names += [name for name, _ in entries]
        pieces.scores.extend([score for _, score in entries])
    return pieces


def _read_merges(stream: JsonStream, ids: dict[str, int]) -> Iterator[Int32s | list[str]]:
    """Slices of the merges: rows of ids, or their parts where a token is not known yet."""
    number, names = 1, list(ids) if isinstance(ids, dict) and is_in_order(ids) else []
    for merges in stream.slices() if stream.peek() == "[" else [stream.value() or []]:
        parts = merge_parts(merges, number)
        number += len(merges)
        rows = None
        with suppress(Malformed, AttributeError, TypeError, ValueError, OverflowError):
            rows = merge_rows(parts, ids, names)  # a fault is named later, after graver ones
        yield parts if rows is None else rows


def model_from_json(document: Json, conventions: Conventions, path: Path) -> Model:
    """`document` is from `read_document`. Call it within `vocabulary.reading(path)`."""
    part = document["model"]
    _refuse_what_changes_ids(document, path)
    size_of_json([document.get("normalizer"), document.get("pre_tokenizer")])
    unit, rules = read_rules(document)
    pieces = part["vocab"] if isinstance(part["vocab"], Pieces) else None
    ids: dict[str, int] = pieces.ids() if pieces else part["vocab"]
    tokens = _add_tokens(document.get("added_tokens") or [], ids, path)
    names = names_by_id(ids)
    segmenter: Segmenter
    if pieces:
        segmenter, unknown = pieces.segmenter(part), pieces.unknown(part.get("unk_id"))
    else:
        merges = joined_merges(
            rows if isinstance(rows, np.ndarray) else merge_rows(rows, ids)
            for rows in part["merges"]
        )
        segmenter, unknown = Bpe(merges, bool(part.get("ignore_merges"))), part.get("unk_token")
    model = Model(
        unit,
        rules.with_tokens(tokens),
        names,
        segmenter,
        byte_fallback=unit == "unicode" and bool(part.get("byte_fallback")),
        unknown=unknown,
        fuse_unknown=bool(pieces or part.get("fuse_unk")),
        conventions=_with_own_conventions(conventions, document),
    )
    if per_call := [setting for setting in ("truncation", "padding") if document.get(setting)]:
        warn(
            f"{path} sets {' and '.join(per_call)}, which mmbpe neither applies nor saves again: "
            "a text gets all of its ids, and no others."
        )
    vars(model)["ids"] = ids  # fills the cache
    if -1 in model.byte_ids:
        if (
            unit == "byte"
            and part.get("byte_fallback")
            and not ids.keys().isdisjoint(FALLBACK_NAMES)
        ):
            raise Unsupported("byte_fallback together with ByteLevel")
        if model.unknown is not None and model.unknown not in ids:
            raise Malformed(f"its unk_token {model.unknown!r} is not in the vocabulary")
    return model if model.unknown is None or model.unknown in ids else replace(model, unknown=None)


def _with_own_conventions(conventions: Conventions, document: Json) -> Conventions:
    """transformers takes these where the configuration says nothing."""
    per_call = {name: document.get(name) or {} for name in ("padding", "truncation")}
    left = {f"{n}_side": "left" for n, part in per_call.items() if part.get("direction") == "Left"}
    added = {entry["content"] for entry in document.get("added_tokens") or []}
    pad: Any = per_call["padding"].get("pad_token")
    return replace(
        conventions,
        roles={"pad_token": pad, **conventions.roles} if pad in added else conventions.roles,
        settings=left | conventions.settings,
        post_processor=document.get("post_processor"),
    )


def with_tokens(model: Model, tokens: Iterable[tuple[int | None, AddedToken]], path: Path) -> Model:
    """`model` with tokens that the file at `path` lists, some with an id, as in transformers."""
    own = {token.content: token for token in model.rules.added_tokens}
    entries = [{"id": id_, **vars(t)} for id_, t in tokens if own.get(t.content) != t]
    if not entries:
        return model
    ids = dict(model.ids)
    with reading(path):
        own |= {token.content: token for token in _add_tokens(entries, ids, path)}
        return replace(model, rules=model.rules.with_tokens(own.values()), names=names_by_id(ids))


def added_token_from_json(entry: Json) -> AddedToken:
    special = bool(entry.get("special"))
    flags = {flag: bool(entry.get(flag)) for flag in ("lstrip", "rstrip", "single_word")}
    normalized = bool(entry.get("normalized", not special))
    return AddedToken(entry["content"], special, normalized=normalized, **flags)


def json_bytes(value: object) -> bytes:
    return json.dumps(value, ensure_ascii=False, indent=2).encode(errors="backslashreplace") + b"\n"


def model_to_json(model: Model) -> Iterator[bytes]:
    added = sorted(zip(model.added_ids, model.rules.added_tokens, strict=True))
    settings = json_bytes(
        {
            "version": "1.0",
            "truncation": None,
            "padding": None,
            "added_tokens": [{"id": id_, **vars(token)} for id_, token in added],
            "normalizer": normalizer_json(model),
            "pre_tokenizer": pre_tokenizer_json(model),
            "post_processor": with_current_ids(model.conventions.post_processor, model.ids),
            "decoder": decoder_json(model),
            "model": {
                **_model_settings(model),
                **({"user_symbols": True} if model.rules.user_symbols else {}),
            },
        }
    )
    yield settings.removesuffix(_MODEL_END)
    if isinstance(model.segmenter, Unigram):
        yield from _scored_pieces(model, model.segmenter)
    else:
        yield from _vocab_and_merges(model)
    yield _MODEL_END


def _model_settings(model: Model) -> Json:
    if isinstance(segmenter := model.segmenter, Unigram):
        return {
            "type": "Unigram",
            "unk_id": model.unknown_id,
            "byte_fallback": model.byte_fallback,
            **({"single_precision": True} if segmenter.single_precision else {}),
        }
    return {
        "type": "BPE",
        "dropout": None,
        "unk_token": model.unknown,
        "continuing_subword_prefix": None,
        "end_of_word_suffix": None,
        "fuse_unk": model.fuse_unknown,
        "byte_fallback": model.byte_fallback,
        "ignore_merges": segmenter.ignore_merges,
    }


def _scored_pieces(model: Model, unigram: Unigram) -> Iterator[bytes]:
    yield b',\n    "vocab": ['
    for part in short_slices(model.name_lengths[: len(unigram.scores)]):
        names = (json.encoder.encode_basestring(name or "") for name in model.names[part])
        lines = map("\n      [{}, {!r}]".format, names, unigram.scores[part].tolist())
        yield (("," if part.start else "") + ",".join(lines)).encode()
    yield b"\n    ]"


def _vocab_and_merges(model: Model) -> Iterator[bytes]:
    """As `json_bytes` would lay them out, which is slow: `json` indents in pure Python."""
    yield b',\n    "vocab": {'
    # With the added tokens, or Hugging Face would number those anew.
    yield from without_first_comma(vocabulary_members(model, b",\n      ", b": "))
    yield b'\n    },\n    "merges": ['
    layout = b",\n      [\n        ", b",\n        ", b"\n      ]"
    yield from without_first_comma(merge_pairs(model, layout, quoted=True))
    yield b"\n    ]" if len(model.bpe().merges) else b"]"


def _refuse_what_changes_ids(document: Json, path: Path) -> None:
    part = document["model"]
    kind = part.get("type") or _kind_by_fields(part)
    if kind not in ("BPE", "Unigram"):
        raise Error(f"{path} holds a {kind} model. mmbpe works with BPE and Unigram only.")
    for setting in ("dropout", "continuing_subword_prefix", "end_of_word_suffix"):
        if part.get(setting):
            raise Unsupported(f"{setting} ({part[setting]!r})")
    if document.get("piece_normalizer"):
        raise Unsupported("piece_normalizer")


def _kind_by_fields(model: Json) -> str:
    """Early files do not say."""
    if "merges" in model:
        return "BPE"
    if isinstance(model["vocab"], Pieces):
        return "Unigram"
    return "WordPiece" if "max_input_chars_per_word" in model else "WordLevel"


def _add_tokens(entries: list[Json], ids: dict[str, int], path: Path) -> list[AddedToken]:
    """Enter the tokens into `ids` as Hugging Face does, which pays no heed to the ids stated."""
    tokens: dict[str, AddedToken] = {}
    renumbered = []
    for entry in entries:
        if entry["content"]:
            token = tokens[entry["content"]] = added_token_from_json(entry)
            if ids.setdefault(token.content, len(ids)) != entry["id"] is not None:
                renumbered.append(entry)
    if renumbered:
        content, stated = renumbered[0]["content"], renumbered[0]["id"]
        warn(
            f"{path} states ids for added tokens that do not follow on from its vocabulary. As "
            f"in Hugging Face they get others: {content!r} is {ids[content]}, not {stated}."
        )
    return list(tokens.values())
