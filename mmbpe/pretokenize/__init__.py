"""Splitting text into the words that BPE merges stay inside."""
