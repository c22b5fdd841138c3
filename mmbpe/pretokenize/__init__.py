"""Normalizing text, and splitting it into the words that tokens stay inside."""
