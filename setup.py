"""Compiles the kernels with mypyc. Everything else about the package is in pyproject.toml."""

import sys
from pathlib import Path

from mypyc.build import mypycify
from setuptools import setup

KERNELS = sorted(str(path) for path in Path("mmbpe/kernels").glob("[!_]*.py"))

extensions = mypycify(
    # The rest of the package, and what it imports, need not be installed to build.
    ["--config-file=", "--follow-imports=skip", *KERNELS],
    group_name="mmbpe.kernels.native",
)
if sys.platform == "linux":
    # Each bounds check drags its error path along, so GCC takes small helpers for large ones.
    for extension in extensions:
        extension.extra_compile_args.append("--param=max-inline-insns-auto=200")

setup(ext_modules=extensions)
