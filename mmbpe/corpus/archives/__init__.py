"""A zip has an index, so it is listed as a folder. A tar has none, so it is read in one pass."""
