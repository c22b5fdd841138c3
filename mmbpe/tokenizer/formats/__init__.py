"""Reads and writes the files that hold a tokenizer, and fetches them from the Hub."""
