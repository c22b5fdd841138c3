"""Fetches a tokenizer's files from the Hugging Face Hub."""

import re
from pathlib import Path

from mmbpe.errors import Error
from mmbpe.tokenizer.formats import gpt2_files, hf_config, hf_json, tiktoken_file

_MODEL_NAME = re.compile(r"(?:\w[\w.-]*/)?\w[\w.-]*", re.ASCII)


def could_be_model_name(source: str) -> bool:
    """Whether to ask the Hub for a path that does not exist. A plain slip stays off the network."""
    path = Path(source)
    return (
        _MODEL_NAME.fullmatch(source) is not None
        and path.suffix.lower() not in (".json", ".txt", ".model", tiktoken_file.SUFFIX)
        and not ("/" in source and path.parent.is_dir())
    )


def download(name: str) -> Path:
    """The folder in huggingface_hub's cache that then holds the model's tokenizer files."""
    try:
        import huggingface_hub
        from huggingface_hub.errors import EntryNotFoundError, LocalEntryNotFoundError
    except ImportError:
        raise Error(
            f"{name}: no such file or folder. If it is a model on the Hugging Face Hub, "
            "install the extra that fetches those: pip install 'mmbpe[hub]'"
        ) from None

    def fetch(file_name: str, *, optional: bool = False) -> Path | None:
        try:
            return Path(huggingface_hub.hf_hub_download(name, file_name))
        except EntryNotFoundError as error:
            if isinstance(error, LocalEntryNotFoundError) and not optional:
                raise  # the Hub is out of reach
            return None

    try:
        main = fetch(hf_json.FILE_NAME) or (
            fetch(gpt2_files.VOCAB_NAME) and fetch(gpt2_files.MERGES_NAME)
        )
        if main:
            fetch(hf_config.FILE_NAME, optional=True)
            fetch(hf_config.OLDER_FILE_NAME, optional=True)
            fetch(hf_config.TEMPLATE_NAME, optional=True)
    except Exception as error:  # the classes differ with huggingface_hub's HTTP library
        reason = str(error).strip().partition("\n")[0] or type(error).__name__
        raise Error(
            f"{name}: no such file or folder, and the Hugging Face Hub did not serve a model of "
            f"that name. Check the name and the connection.\n({reason})"
        ) from error
    if main is None:
        raise Error(
            f"{name}: no such file or folder, and the Hugging Face Hub has no tokenizer.json or "
            "merges.txt under that name. Check the name."
        )
    return main.parent
