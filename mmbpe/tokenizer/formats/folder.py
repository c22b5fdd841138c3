"""The folder that `Tokenizer.save` writes, and its record, meta.json."""

import json
import os
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, BinaryIO, TypeAlias

from mmbpe.errors import Error, warn
from mmbpe.runtime.files import (
    Drafts,
    drafting,
    explained_os_errors,
    make_folder,
    require_writable_folder,
    sync_folder,
)
from mmbpe.runtime.integrity import Hasher, Json, StoredFormat, checksum, file_checksum
from mmbpe.tokenizer.formats import gpt2_files, hf_config, hf_json
from mmbpe.tokenizer.model import Model
from mmbpe.tokenizer.segmenters import Bpe
from mmbpe.version import VERSION

if TYPE_CHECKING:
    from mmbpe.corpus.outputs.destination import Destination
    from mmbpe.corpus.outputs.upload import Upload

META_NAME = "meta.json"
FORMAT = StoredFormat("mmbpe tokenizer", 1, "Restore it from a copy, or save the tokenizer again.")
FILE_NAMES = (hf_json.FILE_NAME, hf_config.FILE_NAME, gpt2_files.VOCAB_NAME, gpt2_files.MERGES_NAME)

_OWN_FIELDS = ("fingerprint", "vocab_size", "role_ids", "files", "mmbpe_version")
_UNFINISHED = {"unfinished": True}

_Files: TypeAlias = dict[str, Iterable[bytes]]


def save_folder(model: Model, folder: "Destination", meta: Json) -> None:
    def contents() -> _Files:
        files: _Files = {
            hf_json.FILE_NAME: hf_json.model_to_json(model),
            **hf_config.config_files(model),
        }
        if is_bpe:
            files[gpt2_files.VOCAB_NAME] = gpt2_files.vocab_to_json(model)
            if (merges := gpt2_files.merges_to_text(model)) is not None:
                files[gpt2_files.MERGES_NAME] = merges
        return files

    is_bpe = isinstance(model.segmenter, Bpe)
    names = write_folder(model, folder, contents, meta)
    if is_bpe and gpt2_files.MERGES_NAME not in names:
        warn(
            f"{folder} has no merges.txt, because that format cannot hold tokens with a space or "
            "a line end. tokenizer.json holds the whole tokenizer."
        )


def write_folder(
    model: Model, folder: "Destination", contents: Callable[[], _Files], meta: Json
) -> list[str]:
    """Replace the tokenizer in `folder` by `contents`, of which the first appears last.

    From the first change until the end, the record says that the folder is unfinished, and old
    files never stand beside new ones.
    """

    def record_of(listing: Json) -> bytes:
        own = (model.fingerprint, model.vocab_size, model.role_ids(), listing, VERSION)
        return FORMAT.dumps({**meta, **dict(zip(_OWN_FIELDS, own, strict=True))})

    def write(name: str, file: BinaryIO) -> None:
        file.writelines(contents()[name])

    files = contents()
    if folder.local:
        _write_locally(folder.local, files, record_of, overwrite=folder.overwrite)
        return [*files]
    upload, listing = folder.upload(META_NAME), dict[str, Json]({name: {} for name in files})
    _own_record(upload, folder)
    for name in reversed(files):
        content = upload.add(name, partial(write, name))
        listing[name] = {"size": content.size, "checksum": content.checksum}
    upload.add(META_NAME, lambda file: file.write(record_of(listing)))
    upload.finish(_names_in(upload), placeholder=FORMAT.dumps(_UNFINISHED))
    return [*files]


def _names_in(upload: "Upload") -> list[str]:
    """As `_tokenizer_paths`."""
    folder = hf_config.TEMPLATES_FOLDER
    templates = [f"{folder}/{name}" for name in upload.names(folder) if name.endswith(".jinja")]
    return [*FILE_NAMES, hf_config.TEMPLATE_NAME, *templates]


def _own_record(upload: "Upload", folder: "Destination") -> bytes | None:
    if (data := upload.read(META_NAME)) is not None and not _is_our_record(data):
        raise _foreign_record(folder / META_NAME)
    return data


def _write_locally(
    folder: Path, files: _Files, record_of: Callable[[Json], bytes], *, overwrite: bool
) -> None:
    """The old tokenizer stays whole until the new files are on the disk."""
    _check_folder(folder, overwrite=True)  # the files are looked at while no rival swaps them
    record_path = folder / META_NAME
    make_folder(folder)
    # A link may lead to a file that other tokenizers share, as in the Hub's cache.
    with drafting(record_path, follow=False) as drafts:
        _check_folder(folder, overwrite=overwrite)
        listing = {name: _draft(drafts, folder / name, parts) for name, parts in files.items()}
        record = record_of(listing)
        # Every rank of a job may save and then load, so an equal save must disturb no reader.
        if _holds(folder, {META_NAME: {"checksum": checksum(record)}, **listing}):
            sync_folder(folder)
            return
        drafts.write(record_path, FORMAT.dumps(_UNFINISHED))
        drafts.publish(record_path)
        drafts.remove_old(*_tokenizer_paths(folder))
        drafts.publish(*(folder / name for name in reversed(files)))
        drafts.write(record_path, record)
        drafts.publish(record_path)


