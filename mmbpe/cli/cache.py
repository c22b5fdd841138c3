"""`mmbpe encode` and `mmbpe cache`, which make, list and delete token caches."""

import json
import re
from datetime import datetime
from typing import TYPE_CHECKING, Any

import click
from click.core import ParameterSource

from mmbpe.cli import options
from mmbpe.cli.chat import chat_options
from mmbpe.cli.console import log, print_path
from mmbpe.errors import UsageError, printable
from mmbpe.runtime.files import user_path
from mmbpe.runtime.sizes import counted, format_size, parse_size

if TYPE_CHECKING:
    from mmbpe.cache.info import InventoryEntry

_SECONDS = {"s": 1, "m": 60, "h": 3600, "d": 86400, "w": 7 * 86400, "": 86400}
_EXPLANATIONS = {
    "counts": "a loader's count of the rows of a cache that is read-only or remote",
    "damaged": "damaged; encode it again, or prune it",
    "unreadable": "cannot be read; `mmbpe verify` says why",
    "unused": "files of no cache; an unfinished build goes on from them",
}

cache_dir = options.shared(
    "--cache-dir", metavar="DIR", help="Where caches are kept. [default: the user's cache folder]"
)


@click.command("encode")
@click.argument("inputs", metavar="INPUT...", nargs=-1, required=True)
@options.shared(
    "--tokenizer",
    "-t",
    required=True,
    metavar="TOKENIZER",
    help="A tokenizer's folder or file, or a Hugging Face model name.",
)
@options.tokenizer_pattern
@cache_dir
@click.option(
    "--add-eos/--no-add-eos",
    default=True,
    help="End each document with the end token. [default: on]",
)
@click.option(
    "--add-bos/--no-add-bos",
    default=None,
    help="Begin each document with the start token. [default: if the post-processor does]",
)
@click.option(
    "--eos-token",
    metavar="TOKEN",
    help="The end token. [default: the tokenizer's, else its <|endoftext|> or </s>]",
)
@click.option(
    "--allow-special/--no-allow-special",
    default=None,
    help="Turn special tokens in the text into their ids, or keep them as text. "
    "[default: as text, but stop if most documents hold one]",
)
@click.option("--compress", is_flag=True, help="Store the ids as zstd blocks.")
@click.option(
    "--keep",
    metavar="COLUMN",
    multiple=True,
    help="Store a column beside the documents, for select and info --by. Repeatable.",
)
@chat_options
@options.reading
@options.storage
@options.running
def encode_command(inputs: tuple[str, ...], **settings: Any) -> None:
    """Encode a corpus into a token cache, and print the cache's path.

    INPUT is a file, a folder, a glob, or - for standard input. A cache that exists is found
    again, only new files are encoded, and an interrupted run goes on where it stopped.
    """
    from mmbpe.cache.build.encode import encode

    origin = click.get_current_context().get_parameter_source("add_eos")
    if settings["chat"] and settings["add_eos"] and origin != ParameterSource.DEFAULT:
        raise UsageError("With --chat, the template writes the end tokens. Leave out --add-eos.")
    print_path(encode(inputs, **settings).path)
    log.info("Next: give this path to mmbpe.Loader in Python, or to `mmbpe export`.")


@click.group("cache")
def cache_command() -> None:
    """List the token caches, or free their space."""


@cache_command.command("list")
@cache_dir
@click.option("--json", "as_json", is_flag=True, help="Print a JSON list.")
def list_caches(cache_dir: str | None, as_json: bool) -> None:
    """Show what each cache came from, its size and its last use."""
    from mmbpe.cache.info import take_inventory, total_size
    from mmbpe.cache.layout import cache_folder

    root = cache_folder(cache_dir)
    entries = take_inventory(root)[::-1]
    if as_json:
        click.echo(json.dumps([_facts(entry) for entry in entries], indent=2))
        return
    for entry in entries:
        click.echo(printable(_paragraph(_facts(entry))))
    caches = counted(sum(entry.manifest is not None for entry in entries), "cache")
    log.info("%s in %s, %s on disk.", caches, root, format_size(total_size(entries)))


