"""Compiles the kernels with mypyc. Everything else about the package is in pyproject.toml."""

from pathlib import Path

from mypyc.build import mypycify
from setuptools import setup

KERNELS = sorted(str(path) for path in Path("mmbpe/kernels").glob("[!_]*.py"))

setup(
    ext_modules=mypycify(
        # The rest of the package, and what it imports, need not be installed to build.
        ["--config-file=", "--follow-imports=skip", *KERNELS],
        group_name="mmbpe.kernels.native",
    )
)
