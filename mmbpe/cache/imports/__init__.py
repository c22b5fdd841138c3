"""Brings the token files of other tools in as a cache."""
