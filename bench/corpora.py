"""The documents of the corpora: real text from Debian packages, and a synthetic long tail."""

import gzip
import html
import random
import re
import subprocess
import tarfile
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

_PROSE_PACKAGES = (
    *("dict-gcide", "dict-wn", "dict-freedict-deu-eng", "dict-freedict-jpn-eng"),
    *("anarchism", "debian-handbook"),
    *(f"manpages-{language}" for language in ("zh", "ja", "ru", "de")),
    *(f"fortunes-{language}" for language in ("zh", "ru", "de")),
)
_NOT_PROSE = {".index", ".svg", ".css"}
_LANGUAGE_IN_PATH = re.compile(
    r"/(?:html|man)/([a-z]{2})(?:[-_][A-Z]{2})?/|/fortunes[-/](de|ru)/|/freedict-(deu|jpn)-"
    r"|/fortunes/(chinese|song100|tang300)"
)
_SAME_LANGUAGE = {"deu": "de", "jpn": "ja", "chinese": "zh", "song100": "zh", "tang300": "zh"}
_LEAST_CHARACTERS = 16_000
_RARE_WORDS_IN_A_DOCUMENT = 1000


def prose(scratch: Path) -> list[str]:
    """Dictionaries, books and manuals in some 25 languages, shuffled."""
    return [text for _, text in tagged_prose(scratch)]


def tagged_prose(scratch: Path) -> list[tuple[str, str]]:
    """Each document of the prose after its language, which a rule derives from the file's path."""
    with _unpacked(_PROSE_PACKAGES, scratch) as root:
        files = [path for path in sorted(root.rglob("*")) if _holds_prose(path)]
        documents = [
            (language_of(path.relative_to(root).as_posix()), part)
            for path in files
            for part in cut_into_documents(_prose_of(path))
        ]
    random.Random(0).shuffle(documents)
    return documents


def language_of(path: str) -> str:
    """A page that was left untranslated, or a bilingual dictionary, has just one label too."""
    match = _LANGUAGE_IN_PATH.search(path)
    code = match[match.lastindex or 0] if match else "en"
    return _SAME_LANGUAGE.get(code, code)


def code(scratch: Path) -> Iterator[str]:
    """The text files of the Linux source tree."""
    with (
        _unpacked(("linux-source-6.1",), scratch) as root,
        tarfile.open(next(root.rglob("linux-source-*.tar.xz")), "r|xz") as archive,
    ):
        for member in archive:
            file = archive.extractfile(member) if member.isfile() else None
            if file and (text := _text_of(file.read())):
                yield text


def tail(prose_text: str, rare_words: int) -> Iterator[str]:
    """Rare words, each spliced from two of the prose, in turn with words of Zipf's frequencies.

    A shorter tail is the start of a longer one.
    """
    stock = sorted({match[0] for match in re.finditer(r"[^\W\d_]{3,9}", prose_text)})
    chance = random.Random(0)
    chance.shuffle(stock)
    places = range(_RARE_WORDS_IN_A_DOCUMENT)
    for _ in range(rare_words // len(places)):
        words = [""] * (2 * len(places))
        words[::2] = [chance.choice(stock) + chance.choice(stock) for _ in places]
        words[1::2] = [stock[int(len(stock) ** chance.random()) - 1] for _ in places]
        yield " ".join(words)


def cut_into_documents(text: str) -> Iterator[str]:
    """Each ends with the first line end past the least length."""
    return (match[0] for match in re.finditer(rf"(?s).{{{_LEAST_CHARACTERS}}}[^\n]*\n?|.+", text))


@contextmanager
def _unpacked(packages: tuple[str, ...], scratch: Path) -> Iterator[Path]:
    with tempfile.TemporaryDirectory(dir=scratch) as folder:
        subprocess.run(["apt-get", "download", "-qq", *packages], cwd=folder, check=True)
        for package in sorted(Path(folder).glob("*.deb")):
            subprocess.run(["dpkg-deb", "-x", package, "files"], cwd=folder, check=True)
        yield Path(folder) / "files"


def _holds_prose(path: Path) -> bool:
    return path.is_file() and not path.is_symlink() and path.suffix not in _NOT_PROSE


def _prose_of(path: Path) -> str:
    if path.suffix in (".gz", ".dz"):
        return _text_of(gzip.decompress(path.read_bytes()))
    text = _text_of(path.read_bytes())
    if path.suffix != ".html":
        return text
    without_tags = html.unescape(re.sub(r"<[^>]*>", "", text))
    return re.sub(r"\n\s+", "\n", without_tags)


def _text_of(content: bytes) -> str:
    is_binary = b"\0" in content
    return "" if is_binary else content.decode(errors="ignore")
