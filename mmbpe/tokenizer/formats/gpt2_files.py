"""GPT-2's pair of files: merges.txt, with or without vocab.json."""

import json
import re
from collections.abc import Iterator
from itertools import chain
from operator import add
from pathlib import Path

from mmbpe.errors import Error
from mmbpe.pretokenize.rules import AddedToken, SplitRules
from mmbpe.tokenizer.formats.named_vocabulary import (
    Malformed,
    joined_merges,
    merge_pairs,
    merge_parts,
    merge_rows,
    names_by_id,
    reading,
    vocabulary_members,
    without_first_comma,
)
from mmbpe.tokenizer.model import Model, short_slices
from mmbpe.tokenizer.segmenters import Bpe
from mmbpe.tokenizer.token_names import BYTE_NAMES, BYTE_NAMES_IN_GPT2_ORDER, FALLBACK_NAMES, Unit

VOCAB_NAME = "vocab.json"
MERGES_NAME = "merges.txt"

_END_OF_TEXT = "<|endoftext|>"
_LOOKS_SPECIAL = re.compile(r"<.+>|\[.+\]")


def read_gpt2_files(
    merges_path: Path,
    vocab_path: Path | None,
    rules: SplitRules,
    added: dict[int, AddedToken] | None,
) -> Model:
    """`added` holds the tokens that a configuration beside the files lists, by id.

    Where nothing says, the special tokens are told by their looks.
    """
    is_told, added = added is not None, added or {}
    with reading(merges_path):
        text = merges_path.read_text(encoding="utf-8-sig")
        lines = [line for line in text.split("\n") if line]
        if not lines:
            raise Malformed("it is empty")
        parts = merge_parts(lines[1:] if lines[0].startswith("#version") else lines)
        merged = list(map(add, parts[::2], parts[1::2]))
    with reading(vocab_path or merges_path):
        ids = json.loads(vocab_path.read_bytes()) if vocab_path else _implied_ids(merged, added)
        ids |= {token.content: id_ for id_, token in added.items()}
        names = names_by_id(ids)
    unit = _unit(ids, parts, merges_path)
    with reading(merges_path):
        bpe = Bpe(joined_merges([merge_rows(parts, ids)]))
    unmade = ids.keys() - merged - set(FALLBACK_NAMES)
    special = sorted(filter(_LOOKS_SPECIAL.fullmatch, unmade), key=ids.__getitem__)
    with reading(vocab_path or merges_path):
        tokens = added.values() if is_told else [AddedToken(content, True) for content in special]
    return Model(unit, rules.with_tokens(tokens), names, bpe, byte_fallback=unit == "unicode")


def vocab_to_json(model: Model) -> Iterator[bytes]:
    return chain([b"{"], without_first_comma(vocabulary_members(model, b",", b":")), [b"}"])


def merges_to_text(model: Model) -> Iterator[bytes] | None:
    """None if a merge holds a space or a line end, which the format cannot."""
    merged = model.bpe().merges[:, 2]
    for part in short_slices(model.name_lengths[merged]):
        text = "".join(model.names[id_] or "" for id_ in merged[part].tolist())
        if " " in text or "\n" in text or "\r" in text:
            return None
    return chain([b"#version: 0.2\n"], merge_pairs(model, (b"", b" ", b"\n"), quoted=False))


def _implied_ids(merged: list[str], added: dict[int, AddedToken]) -> dict[str, int]:
    """GPT-2's numbering: the bytes, the merges, the end token. Listed tokens keep their ids."""
    names = list(dict.fromkeys([*BYTE_NAMES_IN_GPT2_ORDER, *merged]))
    made = set(names)
    for id_, token in sorted(added.items()) or [(len(names), AddedToken(_END_OF_TEXT, True))]:
        if token.content not in made:
            made.add(token.content)
            names.insert(id_, token.content)
    return {name: id_ for id_, name in enumerate(names)}


def _unit(ids: dict[str, int], parts: list[str], path: Path) -> Unit:
    """The files do not say. Refuses those that only make sense with rules they cannot hold."""
    if ids.keys() >= set(FALLBACK_NAMES):
        if " " in ids or "▁" not in ids:
            return "unicode"
    elif set("".join(parts)) <= set(BYTE_NAMES) and not any(
        part.endswith("</w>") and part not in parts[::2] for part in parts[1:200:2]
    ):
        return "byte"
    raise Error(
        f"{path} is not byte-level BPE: it uses SentencePiece's ▁, an end-of-word suffix or "
        "plain characters. Load the tokenizer's tokenizer.json instead."
    )


def pair_of(path: Path) -> list[Path]:
    """The other file that is read, if `path` is one of GPT-2's two."""
    if path.suffix.lower() in (".txt", ".bpe"):
        return [partner(path, "merges", "vocab", ".json")]
    is_vocab = "vocab" in path.stem or path.stem == "encoder"
    return [partner(path, "vocab", "merges", ".txt")] if is_vocab else []


def partner(path: Path, own: str, other: str, suffix: str) -> Path:
    """`my-vocab.json` goes with `my-merges.txt`, and OpenAI's `encoder.json` with `vocab.bpe`."""
    originals = {"encoder.json": "vocab.bpe", "vocab.bpe": "encoder.json"}
    return path.with_name(originals.get(path.name) or path.stem.replace(own, other) + suffix)
