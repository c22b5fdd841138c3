"""What the commands print besides results: notes, warnings and errors, all on standard error."""

import functools
import logging
import os
import sys
import warnings
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module
from pathlib import Path
from typing import Any

import click

from mmbpe.errors import DataWarning, Error, UsageError, printable

# In the order of use, each with its module and its name there.
_COMMANDS = {
    "peek": ("peek", "command"),
    "ingest": ("ingest", "command"),
    "train": ("train", "train_command"),
    "prune": ("train", "prune_command"),
    "encode": ("cache", "encode_command"),
    "import": ("imports", "command"),
    "select": ("select", "command"),
    "export": ("artifacts", "export_command"),
    "info": ("artifacts", "info_command"),
    "verify": ("artifacts", "verify_command"),
    "cache": ("cache", "cache_command"),
    "show": ("show", "command"),
    "eval": ("eval", "command"),
}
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


def _refuse_repeats(command: click.Command, args: list[str], parent: click.Context) -> None:
    """click would keep the last value of an option that takes one, and drop the others."""
    context = click.Context(command, parent, resilient_parsing=True)
    _, rest, given = command.make_parser(context).parse_args(list(args))
    for option, times in Counter(given).items():
        if not isinstance(option, click.Option) or option.multiple:
            continue
        if times > 1 and (option.secondary_opts or not option.is_flag):
            name = " or ".join([option.opts[0], *option.secondary_opts])
            raise UsageError(f"{name} is given {times} times, and takes one value. Keep one.")
    if isinstance(command, click.Group) and rest and rest[0] in command.commands:
        _refuse_repeats(command.commands[rest[0]], rest[1:], context)


class _Notes(logging.Handler):
    def __init__(self) -> None:
        super().__init__()
        self.say_once = functools.cache(say)

    def emit(self, record: logging.LogRecord) -> None:
        self.say_once(record.getMessage())


class Commands(click.Group):
    """Runs a command with the library's notes shown, and its errors as a line and an exit code."""

    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(_COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in _COMMANDS:
            return None
        module, name = _COMMANDS[cmd_name]
        command: click.Command = getattr(import_module(f"mmbpe.cli.{module}"), name)
        return command

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        with _printable_usage_errors():
            return super().parse_args(ctx, args)

    def resolve_command(
        self, ctx: click.Context, args: list[str]
    ) -> tuple[str | None, click.Command | None, list[str]]:
        name, command, rest = super().resolve_command(ctx, args)
        if command and not ctx.resilient_parsing:
            _refuse_repeats(command, rest, ctx)
        return name, command, rest

    def invoke(self, ctx: click.Context) -> Any:
        notes = _Notes()
        log.addHandler(notes)
        log.setLevel(logging.INFO)
        try:
            with warnings.catch_warnings(), _printable_usage_errors():
                warnings.simplefilter("always", DataWarning)
                warnings.showwarning = lambda message, *_: notes.say_once(f"Warning: {message}")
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
