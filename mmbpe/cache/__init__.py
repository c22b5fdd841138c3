"""Token caches: their files, and how they are built, read, exported and pruned."""
