"""Compiles the kernels with mypyc. Everything else about the package is in pyproject.toml."""

import os
import shlex
import subprocess
import sys
import sysconfig
import tempfile
from pathlib import Path

from mypyc.build import mypycify
from setuptools import setup

KERNELS = sorted(str(path) for path in Path("mmbpe/kernels").glob("[!_]*.py"))


def compiler_takes(flag: str) -> bool:
    compiler = shlex.split(os.environ.get("CC") or sysconfig.get_config_var("CC"))
    with tempfile.TemporaryDirectory() as folder:
        command = [*compiler, flag, "-x", "c", "-c", os.devnull, "-o", f"{folder}/empty.o"]
        try:
            return subprocess.run(command, capture_output=True, check=False).returncode == 0
        except OSError:  # setuptools says better that there is no compiler
            return False


extensions = []
if not os.environ.get("MMBPE_SKIP_KERNELS"):  # tools/develop.py compiles in a step of its own
    extensions = mypycify(
        # The rest of the package, and what it imports, need not be installed to build.
        ["--config-file=", "--follow-imports=skip", "--ignore-missing-imports", *KERNELS],
        group_name="mmbpe.kernels.native",
    )
flags = []
if sys.platform == "linux":
    # Each bounds check drags its error path along, so GCC takes small helpers for large ones, and
    # soon stops inlining at all. Higher limits double the time to compile.
    flags += ["--param=max-inline-insns-auto=110", "--param=inline-unit-growth=300"]
if sysconfig.get_platform().endswith("x86_64"):  # not Windows, nor a Mac build that includes arm64
    # NumPy 2.4 needs these instructions too. They find the least of many integers in half the time.
    flags.append("-msse4.2")
    # Skylake and its heirs decode a loop anew on each turn if a jump in it crosses 32 bytes.
    padding = "-Wa,-mbranches-within-32B-boundaries"
    flags += [padding] if extensions and compiler_takes(padding) else []
for extension in extensions:
    extension.extra_compile_args = [*extension.extra_compile_args, *flags]

setup(ext_modules=extensions)
