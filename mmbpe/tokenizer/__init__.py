"""Tokenizers: what one is, how it encodes and decodes, and the files that hold it."""
