"""Judging a tokenizer: what `mmbpe show` and `mmbpe eval` measure and print."""
