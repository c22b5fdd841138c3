"""`mmbpe.train`: what every learner shares, and a package for each algorithm."""
