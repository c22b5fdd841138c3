"""Hugging Face's tokenizer_config.json: the roles of special tokens, for `transformers`."""

import json
from pathlib import Path

from mmbpe.pretokenize.rules import AddedToken
from mmbpe.runtime.integrity import Json
from mmbpe.tokenizer.formats.hf_json import added_token_from_json, json_bytes
from mmbpe.tokenizer.formats.hf_rules_reader import PREFIX_SPACE
from mmbpe.tokenizer.formats.named_vocabulary import reading
from mmbpe.tokenizer.model import Model

FILE_NAME = "tokenizer_config.json"
OLDER_FILE_NAME = "special_tokens_map.json"

_ROLES = [f"{role}_token" for role in ("eos", "bos", "pad", "unk", "sep", "cls", "mask")]
# The other settings are for a model's own tokenizer class, which a saved folder does not name.
_OTHERS_KEPT = ("chat_template", "model_max_length", "padding_side")


def read_config(folder: Path) -> tuple[Json, dict[int, AddedToken]]:
    """What `Model.config` keeps of the folder's configuration, and the added tokens it lists."""
    kept: Json = {}
    tokens: dict[int, AddedToken] = {}
    for path in (folder / FILE_NAME, folder / OLDER_FILE_NAME):
        if not path.is_file():
            continue
        with reading(path):
            config = json.loads(path.read_bytes())
            kept |= {key: config[key] for key in _OTHERS_KEPT if config.get(key)}
            for role in filter(config.get, _ROLES):
                token = config[role]
                kept[role] = token if isinstance(token, str) else str(token["content"])
            if "added_tokens_decoder" in config:  # then transformers, too, skips the older file
                entries = config["added_tokens_decoder"].items()
                tokens = {int(id_): added_token_from_json(entry) for id_, entry in entries}
                break
    return kept, tokens


def config_to_json(model: Model, tokenizer_class: str = "PreTrainedTokenizerFast") -> bytes:
    added = dict(sorted(zip(model.added_ids, model.rules.added_tokens, strict=True)))
    roles = {role: model.config.get(role) for role in _ROLES} | model.role_names()
    # transformers would make an added token of any other, and so change ids.
    contents = {token.content for token in added.values()}
    return json_bytes(
        {
            "tokenizer_class": tokenizer_class,
            "add_prefix_space": PREFIX_SPACE in model.rules.steps,
            "clean_up_tokenization_spaces": False,
            **{role: content for role, content in roles.items() if content in contents},
            **{key: model.config[key] for key in _OTHERS_KEPT if key in model.config},
            "added_tokens_decoder": {id_: vars(token) for id_, token in added.items()},
        }
    )
