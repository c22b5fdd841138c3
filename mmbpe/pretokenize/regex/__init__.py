"""Parses a regex, and compiles it to a scanner, or else to a call of the `regex` package."""
