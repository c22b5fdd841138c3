"""`mmbpe.train` and `mmbpe.prune`: making a vocabulary from the words of stores."""
