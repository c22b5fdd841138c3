"""What every job stands on: the memory budget, workers, safe files and progress."""
