"""The engine under `ingest` and `encode`: one journal and one run loop."""

JOURNAL = "journal.lmdb"  # here, so that a reader of stores can know it without importing LMDB
