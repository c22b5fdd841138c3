"""A set of names that moves to a temporary file when it grows large."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

from mmbpe.errors import Error

if TYPE_CHECKING:
    import sqlite3

MOST_IN_MEMORY = 10_000


class NameSet:
    def __init__(self) -> None:
        self._names: set[str] = set()
        self._database: sqlite3.Connection | None = None

    def add(self, name: str) -> bool:
        """Add `name`, and say whether it is new."""
        if self._database is not None:
            row = [name.encode(errors="surrogatepass")]
            return (
                self._database.execute("INSERT OR IGNORE INTO names VALUES (?)", row).rowcount > 0
            )
        if name in self._names:
            return False
        self._names.add(name)
        if len(self._names) > MOST_IN_MEMORY:
            self._move_to_disk()
        return True

    def __iter__(self) -> Iterator[str]:
        """The names by code point, which is also the order of their UTF-8 bytes."""
        if self._database is None:
            return iter(sorted(self._names))
        rows = self._database.execute("SELECT name FROM names ORDER BY name")
        return (name.decode(errors="surrogatepass") for (name,) in rows)

    def _move_to_disk(self) -> None:
        import sqlite3

        # With no file name, SQLite keeps a 2 MB cache over a file that is gone with the process.
        self._database = sqlite3.connect("", check_same_thread=False)
        self._database.execute("CREATE TABLE names (name BLOB PRIMARY KEY) WITHOUT ROWID")
        for name in self._names:
            self.add(name)
        self._names = set()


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
