"""Reads a finished cache."""
