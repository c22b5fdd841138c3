"""Unigram: takes its candidates from BPE, and narrows them down by expectation-maximization."""
