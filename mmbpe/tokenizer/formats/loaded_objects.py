"""To and from the objects of `tokenizers` and `transformers`, by way of their files."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, Protocol, TypeAlias

from mmbpe.errors import Error
from mmbpe.tokenizer.formats import hf_config, hf_json
from mmbpe.tokenizer.model import Model


class _OfTokenizers(Protocol):
    def to_str(self) -> str: ...


class _OfTransformers(Protocol):
    def save_pretrained(self, save_directory: str, /) -> object: ...


LoadedObject: TypeAlias = _OfTokenizers | _OfTransformers


def is_loaded_object(source: object) -> bool:
    return hasattr(source, "to_str") or (
        hasattr(source, "save_pretrained") and hasattr(source, "special_tokens_map")
    )


@contextmanager
def as_folder(source: Any) -> Iterator[Path]:
    """The object as it behaves now, with the rules that its class built."""
    with TemporaryDirectory(prefix=f"{type(source).__name__}-") as name:
        folder = Path(name)
        if hasattr(source, "to_str"):
            (folder / hf_json.FILE_NAME).write_bytes(source.to_str().encode())
        elif backend := getattr(source, "backend_tokenizer", None):
            # Each call leaves its own padding and truncation in the backend.
            document = json.loads(backend.to_str()) | {"padding": None, "truncation": None}
            (folder / hf_json.FILE_NAME).write_bytes(json.dumps(document).encode())
            (folder / hf_config.FILE_NAME).write_bytes(hf_json.json_bytes(_config_of(source)))
        else:
            source.save_pretrained(name)
        yield folder


def _config_of(source: Any) -> dict[str, Any]:
    config = {key: getattr(source, key, None) for key in (*hf_config.SETTINGS, "chat_template")}
    config["processor_class"] = source.init_kwargs.get("processor_class")
    if isinstance(extra := getattr(source, "extra_special_tokens", None), list):
        config["additional_special_tokens"] = list(map(str, extra))
    return config | dict(source.special_tokens_map)


def to_transformers(model: Model) -> Any:
    try:
        from transformers import PreTrainedTokenizerFast
    except ImportError:
        raise Error("to_transformers needs transformers: pip install transformers") from None
    files = {hf_json.FILE_NAME: hf_json.model_to_json(model), **hf_config.config_files(model)}
    with TemporaryDirectory() as folder:
        for name, parts in files.items():
            Path(folder, name).write_bytes(b"".join(parts))
        tokenizer = PreTrainedTokenizerFast.from_pretrained(folder)
    tokenizer.name_or_path = ""  # the folder is gone, and its name would change every pickle
    tokenizer.init_kwargs.pop("name_or_path", None)
    return tokenizer
