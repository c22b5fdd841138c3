"""Turns a piece's bytes into batches of documents."""
