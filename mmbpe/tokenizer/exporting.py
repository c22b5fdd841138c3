"""`mmbpe export` for a tokenizer."""

import logging
import re
from collections.abc import Iterable

from mmbpe.corpus.outputs.destination import AnyDestination, Destination, writer_of
from mmbpe.errors import Error, UsageError, warn
from mmbpe.pretokenize.regex.pattern import compiled
from mmbpe.pretokenize.rules import Split, in_words
from mmbpe.tokenizer.formats import gpt2_files, hf_config, hf_json, tiktoken_file
from mmbpe.tokenizer.formats.folder import write_folder
from mmbpe.tokenizer.formats.hf_rules import GPT2_SPLIT
from mmbpe.tokenizer.formats.named_vocabulary import OtherIds
from mmbpe.tokenizer.formats.sentencepiece import model_to_sentencepiece
from mmbpe.tokenizer.model import Model
from mmbpe.tokenizer.tokenizer import Tokenizer, save_to

FORMATS = ("hf", "gpt2", "tiktoken", "sentencepiece")

_TOKENS_SHOWN = 8
_REFERS_TO_A_GROUP = re.compile(r"\\[1-9k]|\(\?P?<\w")  # then it cannot be written twice

log = logging.getLogger(__name__)


def export_tokenizer(
    tokenizer: Tokenizer,
    format: str,
    path: AnyDestination,
    *,
    inexact: bool = False,
    overwrite: bool = False,
) -> None:
    """`hf` writes a folder, or one file if `path` ends in .json; `gpt2` a folder; else a file."""
    model, path = tokenizer._model, Destination.of(path, overwrite=overwrite)
    if format == "hf" and path.name.lower().endswith(".json"):
        path.write_file(writer_of(lambda: hf_json.model_to_json(model)))
    elif format == "hf":
        save_to(tokenizer, path)
    elif format in FORMATS:
        try:
            if format == "gpt2":
                _export_gpt2(tokenizer, path, inexact)
            elif format == "tiktoken":
                _export_tiktoken(model, path, inexact)
            else:
                _export_sentencepiece(model, path, inexact)
        except OtherIds as reason:
            raise Error(
                f"The {format} format would change this tokenizer's ids: {reason}. Use --format hf."
            ) from None
    else:
        raise UsageError(f"A tokenizer exports as {', '.join(FORMATS)}, not as {format}.")


def _export_sentencepiece(model: Model, path: Destination, inexact: bool) -> None:
    data, odd = model_to_sentencepiece(model)
    if odd:
        _differs(f"SentencePiece's ids can differ for text with {'; or '.join(odd)}.", inexact)
    path.write_file(writer_of(lambda: [data]))


def _export_gpt2(tokenizer: Tokenizer, folder: Destination, inexact: bool) -> None:
    model = tokenizer._model
    bpe = model.bpe("The gpt2 format")
    if gpt2_files.merges_to_text(model) is None:
        raise OtherIds("merges.txt cannot hold tokens with a space or a line end")
    _require_bytes_and_patterns(model)
    if bpe.ignore_merges:
        raise OtherIds("it sets ignore_merges")
    if hf_json.FILE_NAME in folder.names():
        raise Error(f"{folder} holds a tokenizer.json, which would be lost. Choose another folder.")

    def contents() -> dict[str, Iterable[bytes]]:
        return {
            gpt2_files.MERGES_NAME: gpt2_files.merges_to_text(model) or (),
            gpt2_files.VOCAB_NAME: gpt2_files.vocab_to_json(model),
            **hf_config.config_files(model, "GPT2Tokenizer"),
        }

    if model.rules.steps != (GPT2_SPLIT,):
        _differs(
            "The gpt2 format holds no pattern, and tools that read it assume GPT-2's. For the "
            f"same ids they must split by {model.rules.describe()}.",
            inexact,
        )
    write_folder(model, folder, contents, tokenizer._meta)


def _export_tiktoken(model: Model, path: Destination, inexact: bool) -> None:
    model.bpe("The tiktoken format")
    _require_bytes_and_patterns(model)
    match model.rules.steps:
        case [Split(pattern)]:
            pass
        case steps:
            raise OtherIds(f"it splits in {len(steps)} stages, and not in one")
    if model.byte_coverage < 256:
        raise OtherIds(f"only {model.byte_coverage} of the 256 bytes have a token")
    data = tiktoken_file.model_to_tiktoken(model)
    tokens, whole = model.rules.added_tokens, _matching_gaps_too(pattern)
    if whole is None:
        _differs("tiktoken drops the text between this pattern's matches.", inexact)
    if odd := [t for t in tokens if not t.special or t.lstrip or t.rstrip or t.single_word]:
        _differs(
            "tiktoken knows neither tokens that are always kept whole nor lstrip, rstrip and "
            f"single_word, so its ids can differ for text that holds {odd[0].content!r}.",
            inexact,
        )
    path.write_file(writer_of(lambda: [data]))

    shown = {token.content: model.ids[token.content] for token in tokens[:_TOKENS_SHOWN]}
    more = f" and {len(tokens) - len(shown):,} more" if len(tokens) > len(shown) else ""
    log.info("The file holds no pattern and no special tokens. Give these to tiktoken.Encoding:")
    log.info("  pat_str: %s\n  special_tokens: %s%s", whole or pattern, shown, more)


def _matching_gaps_too(pattern: str) -> str | None:
    """A regex whose matches are all the pieces of `pattern`, as tiktoken keeps only matches."""
    if not compiled(pattern).has_gaps:
        return pattern
    if compiled(pattern).can_be_empty or _REFERS_TO_A_GROUP.search(pattern):
        return None
    return rf"(?:{pattern})|(?:(?!{pattern})[\s\S])+"


def _require_bytes_and_patterns(model: Model) -> None:
    if model.unit != "byte":
        raise OtherIds("its unit is unicode, and the format is byte-level")
    if model.rules.normalizers:
        raise OtherIds(f"it has a normalizer ({in_words(model.rules)})")
    if not all(isinstance(step, Split) for step in model.rules.steps):
        raise OtherIds("it has add_prefix_space, Metaspace or another step that is no regex")
    if model.unknown is not None and model.byte_coverage < 256:
        raise OtherIds("it has an unk_token")


def _differs(how: str, inexact: bool) -> None:
    """The format holds the vocabulary, but its readers give other ids for some texts."""
    if not inexact:
        raise Error(f"{how} Use --format hf, or pass --inexact to export it all the same.")
    warn(how)
