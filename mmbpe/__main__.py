"""`python -m mmbpe` is the `mmbpe` command."""

from mmbpe.cli import main

main()
