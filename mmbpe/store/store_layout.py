"""The files of a store. docs/formats.md describes them."""

from mmbpe.runtime.integrity import Format

STORE = Format("mmbpe store", 1, "Restore it from a copy, or ingest into a new store.")

MANIFEST = "manifest.json"
DATABASE = "words.lmdb"
CHUNKS = "chunks"
LOCK = "lock"
SCRATCH = "scratch"

MOST_FILES_LISTED = 1000  # in a manifest; the database has them all
MOST_WORD_BYTES = 16 << 20
# Counts are signed 64-bit integers, and no sum of them exceeds the bytes of text they stand for.
MOST_TEXT_BYTES = (1 << 63) - (1 << 40)
