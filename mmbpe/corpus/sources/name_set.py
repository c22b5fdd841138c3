"""A set of names, each with a note, that moves to a temporary file when it grows large."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from itertools import islice
from typing import TYPE_CHECKING

from mmbpe.errors import Error

if TYPE_CHECKING:
    import sqlite3

MOST_IN_MEMORY = 10_000


class NameSet:
    def __init__(self) -> None:
        self._notes: dict[str, str] = {}
        self._database: sqlite3.Connection | None = None
        self._unsorted: list[str] = []
        self._has_unsorted_pages = False

    def add(self, name: str) -> bool:
        """Add `name`, and say whether it is new."""
        if self._unsorted or self._has_unsorted_pages:
            self._sort_in()
        if self._database is not None:
            insert = "INSERT OR IGNORE INTO names VALUES (?, '')"
            return self._database.execute(insert, [_stored(name)]).rowcount > 0
        if name in self._notes:
            return False
        self.add_note(name, "")
        return True

    def update(self, names: Iterable[str]) -> None:
        names = iter(names)
        while some := list(islice(names, MOST_IN_MEMORY)):
            if self._database is None and len(self._notes) + len(some) <= MOST_IN_MEMORY:
                self._notes = dict.fromkeys(some, "") | self._notes
            else:
                insert = "INSERT OR IGNORE INTO names VALUES (?, '')"
                self._on_disk().executemany(insert, ([_stored(name)] for name in sorted(some)))

    def add_later(self, name: str) -> None:
        """For a name that is known to be new. It costs little unless `add` is called again."""
        self._unsorted.append(name)
        if len(self._unsorted) == MOST_IN_MEMORY:
            page = _stored("\0".join(self._unsorted))
            self._on_disk().execute("INSERT INTO pages VALUES (?)", [page])
            self._unsorted, self._has_unsorted_pages = [], True

    def add_note(self, name: str, note: str) -> None:
        """Add `name` if need be, and `note` to the end of its note."""
        if self._database is None and len(self._notes) < MOST_IN_MEMORY:
            self._notes[name] = self._notes.get(name, "") + note
        else:
            self._on_disk().execute(
                "INSERT INTO names VALUES (?1, ?2) ON CONFLICT(name) DO UPDATE SET note = note||?2",
                [_stored(name), note],
            )

    def note(self, name: str) -> str | None:
        """None if `name` is not in the set."""
        if self._database is None:
            return self._notes.get(name)
        row = self._database.execute("SELECT note FROM names WHERE name = ?", [_stored(name)])
        return next((note for (note,) in row), None)

    def __contains__(self, name: str) -> bool:
        return self.note(name) is not None

    def __iter__(self) -> Iterator[str]:
        """The names by code point, which is also the order of their UTF-8 bytes."""
        if self._database is None:
            return iter(sorted(self._notes))
        rows = self._database.execute("SELECT name FROM names ORDER BY name")
        return (name.decode(errors="surrogatepass") for (name,) in rows)

    def _sort_in(self) -> None:
        if self._has_unsorted_pages:
            for (page,) in self._on_disk().execute("SELECT * FROM pages"):
                self.update(page.decode(errors="surrogatepass").split("\0"))
            self._on_disk().execute("DELETE FROM pages")
        self.update(self._unsorted)
        self._unsorted, self._has_unsorted_pages = [], False

    def _on_disk(self) -> "sqlite3.Connection":
        if self._database is None:
            self._database = temporary_database()
            self._database.execute("CREATE TABLE names (name BLOB PRIMARY KEY, note) WITHOUT ROWID")
            self._database.execute("CREATE TABLE pages (names BLOB)")
            rows = ((_stored(name), note) for name, note in self._notes.items())
            self._database.executemany("INSERT INTO names VALUES (?, ?)", rows)
            self._notes = {}
        return self._database


def _stored(name: str) -> bytes:
    return name.encode(errors="surrogatepass")


def temporary_database() -> "sqlite3.Connection":
    import sqlite3

    # With no file name, SQLite keeps a 2 MB cache over a file that is gone with the process.
    return sqlite3.connect("", check_same_thread=False)


@contextmanager
def name_set() -> Iterator[NameSet]:
    names = NameSet()
    try:
        yield names
    except Exception as error:
        if names._database is None or not isinstance(error, names._database.OperationalError):
            raise
        raise Error(
            f"Cannot list the inputs in the temporary folder: {error}. Free some space there, "
            "or set TMPDIR."
        ) from error
    finally:
        if names._database is not None:
            names._database.close()
