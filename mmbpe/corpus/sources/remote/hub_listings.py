"""Keeps a walk over a repository within the Hub's quota of API calls.

One call tells of one folder, or of a thousand entries of a whole tree. A tree may have a million,
so it is listed only once the walk has looked at many places in it.
"""

import posixpath
import weakref
from collections.abc import Iterable

from mmbpe.corpus.sources.name_set import temporary_database
from mmbpe.corpus.sources.remote.client import FOLDER, Stat

_SINGLE_LOOKS = 8  # at different paths, each of which may be asked about and then listed


class Listings:
    """Of one repository. Its paths have no slash at either end."""

    def __init__(self) -> None:
        self._looks: set[str] = set()
        self._tree: str | None = None
        self._database = temporary_database()
        weakref.finalize(self, self._database.close)
        self._database.execute(
            "CREATE TABLE entries (folder, name, size, tag, PRIMARY KEY (folder, name, tag))"
            " WITHOUT ROWID"
        )

    def covers(self, path: str, folder: str) -> bool:
        """No folder is empty, so one that seems so was left out, as by a proxy with flat lists."""
        if self._tree is None or not is_within(path, self._tree):
            return False
        return any(self._database.execute("SELECT 1 FROM entries WHERE folder = ?", [folder]))

    def tree_worth_listing(self, path: str) -> str | None:
        """Counts a look at a path that is not covered."""
        self._looks.add(path)
        if len(self._looks) <= _SINGLE_LOOKS:
            return None
        tree = posixpath.commonpath(self._looks)
        self._looks = {tree}
        return None if tree == self._tree else tree

    def keep(self, tree: str, entries: Iterable[tuple[str, Stat]]) -> None:
        """Each tree holds the one before."""
        insert = "INSERT OR REPLACE INTO entries VALUES (?, ?, ?, ?)"
        last = None
        for path, stat in entries:
            folder, _, name = path.rpartition("/")
            self._database.execute(insert, (folder, name, stat.size, stat.tag))
            above, last = (tree if folder == last else folder), folder
            while len(above) > len(tree):  # a bucket lists no folders
                above, _, name = above.rpartition("/")
                self._database.execute(insert, (above, name, None, ""))
        self._tree = tree

    def stat(self, path: str) -> Stat | None:
        select = "SELECT size, tag FROM entries WHERE folder = ? AND name = ? ORDER BY size DESC"
        row = self._database.execute(select, path.rpartition("/")[::2]).fetchone()
        return row and _stat_of(*row)

    def entries(self, folder: str) -> Iterable[tuple[str, Stat]]:
        rows = self._database.execute("SELECT * FROM entries WHERE folder = ?", [folder])
        return ((name, _stat_of(size, tag)) for _, name, size, tag in rows)


def is_within(path: str, folder: str) -> bool:
    return not folder or f"{path}/".startswith(f"{folder}/")


def _stat_of(size: int | None, tag: str) -> Stat:
    return FOLDER if size is None else Stat(False, size, tag)
