"""`--cpu-profile`, `--memory-profile` and the memory gauge."""
