"""The word store: how often each distinct word stands in a corpus."""
