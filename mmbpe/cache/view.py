"""Writes a view, and keeps `prune` off the caches that it needs. read/views.py has the format."""

import os
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from dataclasses import replace
from pathlib import Path

import numpy as np

from mmbpe.cache import layout
from mmbpe.cache.checks import CheckedOutput
from mmbpe.cache.locks import building
from mmbpe.cache.manifest import Manifest
from mmbpe.cache.publish import publish
from mmbpe.cache.read.token_cache import TokenCache, bases_of, manifest_of, origins
from mmbpe.cache.read.tokens import RunReader
from mmbpe.cache.read.views import IndexRows
from mmbpe.cache.segment import OFFSET
from mmbpe.corpus.account import Account
from mmbpe.errors import Error
from mmbpe.kernels.view_index import PAGE_ROWS
from mmbpe.runtime import files
from mmbpe.runtime.arrays import Int64s, bounds_of, rows_at
from mmbpe.runtime.integrity import Json, OutputFile, checksum, json_checksum

_DOCUMENTS_AT_ONCE = 1 << 17
_MOST_MARKS = 1 << 19  # a reader holds them all
_INPUTS_RECORDED = 8
_KEY_ENDING = checksum(b"view")[:8]  # views share no key with the caches that `encode` builds


def refuse_unlike(caches: Sequence[TokenCache]) -> None:
    """Equal texts must have equal ids in all of them, and exports must mark all documents alike."""

    def traits(cache: TokenCache) -> dict[str, object]:
        it = manifest_of(cache)
        return {
            "come from different tokenizers": it.fingerprint,
            "are not both chats, or both text": it.chat is None,
            "differ in the token that begins a document": it.bos_id if it.add_bos else None,
            "differ in the token that ends a document": it.eos_id if it.add_eos else None,
        }

    for cache in caches[1:]:
        for difference, trait in traits(cache).items():
            if trait != traits(caches[0])[difference]:
                raise Error(
                    f"{caches[0].path} and {cache.path} {difference}, so one view cannot hold "
                    "both. Encode them alike, or select from each by itself."
                )


def view_path(
    caches: Sequence[TokenCache], identity: str, cache_dir: files.StrPath | None = None
) -> Path:
    """Beside the first cache, unless that is an export or is read-only and has no such view.

    It is named by where its bases lie too. A copy of one has the same identity, but may have other
    columns, and may be deleted.
    """
    first = caches[0]

    def path_in(root: Path) -> Path:
        places = [_as_recorded(base, root) for base in _bases(caches)]
        folder = layout.KeyFolder(root, f"{first.fingerprint[:16]}-{_KEY_ENDING}")
        return folder.cache_path(json_checksum([identity, places]))

    beside = path_in(first.path.parent)
    if cache_dir is None and (beside.exists() or _is_prunable(first)):
        return beside
    return path_in(layout.cache_folder(cache_dir))


@contextmanager
def holding(caches: Sequence[TokenCache], path: Path, identity: str) -> Iterator[Path]:
    """Wait until nobody else builds this view, and give an empty scratch folder."""
    files.require_writable_folder(path.parent)
    used = [each for cache in caches for each in (cache, *bases_of(cache)) if _is_prunable(each)]
    own = path.parent, layout.KeyFolder.of(path).name
    others = {(cache.path.parent, manifest_of(cache).encoding_key) for cache in used} - {own}
    with ExitStack() as stack:
        scratch = {
            key: stack.enter_context(building(layout.KeyFolder(*key), identity))
            for key in sorted([own, *others])
        }
        yield scratch[own]


def write_view(
    caches: Sequence[TokenCache],
    chosen: Iterable[Int64s],
    identity: str,
    selection: Json,
    path: Path,
    scratch: Path,
) -> TokenCache:
    """`chosen` has numbers among the documents of `caches`. `selection` is read after it."""
    bases = _bases(caches)
    (draft := scratch / "view").mkdir()
    view = _write_index(bases, _in_bases(caches, bases, chosen), draft)
    view["has_mask"] = any(manifest_of(base).has_mask for base in bases)
    view["bases"] = [
        {"path": _as_recorded(base, path.parent), "identity": manifest_of(base).identity}
        for base in bases
    ]
    inputs = dict.fromkeys(name for base in bases for name in manifest_of(base).inputs)
    manifest = replace(
        manifest_of(bases[0]),
        identity=identity,
        encoding_key=layout.KeyFolder.of(path).name,
        special_tokens={},
        inputs=[*inputs][:_INPUTS_RECORDED] + ["and more"] * (len(inputs) > _INPUTS_RECORDED),
        reading={},
        shard=None,
        statistics=Account(documents=view["documents"]).to_json(),
        dropped_bytes=0,
        sources=None,
        runs=[],
        portable=False,
        view=view | {"selection": selection},
    )
    for root in {base.path.parent for base in bases if _is_prunable(base)} - {path.parent}:
        files.make_folder(notes := root / layout.SHARED / layout.VIEW_NOTES)
        with files.atomic_write(notes / checksum(os.fsencode(path)), alone=True) as note:
            note.write(os.fsencode(path))
    publish(manifest, draft, path)
    return TokenCache.open(path)


