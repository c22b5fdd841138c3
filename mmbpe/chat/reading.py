"""How `encode` reads for --chat, and its note on chats that are read without."""

import logging
import re
from dataclasses import replace

from mmbpe.chat.shapes import NAMED_FIELDS, OTHER_FIELDS
from mmbpe.corpus.columns import plain_name
from mmbpe.corpus.formats.registry import FORMATS
from mmbpe.corpus.options import ReadOptions
from mmbpe.errors import UsageError

_CHAT_COLUMN = re.compile(
    r'(messages|conversations?)(\[\]\.(content|value)|"|$)|"(prompt|completion)"', re.IGNORECASE
)

log = logging.getLogger(__name__)


def messages_column(options: ReadOptions) -> str | None:
    """The field that --column names. Refuses the options that make no sense for chats."""
    if options.max_bytes or options.max_doc_chars:
        raise UsageError(
            "--max-bytes and --max-doc-chars would cut conversations. Use --max-docs or --sample."
        )
    if options.lines or (options.format and "column" not in FORMATS[options.format].options):
        raise UsageError("Plain text holds no conversations. Leave out --lines and --format text.")
    if len(options.columns) > 1 or any("[]" in column for column in options.columns):
        raise UsageError("With --chat, --column names one field: the messages or the answer.")
    return next(iter(options.columns), None)


def for_chats(options: ReadOptions) -> ReadOptions:
    fields = (*map(plain_name, options.columns), *NAMED_FIELDS)
    return replace(options, column=fields, other_columns=OTHER_FIELDS, whole_records=True)


def note_chats(columns: list[str]) -> None:
    """`columns` are those that were taken as plain text."""
    if any(map(_CHAT_COLUMN.search, columns)):
        log.info(
            "These records look like chats, and were encoded as plain text with no roles. "
            "For fine-tuning, --chat applies the chat template and stores a loss mask."
        )
