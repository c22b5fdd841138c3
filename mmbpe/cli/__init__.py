"""The `mmbpe` command: thin click commands over the library.

A command imports the library inside its function, so that `--help` stays quick.
"""

import io
import os
import sys

import click

from mmbpe.cli.console import Commands
from mmbpe.runtime import interpreter
from mmbpe.version import VERSION


@click.group(cls=Commands, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(VERSION, prog_name="mmbpe")
def commands() -> None:
    """Train BPE and Unigram tokenizers on corpora of any size, and turn datasets into tokens."""


def main() -> None:
    # mmbpe multiplies no matrices, and starting BLAS threads takes longer than importing numpy.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    # pyarrow starts a thread for an allocator that goes unused, and then no worker can be forked.
    os.environ.setdefault("JE_ARROW_MALLOC_CONF", "background_thread:false")
    interpreter.take_over()
    if isinstance(sys.stdout, io.TextIOWrapper):  # on Windows a pipe has a code page, not UTF-8
        sys.stdout.reconfigure(errors="backslashreplace")
    # On Windows, click would expand * and %NAME% in every argument, texts and patterns too.
    commands(prog_name="mmbpe", windows_expand_args=False)
