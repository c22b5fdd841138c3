"""Keeps what loading made of a tokenizer's files, so that the next load only maps it.

A file of tables is a checksum of the rest, the length of a JSON header, that header, and the
arrays that it lists. It is named by all that went into it, the code too, so it has no version.
"""

import json
import mmap
import os
import re
import sys
from collections.abc import Collection, Iterable
from contextlib import suppress
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from mmbpe.errors import Error
from mmbpe.pretokenize.rules import SplitRules
from mmbpe.runtime.files import atomic_write, user_cache_folder
from mmbpe.runtime.integrity import Hasher, Json, file_checksum, json_checksum
from mmbpe.runtime.sizes import MIB
from mmbpe.tokenizer.conventions import Conventions
from mmbpe.tokenizer.model import Model
from mmbpe.tokenizer.segmenters import Bpe, Segmenter, Unigram
from mmbpe.tokenizer.token_names import PackedNames
from mmbpe.version import VERSION

_FOLDER = ".mmbpe-tables"  # such a name is never read as input
_OWN_NAME = re.compile(r"[0-9a-f]{32}\.tables|\.[0-9a-f]{32}\.tables\.[0-9a-f]{16}\.partial")
_MOST_BYTES_KEPT = 256 * MIB
# Of a tokenizer's files. Less is read quickly, and more may be a corpus given by mistake.
_LEAST_SOURCE_BYTES, _MOST_SOURCE_BYTES = MIB // 4, 256 * MIB

_SEAL_BYTES, _LENGTH_BYTES, _ALIGNMENT = 32, 8, 8
_MODEL_FIELDS = ("unit", "byte_fallback", "unknown", "fuse_unknown")
_DERIVED_VALUES = ("fingerprint", "added_ids", "byte_ids", "unknown_id")
_DERIVED_ARRAYS = ("name_lengths", "whole_word_ids")


class Loaded(NamedTuple):
    model: Model
    facts: Json  # whatever else the files gave


def place_of(main: Path, files: Collection[Path], options: object) -> Path | None:
    """Where the tables of `main` belong, which is read with `files`. None if it gets none."""
    try:
        found = sorted(file for file in files if file.is_file())
        size = sum(file.stat().st_size for file in found)
        if main not in found or not _LEAST_SOURCE_BYTES <= size <= _MOST_SOURCE_BYTES:
            return None
        contents = {str(file.relative_to(main.parent)): file_checksum(file) for file in found}
        key = json_checksum([_code_checksum(), main.name, contents, repr(options)])
        return user_cache_folder() / _FOLDER / f"{key}.tables"
    except (OSError, Error):  # reading the tokenizer names the fault, if it is one
        return None


def recall(place: Path) -> Loaded | None:
    """None if the tables are missing or damaged."""
    try:
        with place.open("rb") as file:
            data = memoryview(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ))
    except (OSError, ValueError):  # an empty file cannot be mapped
        return None
    if data[:_SEAL_BYTES] != _seal(place, [body := data[_SEAL_BYTES:]]):
        return None
    with suppress(OSError):
        os.utime(place)  # the least recently used go first
    end = _LENGTH_BYTES + int.from_bytes(body[:_LENGTH_BYTES])
    header, buffers = json.loads(bytes(body[_LENGTH_BYTES:end])), []
    for _, _, size in header["arrays"].values():
        start = end + -end % _ALIGNMENT
        buffers.append(body[start : (end := start + size)])
    return _unpacked(header, buffers)


def keep(place: Path, loaded: Loaded) -> Loaded:
    """Write the tables if that can be done. Either way, this gives what `recall` would."""
    header, buffers = _packed(loaded)
    parts: list[bytes | memoryview] = [len(header).to_bytes(_LENGTH_BYTES), header, *buffers]
    body = [piece for part in parts for piece in (part, bytes(-len(part) % _ALIGNMENT))]
    with suppress(OSError, Error):
        place.parent.mkdir(parents=True, exist_ok=True)
        with atomic_write(place, durable=False) as file:  # the checksum tells of a power cut
            file.writelines([_seal(place, body), *body])
        _delete_oldest(place.parent)
    return _unpacked(json.loads(header), buffers)


