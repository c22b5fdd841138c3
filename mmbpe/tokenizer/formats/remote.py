"""Fetches a tokenizer from an address into a temporary folder, which is then read as any other."""

from collections.abc import Iterator, Mapping
from contextlib import closing, contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, cast

from mmbpe.corpus.sources.remote.paths import RemotePath, path_or_address
from mmbpe.errors import Error
from mmbpe.runtime.files import StrPath, explained_os_errors
from mmbpe.runtime.sizes import GIB
from mmbpe.runtime.threads import map_in_threads
from mmbpe.tokenizer.formats import gpt2_files, hf_config, hf_json, hub, tiktoken_file
from mmbpe.tokenizer.formats.folder import META_NAME, read_record

_SUFFIXES = (".json", ".txt", ".bpe", ".model", tiktoken_file.SUFFIX)
_LARGEST_FILE = GIB


@contextmanager
def fetched(address: StrPath, storage_options: Mapping[str, Any] | None) -> Iterator[Path]:
    """The copy of the folder or the file. An error about it names the address."""
    named = cast(RemotePath, path_or_address(address, storage_options))
    is_file = named.name.lower().endswith(_SUFFIXES) and named.is_file()
    remote = named.parent if is_file else named
    with TemporaryDirectory(prefix="mmbpe-tokenizer-") as name:
        folder = Path(name)
        try:
            with explained_os_errors(folder):
                _fetch_folder(remote, folder, folder / named.name if is_file else None)
            if not any(folder.iterdir()):
                raise Error(f"{named}: there is no tokenizer there. Check the address.")
            yield folder / named.name if is_file else folder
        except Error as error:
            raise readdressed(error, folder, remote) from None


def readdressed(error: Error, folder: Path, address: object) -> Error:
    error.args = tuple(str(part).replace(str(folder), str(address)) for part in error.args)
    return error


def _fetch_folder(remote: RemotePath, folder: Path, main: Path | None) -> None:
    """Files are asked for by name, since a web server may list none."""
    asked: set[str] = set()

    def fetch(name: str) -> None:
        if not (file := remote / name).is_file():
            return
        if file.stat().st_size > _LARGEST_FILE:
            raise Error(f"{file} has over 1 GiB, so it is no tokenizer's. Check the address.")
        (folder / name).parent.mkdir(exist_ok=True)
        with (folder / name).open("wb") as copy, closing(file.chunks()) as chunks:
            copy.writelines(chunks)

    def fetch_all(*names: str) -> bool:
        new = {name for name in names if _is_inside(name)} - asked
        asked.update(new)
        [*map_in_threads(fetch, sorted(new))]
        return all((folder / name).is_file() for name in names)

    fetch_all(META_NAME, hf_json.FILE_NAME, *hf_config.SIDE_NAMES)
    if record := read_record(folder):
        fetch_all(*record["files"])
    if main:
        fetch_all(main.name, *(path.name for path in gpt2_files.pair_of(main)))
    else:
        any(fetch_all(*names) for names in hub.MAIN_FILES)
    if (folder / hf_config.TEMPLATE_NAME).exists():
        names = (remote / hf_config.TEMPLATES_FOLDER).names()
        fetch_all(*(f"{hf_config.TEMPLATES_FOLDER}/{name}" for name in names))


def _is_inside(name: str) -> bool:
    """A record or a listing must not lead out of the temporary folder."""
    name = name.removeprefix(f"{hf_config.TEMPLATES_FOLDER}/")
    return name == Path(name).name != ".."