def _draft(drafts: Drafts, path: Path, parts: Iterable[bytes]) -> Json:
    """Write a file, and give its entry in the record."""
    size, hasher = 0, Hasher()
    with drafts.open(path) as file:
        for part in parts:
            size += file.write(part)
            hasher.update(part)
    return {"size": size, "checksum": hasher.hexdigest()}


def _tokenizer_paths(folder: Path) -> list[Path]:
    """With the old chat templates, which would otherwise pass for those of the new tokenizer."""
    return [*(folder / name for name in FILE_NAMES), *hf_config.template_paths(folder).values()]


def _holds(folder: Path, files: Json) -> bool:
    """Whether the tokenizer in `folder` is these files and no others."""
    paths = [folder / META_NAME, *_tokenizer_paths(folder)]
    paths += [folder / name for name in files if folder / name not in paths]
    return all(
        path.is_file()
        and not path.is_symlink()
        and file_checksum(path) == files[path.name]["checksum"]
        if path.name in files
        else not os.path.lexists(path)
        for path in paths
    )


def check_can_save(folder: "Destination", is_alike: Callable[[Json], bool]) -> None:
    """Before long work. `is_alike` says whether a record may be that of the work's result."""
    if folder.local:
        require_writable_folder(folder.local)
        _check_folder(folder.local, overwrite=folder.overwrite)
        return
    upload = folder.upload(META_NAME)
    data = _own_record(upload, folder)
    if not folder.overwrite and not upload.is_unfinished:
        record = None
        with suppress(Error):
            record = data and FORMAT.loads(data, Path(META_NAME))
        if not (record and "settings" in record and is_alike(record)):
            for name in filter(upload.has, (META_NAME, *_names_in(upload))):
                raise upload.in_the_way(name)
    upload.require_writable()


def _foreign_record(path: object) -> Error:
    return Error(
        f"{path} does not belong to a tokenizer, and saving would replace it. "
        "Move it away, or choose another folder."
    )


def _check_folder(folder: Path, *, overwrite: bool) -> None:
    """Refuse a place where saving would destroy what is no tokenizer's, or was not saved by us."""
    with explained_os_errors(folder):
        is_file, has_record = folder.exists() and not folder.is_dir(), (folder / META_NAME).exists()
    if is_file:
        raise Error(
            f"{folder} is a file, and a tokenizer is saved as a folder. Choose another path."
        )
    if has_record and not _is_ours(folder / META_NAME):
        raise _foreign_record(folder / META_NAME)
    if not overwrite and (names := _unlisted_files(folder)):
        raise Error(
            f"{folder} holds {', '.join(names)}, which mmbpe did not write and saving would "
            "replace or delete. Choose another folder, or pass --overwrite."
        )


def _unlisted_files(folder: Path) -> list[str]:
    with explained_os_errors(folder):
        paths = [path for path in _tokenizer_paths(folder) if os.path.lexists(path)]
        # A record that is unfinished or damaged stands for all that a save may write.
        listed = [*FILE_NAMES, hf_config.TEMPLATE_NAME] * (folder / META_NAME).exists()
    with suppress(Error):
        listed = FORMAT.read(folder / META_NAME).get("files", listed)
    names = (path.relative_to(folder).as_posix() for path in paths)
    return [name for name in names if name not in listed]


def read_record(folder: Path) -> Json | None:
    """The folder's meta.json, if mmbpe wrote one."""
    path = folder / META_NAME
    if not (path.is_file() and _is_ours(path)):
        return None
    record = FORMAT.read(path)
    if record == _UNFINISHED:
        raise Error(
            f"{folder} holds an unfinished tokenizer: saving it was interrupted, or is still going "
            "on. Run the command that wrote it again."
        )
    return record


def meta_of(record: Json) -> Json:
    """What `save_folder` was given as `meta`."""
    return {key: value for key, value in record.items() if key not in _OWN_FIELDS}


def check_listed_file(folder: Path, record: Json, name: str) -> None:
    entry = record["files"][name]
    FORMAT.check_file(folder / name, entry["size"], entry["checksum"])


def _is_ours(path: Path) -> bool:
    """Other tools write a meta.json too. One of ours is known even when truncated or damaged."""
    with explained_os_errors(path):
        return _is_our_record(path.read_bytes())


def _is_our_record(data: bytes) -> bool:
    try:
        record = json.loads(data)
    except (ValueError, RecursionError):
        marks = (FORMAT.name.encode(), b'"role_ids"')
        return any(mark in data for mark in marks) or FORMAT.dumps({}).startswith(data)
    return isinstance(record, dict) and (
        record.get("format") == FORMAT.name or record.keys() >= set(_OWN_FIELDS)
    )
