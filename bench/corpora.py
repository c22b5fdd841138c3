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
_ENGLISH_PACKAGES = ("anarchism", "linux-doc-6.1", "perl-doc", "postgresql-doc-15")
_ENGLISH_CHARACTERS, _PAGE_CHARACTERS = 600_000_000, 4000
_NOT_PROSE = {".index", ".svg", ".css"}
_LEAST_CHARACTERS = 16_000
_RARE_WORDS_IN_A_DOCUMENT = 1000


def prose(scratch: Path) -> list[str]:
    """Dictionaries, books and manuals in some 25 languages, shuffled."""
    documents = _documents_of(_PROSE_PACKAGES, scratch)
    random.Random(0).shuffle(documents)
    return documents


def english(scratch: Path) -> Iterator[str]:
    """A few manuals and books, cut to the length of web pages, shuffled and repeated.

    As in a crawl of terabytes, nearly every word has been seen before.
    """
    pages = [
        text[start : start + _PAGE_CHARACTERS]
        for text in filter(_is_running_english, _documents_of(_ENGLISH_PACKAGES, scratch))
        for start in range(0, len(text), _PAGE_CHARACTERS)
    ]
    chance, left = random.Random(0), _ENGLISH_CHARACTERS
    while True:
        chance.shuffle(pages)
        for page in pages:
            if (left := left - len(page)) < 0:
                return
            yield page


def _is_running_english(text: str) -> bool:
    """No table, listing or translation."""
    start = text[:2000]
    letters = sum(each.isalpha() or each == " " for each in start)
    is_running = letters > 0.88 * len(start) and "   " not in start[:300]
    return is_running and len(text.encode()) < 1.02 * len(text)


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
    """Rare words, each spliced from two of the prose, in turn with words of Zipf's frequencies."""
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


def _documents_of(packages: tuple[str, ...], scratch: Path) -> list[str]:
    with _unpacked(packages, scratch) as root:
        files = filter(_holds_prose, sorted(root.rglob("*")))
        return [part for path in files for part in cut_into_documents(_prose_of(path))]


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