def views_elsewhere(root: Path, *, forgets: bool) -> dict[Path, list[Path]]:
    """The bases of each view in another folder that has left a note in this one."""
    views = {}
    for note in (root / layout.SHARED / layout.VIEW_NOTES).glob("[0-9a-f]" * 32):
        view = Path(os.fsdecode(note.read_bytes()))
        try:
            (view / layout.MANIFEST).stat()
            views[view] = Manifest.read(view).bases(view)
        except FileNotFoundError:
            if forgets:
                files.delete(note)
        except (Error, OSError):  # another user's, or a newer release's: it may need any
            views[view] = [*root.glob(f"{view.name[:16]}-*")]
    if forgets:
        files.remove_if_empty(root / layout.SHARED / layout.VIEW_NOTES)
    return views


def _bases(caches: Sequence[TokenCache]) -> list[TokenCache]:
    return [*{base.path: base for cache in caches for base in bases_of(cache)}.values()]


def _as_recorded(base: TokenCache, root: Path) -> str:
    """By name in the view's own folder, so that this can be moved whole."""
    return base.path.name if base.path.parent == root else str(base.path)


def _is_prunable(cache: TokenCache) -> bool:
    """Whether it lies in a cache folder that this user can change."""
    return not manifest_of(cache).portable and os.access(cache.path.parent, os.W_OK)


def _in_bases(
    caches: Sequence[TokenCache], bases: Sequence[TokenCache], chosen: Iterable[Int64s]
) -> Iterator[Int64s]:
    """The same documents by their numbers among `bases`, so that no view depends on another."""
    are_bases = [cache.path for cache in caches] == [base.path for base in bases]
    bounds = bounds_of([len(cache) for cache in caches], np.int64)
    firsts = bounds_of([len(base) for base in bases], np.int64).tolist()
    first_of = {base.path: first for base, first in zip(bases, firsts, strict=False)}

    def renumbered(start: int, stop: int) -> Int64s:
        found = [np.empty(0, np.int64)]
        while start < stop:
            place = int(bounds.searchsorted(start, "right")) - 1
            low, end = int(bounds[place]), min(stop, int(bounds[place + 1]))
            own, which, numbers = origins(caches[place], start - low, end - low)
            found.append(numbers + np.array([first_of[base.path] for base in own])[which])
            start = end
        return np.concatenate(found)

    for numbers in chosen:
        for done in range(0, len(numbers), _DOCUMENTS_AT_ONCE):
            some = numbers[done : done + _DOCUMENTS_AT_ONCE]
            yield some if are_bases else rows_at(some, renumbered)


def _write_index(bases: Sequence[TokenCache], chosen: Iterable[Int64s], draft: Path) -> Json:
    """Gives the manifest's `view`. The widths depend on the totals, so the rows wait in a file."""
    stored = RunReader([(base.path, manifest_of(base)) for base in bases])
    tokens = documents = 0

    def spans(start: int, stop: int) -> Int64s:
        bounds = stored.document_bounds(start, stop)
        return np.column_stack([bounds[:-1], np.diff(bounds)])

    with (
        (draft.parent / "rows").open("w+b") as wide,
        (draft / layout.DOCUMENTS).open("wb") as file,
        closing(CheckedOutput(index := OutputFile(file), draft.parent)) as out,
    ):
        for numbers in chosen:
            starts, lengths = rows_at(numbers, spans).T
            wide.write(np.column_stack([tokens + lengths.cumsum(), starts, numbers]).data)
            tokens, documents = tokens + int(lengths.sum()), documents + len(numbers)
        largest = (tokens, stored.tokens, stored.documents)
        widths = [max(-(-number.bit_length() // 8), 1) for number in largest]
        stride = documents // (PAGE_ROWS * _MOST_MARKS) + 1
        marks, step = [], stride * PAGE_ROWS
        out.write(bytes(sum(widths)))
        wide.seek(0)
        for done in range(0, documents, _DOCUMENTS_AT_ONCE):
            data = wide.read(_DOCUMENTS_AT_ONCE * 3 * 8)
            rows = IndexRows(*np.frombuffer(data, np.int64).reshape(-1, 3).T)
            out.write(rows.packed(widths))
            marks.append(rows.ends[(-done - 1) % step :: step].astype(OFFSET).tobytes())
        out.write(b"".join(marks) + tokens.to_bytes(8, "little"))
        checks = out.finish()
    return {
        "documents": documents,
        "tokens": tokens,
        "widths": widths,
        "stride": stride,
        "index": {"size": index.size, "checksum": index.checksum(), "checks": checks},
    }
