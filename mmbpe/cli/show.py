import os
import sys
from typing import Any

import click

from mmbpe.cli import options
from mmbpe.cli.chat import chat_options, require_chat
from mmbpe.cli.console import log
from mmbpe.errors import warn
from mmbpe.runtime.sizes import counted


@click.command()
@click.argument("text", required=False)
@options.shared(
    "--tokenizer", "-t", "source", required=True, metavar="TOKENIZER", help="A path or a Hub name."
)
@options.tokenizer_pattern
@click.option("--allow-special", is_flag=True, help="Give special tokens in the text their ids.")
@chat_options
def command(
    text: str | None,
    source: str,
    pattern: str | None,
    allow_special: bool,
    chat: bool,
    **chat_settings: Any,
) -> None:
    """Print TEXT, or standard input, as coloured tokens with their ids.

    A space shows as a dot, a tab and a line end as arrows, and part of a character as <E4>.

    With --chat, TEXT is a conversation in JSON, or a file whose first conversation is shown. The
    tokens that are learned are coloured, and have a star.
    """
    import shutil

    from mmbpe.evaluation.display import token_lines
    from mmbpe.runtime.interrupts import interruptible
    from mmbpe.tokenizer.tokenizer import Tokenizer, decoder_of, model_of

    require_chat(chat, chat_settings)
    tokenizer = Tokenizer.load(source, pattern=pattern)
    if text is None and sys.stdin.isatty():
        log.info("Type the text, and end it with Ctrl-D (Ctrl-Z on Windows).")
    data = interruptible(sys.stdin.buffer).read() if text is None else os.fsencode(text)
    text = data.decode(errors="replace")
    if text.encode() != data:
        warn("The text is not valid UTF-8. What could not be read became U+FFFD.")

    learned = None
    if chat:
        from mmbpe.chat.preview import ChatPreview

        preview = ChatPreview(model_of(tokenizer), allow_special, **chat_settings)
        ids, learned = preview.first_conversation(text)
        summary = f"{counted(len(ids), 'token')}, of which the {sum(learned):,} with * are learned."
    else:
        ids = tokenizer.encode(text, allow_special=allow_special)
        summary = f"{counted(len(ids), 'token')} for {counted(len(data), 'byte')}."
    tokens = list(map(decoder_of(tokenizer).token, ids))
    wants_colour = sys.stdout.isatty() and os.environ.get("TERM") != "dumb"
    colour = not os.environ.get("NO_COLOR") and (
        wants_colour or bool(os.environ.get("FORCE_COLOR"))
    )
    width = shutil.get_terminal_size().columns
    for line in token_lines(tokens, ids, width=width, colour=colour, learned=learned):
        click.echo(line, color=colour)
    log.info("%s", summary)
