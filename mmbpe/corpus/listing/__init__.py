"""Turns the inputs that a user names into sources, without reading any."""