def restored(place: Path) -> Model | None:
    """The model of tables that other code may have written: all that is derived is made anew."""
    with suppress(LookupError, TypeError, ValueError, Error):
        if loaded := recall(place):
            return replace(loaded.model, segmenter=replace(loaded.model.segmenter))
    return None


def _seal(place: Path, body: Iterable[bytes | memoryview]) -> bytes:
    """It covers the name too, so no file passes for another."""
    hasher = Hasher(place.name.encode())
    for part in body:
        hasher.update(part)
    return hasher.hexdigest().encode()


def _delete_oldest(folder: Path) -> None:
    """The drafts of killed writers age and go like the rest."""
    files = []
    for path in folder.iterdir():
        with suppress(OSError):  # another process was quicker
            if _OWN_NAME.fullmatch(path.name):
                files.append(((status := path.stat()).st_mtime_ns, status.st_size, path))
    total = 0
    for _, size, path in sorted(files, reverse=True):
        if (total := total + size) > _MOST_BYTES_KEPT:
            with suppress(OSError):  # on Windows, it is in use
                path.unlink()


@cache
def _code_checksum() -> str:
    hasher = Hasher(f"{VERSION} {sys.version} {sys.byteorder}".encode())
    for package in ("kernels", "pretokenize", "tokenizer"):
        for folder, inner, names in os.walk(Path(__file__).parents[1] / package):
            inner[:] = sorted(set(inner) - {"__pycache__"})
            for name in sorted(names):  # the compiled kernels too, which may lag their sources
                with open(os.path.join(folder, name), "rb", buffering=0) as file:
                    hasher.update(file.read())
    return hasher.hexdigest()


def _packed(loaded: Loaded) -> tuple[bytes, list[memoryview]]:
    """The header, and the bytes of its arrays."""
    model, segmenter = loaded.model, loaded.model.segmenter
    values = {name: getattr(model, name) for name in (*_MODEL_FIELDS, *_DERIVED_VALUES)}
    vars(model).pop("ids", None)  # what follows takes its place in memory
    names = PackedNames.of(model.names)
    arrays: dict[str, NDArray[Any]] = {"text": names.text, "ends": names.ends}
    arrays |= {name: getattr(model, name) for name in _DERIVED_ARRAYS}
    if isinstance(segmenter, Bpe):
        arrays |= {"merges": segmenter.merges, "layout": segmenter.layout}
        flag = segmenter.ignore_merges
    else:
        arrays |= {"scores": segmenter.scores}
        flag = segmenter.single_precision
    header = {
        "facts": loaded.facts,
        "rules": model.rules.to_json(),
        "conventions": model.conventions.to_json(),
        "segmenter_flag": flag,
        **values,
        "arrays": {
            name: [each.dtype.str, each.shape, each.nbytes] for name, each in arrays.items()
        },
    }
    buffers = [array.ravel().view(np.uint8).data.toreadonly() for array in arrays.values()]
    return json.dumps(header).encode(), buffers


def _unpacked(header: Json, buffers: list[memoryview]) -> Loaded:
    arrays = {
        name: np.frombuffer(buffer, dtype).reshape(shape)
        for (name, (dtype, shape, _)), buffer in zip(header["arrays"].items(), buffers, strict=True)
    }
    segmenter: Segmenter
    if "merges" in arrays:
        segmenter = Bpe(arrays["merges"], header["segmenter_flag"])
        vars(segmenter)["layout"] = arrays["layout"]
    else:
        segmenter = Unigram(arrays["scores"], header["segmenter_flag"])
    model = Model(
        rules=SplitRules.from_json(header["rules"]),
        names=PackedNames(arrays["text"], arrays["ends"]),
        segmenter=segmenter,
        conventions=Conventions.from_json(header["conventions"]),
        **{name: header[name] for name in _MODEL_FIELDS},
    )
    vars(model).update({name: header[name] for name in _DERIVED_VALUES})  # fills the caches
    vars(model).update({name: arrays[name] for name in _DERIVED_ARRAYS})
    return Loaded(model, header["facts"])
