"""`mmbpe.encode`: finds a cache, or builds it."""
