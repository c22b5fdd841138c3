"""Hugging Face's tokenizer_config.json and the files beside it, for `transformers`."""

import json
from pathlib import Path

from mmbpe.pretokenize.rules import AddedToken
from mmbpe.runtime.integrity import Json
from mmbpe.tokenizer.conventions import DEFAULT_TEMPLATE, Conventions
from mmbpe.tokenizer.formats.hf_json import added_token_from_json, json_bytes
from mmbpe.tokenizer.formats.hf_rules_reader import PREFIX_SPACE
from mmbpe.tokenizer.formats.named_vocabulary import reading
from mmbpe.tokenizer.model import Model

FILE_NAME = "tokenizer_config.json"
OLDER_FILE_NAME = "special_tokens_map.json"
TEMPLATE_NAME = "chat_template.jinja"
TEMPLATES_FOLDER = "additional_chat_templates"

_ROLES = [f"{role}_token" for role in ("eos", "bos", "pad", "unk", "sep", "cls", "mask")]
# The other settings are for a model's own tokenizer class, which a saved folder does not name.
_OTHERS_KEPT = ("model_max_length", "padding_side")


def read_config(folder: Path) -> tuple[Conventions, dict[int, AddedToken]]:
    """The conventions in the folder's configuration, and the added tokens that it lists."""
    settings: Json = {}
    roles: dict[str, str] = {}
    templates: dict[str, str] = {}
    tokens: dict[int, AddedToken] = {}
    for path in (folder / FILE_NAME, folder / OLDER_FILE_NAME):
        if not path.is_file():
            continue
        with reading(path):
            config = json.loads(path.read_bytes())
            settings |= {key: config[key] for key in _OTHERS_KEPT if config.get(key)}
            if isinstance(inline := config.get("chat_template") or [], str):
                inline = [{"name": DEFAULT_TEMPLATE, "template": inline}]
            templates |= {entry["name"]: entry["template"] for entry in inline}
            for role in filter(config.get, _ROLES):
                token = config[role]
                roles[role] = token if isinstance(token, str) else str(token["content"])
            if "added_tokens_decoder" in config:  # then transformers, too, skips the older file
                entries = config["added_tokens_decoder"].items()
                tokens = {int(id_): added_token_from_json(entry) for id_, entry in entries}
                break
    return Conventions(roles, (), _template_files(folder) or templates, None, settings), tokens


def _template_files(folder: Path) -> dict[str, str]:
    paths = {DEFAULT_TEMPLATE: folder / TEMPLATE_NAME}
    paths |= {path.stem: path for path in sorted((folder / TEMPLATES_FOLDER).glob("*.jinja"))}
    templates = {}
    for name, path in paths.items():
        if path.is_file():
            with reading(path):
                templates[name] = path.read_text(encoding="utf-8")
    return templates


def config_to_json(model: Model, tokenizer_class: str = "PreTrainedTokenizerFast") -> bytes:
    added = dict(sorted(zip(model.added_ids, model.rules.added_tokens, strict=True)))
    # transformers would make an added token of any other, and so change ids.
    contents = {token.content for token in added.values()}
    named = model.conventions.chat_templates
    listed = [{"name": name, "template": text} for name, text in named.items()]
    inline = named[DEFAULT_TEMPLATE] if named.keys() == {DEFAULT_TEMPLATE} else listed
    return json_bytes(
        {
            "tokenizer_class": tokenizer_class,
            "add_prefix_space": PREFIX_SPACE in model.rules.steps,
            "clean_up_tokenization_spaces": False,
            **{role: content for role, content in model.roles.items() if content in contents},
            **({"chat_template": inline} if inline else {}),
            **model.conventions.settings,
            "added_tokens_decoder": {id_: vars(token) for id_, token in added.items()},
        }
    )