@cache_command.command("prune")
@click.argument("caches", metavar="[CACHE]...", nargs=-1)
@cache_dir
@click.option("--older-than", metavar="AGE", help="Delete caches not used for this long, as 30d.")
@click.option(
    "--max-size", metavar="SIZE", help="Delete the caches used longest ago until the rest fit."
)
@click.option("--all", "everything", is_flag=True, help="Delete every cache.")
@click.option("--dry-run", is_flag=True, help="Only print what would be deleted.")
@options.quiet
def prune_caches(
    caches: tuple[str, ...],
    cache_dir: str | None,
    older_than: str | None,
    max_size: str | None,
    everything: bool,
    dry_run: bool,
    progress: bool,
) -> None:
    """Delete caches by name, age or size, and print their paths.

    With no choice given, this deletes only what unfinished builds left. It never deletes what a
    running build, a view or another cache uses, nor a file that mmbpe did not write.
    """
    from mmbpe.cache.layout import cache_folder, counts_folder
    from mmbpe.cache.prune import prune

    if everything and (caches or older_than is not None or max_size is not None):
        raise UsageError(
            "--all deletes every cache, whatever the names, --older-than and --max-size say. "
            "Give either it or them."
        )
    root, paths = cache_folder(cache_dir), [*map(user_path, caches)]
    for cache, path in zip(caches, paths, strict=True):
        if path.name != cache and (home := path.resolve().parent) not in (
            root,
            counts_folder(root),
        ):
            raise UsageError(f"{cache} is not in {root}. Add --cache-dir {home}.")
    size = None if max_size is None else parse_size(max_size, "--max-size")
    pruned = prune(
        root,
        names=[path.name for path in paths],
        older_than=None if older_than is None else _seconds(older_than),
        max_size=0 if everything else size,
        dry_run=dry_run,
    )
    for entry in pruned.entries:
        print_path(entry.path)
    verb = "Would free" if dry_run else "Freed"
    log.info("%s %s, leaving %s.", verb, format_size(pruned.freed), format_size(pruned.left))
    if not (caches or older_than or max_size or everything):
        log.info("To delete caches, give their names, --older-than, --max-size or --all.")


def _seconds(age: str) -> float:
    match = re.fullmatch(r"(\d+(?:\.\d+)?) *([smhdw]?)", age.strip().lower())
    if match is None:
        raise UsageError(f"--older-than {age!r} is not an age. Write it like 12h, 30d or 2w.")
    return float(match[1]) * _SECONDS[match[2]]


def _facts(entry: "InventoryEntry") -> dict[str, Any]:
    last_used = datetime.fromtimestamp(entry.last_used).astimezone()
    facts = {
        "path": str(entry.path),
        "kind": entry.kind,
        "disk_bytes": entry.size,
        "last_used": last_used.isoformat(timespec="seconds"),
    }
    if entry.manifest:
        facts |= {"documents": entry.documents, "tokens": entry.tokens}
        names = ("inputs", "tokenizer", "fingerprint")
        facts |= {name: getattr(entry.manifest, name) for name in names}
        facts["columns"] = entry.columns
        facts["shard"] = entry.manifest.reading.get("shard")
        facts["view_of"] = [*map(str, entry.bases)]
    return facts


def _paragraph(facts: dict[str, Any]) -> str:
    last_used = datetime.fromisoformat(facts["last_used"])
    usage = f"{format_size(facts['disk_bytes'])}, last used {last_used:%Y-%m-%d %H:%M}"
    if facts["kind"] in _EXPLANATIONS:
        return f"{facts['path']}\n    {usage}\n    {_EXPLANATIONS[facts['kind']]}"
    shard = " (shard {}/{})".format(*facts["shard"]) if facts["shard"] else ""
    origin = f"from {', '.join(facts['inputs'])}{shard}"
    if facts["view_of"]:
        origin = f"a view of {', '.join(facts['view_of'])}"
    if facts["columns"]:
        origin += f", keeping {', '.join(facts['columns'])}"
    return (
        f"{facts['path']}\n"
        f"    {counted(facts['documents'], 'document')}, {counted(facts['tokens'], 'token')}, "
        f"{usage}\n"
        f"    {origin}\n"
        f"    with {facts['tokenizer'] or 'the tokenizer ' + facts['fingerprint'][:16]}"
    )
