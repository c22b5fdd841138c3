"""Writes a store's word counts for other tools."""

import json
import re
from pathlib import Path

from mmbpe.errors import Error, warn
from mmbpe.runtime.files import atomic_write, make_folder
from mmbpe.runtime.sizes import counted
from mmbpe.store.contents import Contents

_BREAKS_A_LINE = re.compile(rb"[\t\n\r\0]")


def export_store(store: Contents, format: str, path: Path, *, inexact: bool = False) -> None:
    make_folder(path.parent)
    if format == "tsv":
        _export_tsv(store, path, inexact)
    else:
        _export_json(store, path)


def _export_json(store: Contents, path: Path) -> None:
    with atomic_write(path) as file:
        file.write(b"{")
        for number, page in enumerate(store.pages()):
            counts = dict(zip(map(bytes.decode, page.words()), page.counts.tolist(), strict=True))
            members = json.dumps(counts, ensure_ascii=False, separators=(",\n", ": "))[1:-1]
            file.write(f"{',' if number else ''}\n{members}".encode())
        file.write(b"\n}\n")


def _export_tsv(store: Contents, path: Path, inexact: bool) -> None:
    """SentencePiece's TSV has no escapes, so it cannot hold a word that would break a line."""
    distinct = occurrences = 0
    with atomic_write(path) as file:
        for page in store.pages():
            for word, count in zip(page.words(), page.counts.tolist(), strict=True):
                if _BREAKS_A_LINE.search(word):
                    if not inexact:
                        raise Error(
                            f"{store.folder} has words with a tab, a line end or a NUL, which TSV "
                            "cannot hold. --format json keeps them, and --inexact leaves them out."
                        )
                    distinct, occurrences = distinct + 1, occurrences + count
                else:
                    file.write(b"%b\t%d\n" % (word, count))
    if distinct:
        share = occurrences / store.totals["words"]
        warn(
            f"Left out {counted(distinct, 'distinct word')} ({share:.1%} of all words) with a tab, "
            "a line end or a NUL, which TSV cannot hold. --format json keeps every word."
        )
