"""Reads the benchmarks of `select --exclude-overlap` as items: records, each with its fields."""

import shutil
import tempfile
import weakref
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from mmbpe.corpus.account import Account
from mmbpe.corpus.audit import Audit
from mmbpe.corpus.batch import RECORD
from mmbpe.corpus.columns import BETWEEN_FIELDS
from mmbpe.corpus.corpus import Corpus, refuse_idle_options
from mmbpe.corpus.cutting import CutFinder
from mmbpe.corpus.formats.registry import FORMATS
from mmbpe.corpus.layout import HELD_OUT
from mmbpe.corpus.options import ReadOptions
from mmbpe.corpus.piece import PieceReader
from mmbpe.errors import Error, UsageError
from mmbpe.runtime.files import StrPath
from mmbpe.runtime.integrity import Hasher
from mmbpe.runtime.replay import Replay
from mmbpe.runtime.sizes import counted

_ITEMS_AT_ONCE = 2048


class Items(NamedTuple):
    """Some records of one file. A long one comes alone, in parts."""

    name: str
    records: list[int]  # their numbers in the file, from 0
    fields: list[list[bytes]]  # the texts of each, with its question first
    continued: bool
    unfinished: bool


class Benchmark:
    def __init__(
        self,
        inputs: StrPath | Iterable[StrPath],
        reading: Mapping[str, Any],
        storage_options: Mapping[str, Any] | None,
    ) -> None:
        given = {**reading}
        options = ReadOptions(
            split=given.pop("overlap_split", None) or HELD_OUT, by_field=True, **given
        )
        if options.format and not FORMATS[options.format].has_documents:
            raise UsageError("Word counts are no benchmark. Give the text itself.")
        self.corpus = Corpus(inputs, None, options, storage_options=storage_options)
        self.account = Account()  # once it is read
        hasher, spool = Hasher(), None
        with _naming_own_option():
            refuse_idle_options([self.corpus])
            if self.corpus.has_stream:
                spool = Path(tempfile.mkdtemp(prefix="mmbpe-"))
                weakref.finalize(self, shutil.rmtree, spool, ignore_errors=True)
            self._pieces = Replay(self.corpus.pieces(None, spool))
            for piece in self._pieces:
                hasher.update(piece.digest().encode())
        self.identity = hasher.hexdigest()  # of its content, wherever that lies

    def items(self, cutter: CutFinder) -> Iterator[Items]:
        audit, latest, before = Audit(self.corpus.options.on_error), None, 0
        with _naming_own_option():
            for piece in self._pieces:
                if (name := piece.source.name) != latest:
                    latest, before = name, 0
                for whole in (read := PieceReader([piece], cutter)):
                    for first in range(0, whole.size, _ITEMS_AT_ONCE):
                        batch = whole.slice(first, min(first + _ITEMS_AT_ONCE, whole.size))
                        fields = [text.split(BETWEEN_FIELDS.encode()) for text in batch.documents()]
                        records = (batch.columns[RECORD] + before).tolist()
                        yield Items(name, records, fields, batch.continued, batch.unfinished)
                audit.enter(piece, account := read.accounts[0])
                before += account.get("records", 0) + account.get("skipped", 0)
            # Benchmarks may well differ in their columns.
            self.account = replace(self.corpus.account_with(audit.close()), column_files={})

    def notes(self) -> list[str]:
        """What was not read."""
        read = self.account
        notes = [f"{_with_own_option(read.files_passed_over())}."] * bool(read.passed_over)
        skipped = f"Skipped {counted(read.skipped, 'bad record')}, whose text is not looked for."
        return notes + [skipped] * bool(read.skipped)


def _with_own_option(message: str) -> str:
    """The reader knows nothing of `select`, whose own --split is another."""
    return message.replace(" --split ", " --overlap-split ")


@contextmanager
def _naming_own_option() -> Iterator[None]:
    try:
        yield
    except Error as error:
        error.args = (_with_own_option(error.args[0]), *error.args[1:])
        raise
