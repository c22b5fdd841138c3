"""The files of a store. docs/formats.md describes them."""

from pathlib import Path
from typing import TYPE_CHECKING

from mmbpe.runtime.integrity import StoredFormat

if TYPE_CHECKING:
    from mmbpe.jobs.journal import Output

STORE = StoredFormat("mmbpe store", 3, "Restore it from a copy, or ingest again with --overwrite.")

MANIFEST = "manifest.json"
DATABASE = "words.lmdb"
CHUNKS = "chunks"
SPILLS = "spills"
LOCK = "lock"
SCRATCH = ".mmbpe-scratch"
OLD_SCRATCH = "scratch"  # up to release 0.2, and a name that a user might choose too
REPLACEMENT, WHOLE_REPLACEMENT = ".mmbpe-replacement", ".mmbpe-whole-replacement"
GROUPS = ".mmbpe-groups"  # beside the stores of --group-by, their one journal
NEW_GROUPS = "stores"  # in a replacement of that, the new stores
SEALED = "sealed"  # the journal's note of the chunks, and of what they stand for

MOST_FILES_LISTED = 1000  # in a manifest; the journal has them all
MOST_WORD_BYTES = 16 << 20
# Counts are signed 64-bit integers, and no sum of them exceeds the bytes of text they stand for.
MOST_TEXT_BYTES = (1 << 63) - (1 << 40)


def spill_path(store: Path, output: "Output") -> Path:
    return store / SPILLS / f"{output.task}.spill"
