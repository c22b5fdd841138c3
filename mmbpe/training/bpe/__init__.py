"""Exact BPE in rounds. docs/algorithm.md says why it is exact."""
