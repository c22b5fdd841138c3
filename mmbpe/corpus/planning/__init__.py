"""Divides sources into pieces that a worker can read by itself."""
