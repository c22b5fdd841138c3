"""Writes tokenizer_config.json and the chat template beside it, for `transformers`."""

from collections.abc import Iterable
from pathlib import Path

from mmbpe.runtime.integrity import Json
from mmbpe.tokenizer.conventions import DEFAULT_TEMPLATE
from mmbpe.tokenizer.formats.hf_json import json_bytes
from mmbpe.tokenizer.formats.hf_rules_reader import PREFIX_SPACE
from mmbpe.tokenizer.model import Model

FILE_NAME = "tokenizer_config.json"
TEMPLATE_NAME = "chat_template.jinja"
TEMPLATES_FOLDER = "additional_chat_templates"

ROLES = [f"{role}_token" for role in ("bos", "eos", "unk", "sep", "pad", "cls", "mask")]
# Every class knows these. The others are for a model's own, which a saved folder does not name.
SETTINGS = (
    "model_max_length",
    "padding_side",
    "truncation_side",
    "model_input_names",
    "clean_up_tokenization_spaces",
    "split_special_tokens",
    "processor_class",
    "response_template",
    "chat_control_tokens",
    "sanitize_control_tokens",
)


def config_files(
    model: Model, tokenizer_class: str = "PreTrainedTokenizerFast"
) -> dict[str, Iterable[bytes]]:
    """The configuration holds the templates too, as older readers look nowhere else."""
    files: dict[str, Iterable[bytes]] = {FILE_NAME: [json_bytes(_config(model, tokenizer_class))]}
    templates = model.conventions.chat_templates
    if templates.keys() == {DEFAULT_TEMPLATE}:
        files[TEMPLATE_NAME] = [templates[DEFAULT_TEMPLATE].encode(errors="backslashreplace")]
    return files


def template_paths(folder: Path) -> dict[str, Path]:
    """The files of chat templates that the folder holds, by name. They oust the configuration's."""
    paths = {DEFAULT_TEMPLATE: folder / TEMPLATE_NAME}
    paths |= {path.stem: path for path in sorted((folder / TEMPLATES_FOLDER).glob("*.jinja"))}
    return {name: path for name, path in paths.items() if path.is_file()}


def _config(model: Model, tokenizer_class: str) -> Json:
    added = dict(sorted(zip(model.added_ids, model.rules.added_tokens, strict=True)))
    conventions = model.conventions
    # transformers would make an added token of any other, and so change ids.
    contents = {token.content for token in added.values()}
    roles = {role: content for role, content in model.roles.items() if content in contents}
    named = conventions.chat_templates
    listed = [{"name": name, "template": text} for name, text in named.items()]
    optional = {
        # transformers 4 takes a dict under the first key, and a list only under the second.
        "extra_special_tokens": {role: name for role, name in roles.items() if role not in ROLES},
        "additional_special_tokens": [t for t in conventions.extra_special_tokens if t in contents],
        "chat_template": named[DEFAULT_TEMPLATE] if named.keys() == {DEFAULT_TEMPLATE} else listed,
    }
    settings = {
        "clean_up_tokenization_spaces": False,
        "model_input_names": ["input_ids", "attention_mask"],  # transformers 4 adds type ids
        **conventions.settings,
    }
    return {
        "tokenizer_class": tokenizer_class,
        "add_prefix_space": PREFIX_SPACE in model.rules.steps,
        # A class fills a role that is left out, with a token that it adds if need be.
        **(dict.fromkeys(ROLES[:3]) if tokenizer_class == "GPT2Tokenizer" else {}),
        **roles,
        **{key: value for key, value in optional.items() if value},
        **dict(sorted(settings.items())),
        "added_tokens_decoder": {id_: vars(token) for id_, token in added.items()},
    }
