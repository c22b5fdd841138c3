"""What the commands print besides results: notes, warnings and errors, all on standard error."""

import logging
import os
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module
from pathlib import Path
from typing import Any

import click

from mmbpe.errors import DataWarning, Error, UsageError, printable

# In the order of use. Each is the `command` of the module of its name.
_COMMANDS = (
    "peek",
    "ingest",
    "train",
    "prune",
    "encode",
    "export",
    "info",
    "verify",
    "cache",
    "show",
    "eval",
)
_INTERRUPTED = 130

# The library's notes and a command's summary. `--quiet` raises this logger's level.
log = logging.getLogger("mmbpe")


def say(message: str) -> None:
    click.echo(printable(message), err=True)


def print_path(path: Path) -> None:
    """A result: as text on a terminal, and byte for byte for a script that will open it."""
    click.echo(printable(str(path)) if sys.stdout.isatty() else os.fsencode(path))


@contextmanager
def _printable_usage_errors() -> Iterator[None]:
    """click prints these itself, and quotes some arguments as they were typed."""
    try:
        yield
    except click.ClickException as error:
        vars(error).update(message=printable(error.message))
        raise


class _Notes(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        say(record.getMessage())


class Commands(click.Group):
    """Runs a command with the library's notes shown, and its errors as a line and an exit code."""

    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(_COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in _COMMANDS:
            return None
        command: click.Command = import_module(f"mmbpe.cli.{cmd_name}").command
        return command

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        with _printable_usage_errors():
            return super().parse_args(ctx, args)

    def invoke(self, ctx: click.Context) -> Any:
        notes = _Notes()
        log.addHandler(notes)
        log.setLevel(logging.INFO)
        try:
            with warnings.catch_warnings(), _printable_usage_errors():
                warnings.simplefilter("always", DataWarning)
                warnings.showwarning = lambda message, *_: say(f"Warning: {message}")
                return super().invoke(ctx)
        except BrokenPipeError:
            raise  # click ends quietly when the reader of a pipe has left
        except (Error, OSError) as error:
            say(f"Error: {error}")
            ctx.exit(2 if isinstance(error, UsageError) else 1)
        except MemoryError:
            say("Error: out of memory. Run the same command again with a lower --memory.")
            ctx.exit(1)
        except KeyboardInterrupt:
            say("Interrupted. Run the same command again to go on from here.")
            ctx.exit(_INTERRUPTED)
        finally:
            log.removeHandler(notes)
