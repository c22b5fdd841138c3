"""Feeds a training loop from token caches: `Loader` and `BlockDataset`."""
