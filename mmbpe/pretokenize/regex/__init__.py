"""Parses a regex, and compiles it to an automaton."""
