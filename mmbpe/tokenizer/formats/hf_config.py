"""tokenizer_config.json and the other files beside a vocabulary, as transformers 5 has them."""

import json
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from mmbpe.errors import Error
from mmbpe.pretokenize.rules import AddedToken, MarkSpaces, SplitRules, Step, Transform
from mmbpe.runtime.integrity import Json
from mmbpe.tokenizer.conventions import DEFAULT_TEMPLATE, Conventions, named_ids, template_processor
from mmbpe.tokenizer.formats import hf_json
from mmbpe.tokenizer.formats.hf_classes import CLASSES, TokenizerClass, class_name
from mmbpe.tokenizer.formats.hf_rules import GPT2_SPLIT, PREFIX_SPACE
from mmbpe.tokenizer.formats.named_vocabulary import Malformed, Unsupported, reading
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

_ROLES_NAME = "special_tokens_map.json"
_ADDED_NAME = "added_tokens.json"
_MODEL_NAME = "config.json"
SIDE_NAMES = (FILE_NAME, _ROLES_NAME, _ADDED_NAME, TEMPLATE_NAME, _MODEL_NAME)


def config_files(
    model: Model, tokenizer_class: str = "PreTrainedTokenizerFast"
) -> dict[str, Iterable[bytes]]:
    """The configuration holds the templates too, as older readers look nowhere else."""
    files: dict[str, Iterable[bytes]] = {
        FILE_NAME: [hf_json.json_bytes(_config(model, tokenizer_class))]
    }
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


@dataclass(frozen=True)
class SideFiles:
    path: Path  # of tokenizer_config.json, which need not exist
    config: Json
    class_name: str | None
    conventions: Conventions  # without the roles that only the class gives
    listed: dict[int, AddedToken]
    named: list[AddedToken]  # those with a role, and the extra special ones

    @property
    def _class(self) -> TokenizerClass:
        return CLASSES.get(self.class_name or "", TokenizerClass())

    @property
    def _class_roles(self) -> dict[str, str]:
        return {role: name for role, name in self._class.roles.items() if role not in self.config}

    @property
    def listed_for_merges(self) -> dict[int, AddedToken] | None:
        """None where nothing says which tokens are special."""
        return self.listed if self.listed or self._class.pattern else None

    def rules_of_merges(self, pattern: str | None) -> SplitRules:
        """For a merges.txt, which holds none. `pattern` takes the place of the class's own."""
        unknown = self.class_name if self._class.pattern is None else None
        if "AutoTokenizer" in self.config.get("auto_map", ()):
            unknown = "its own code (auto_map)"
        if pattern is None and unknown:
            raise Error(
                f"{self.path} leaves the splitting of text to {unknown}, and merges.txt holds no "
                "rules. Load the model's tokenizer.json, or give --pattern."
            )
        chosen = (self._class.pattern or "gpt2") if pattern is None else pattern
        steps = self._with_prefix_space(SplitRules.from_pattern(chosen).steps)
        return SplitRules((Transform("NFC"),) * self._class.has_nfc, steps)

    def completing_json(self, model: Model) -> Model:
        """`model`, from a tokenizer.json, with what these files add to it."""
        if self._class.pattern and model.unit == "byte" and "add_prefix_space" in self.config:
            steps = self._with_prefix_space(model.rules.steps)
            if steps != model.rules.steps:
                model = replace(model, rules=replace(model.rules, steps=steps))
        if self.config.get("fix_mistral_regex") and r"\p{Lu}" not in repr(model.rules.steps):
            with reading(self.path):
                raise Unsupported("fix_mistral_regex")
        # The flags of added_tokens_decoder replace those of tokenizer.json. Older files give way.
        own = {token.content for token in model.rules.added_tokens}
        prevails = "added_tokens_decoder" in self.config
        listed = [
            (i, t) for i, t in sorted(self.listed.items()) if prevails or t.content not in own
        ]
        model = self._with_special(hf_json.with_tokens(model, listed, self.path), self.named)
        processor = model.conventions.post_processor
        if self.class_name == "GPTNeoXTokenizer" and not any(named_ids(processor)):
            processor = None  # which is to say that the class trims no offsets
        return self._finished(model, processor or self._class_processor(model, {}))

    def completing(self, model: Model) -> Model:
        """`model`, from a file that holds no more than a vocabulary, with what these files add."""
        roles = {**model.conventions.roles, **self._class_roles, **self.conventions.roles}
        own = model.conventions.post_processor
        named = self.named
        if model.unit == "unicode":  # each class numbers what it adds to SentencePiece's otherwise
            roles = {role: name for role, name in roles.items() if name in model.ids}
            named = [token for token in named if token.content in model.ids]
        model = model.with_conventions(replace(self.conventions, roles=roles))
        flagged = {token.content: token for token in named}
        in_order = [roles[role] for role in ROLES if role in roles]
        tokens = [flagged.get(name) or AddedToken(name, special=True) for name in in_order]
        model = self._with_special(model, [*tokens, *named])
        says = not self.config.keys().isdisjoint(["add_bos_token", "add_eos_token"])
        processor = self._class_processor(model, self.config)
        return self._finished(model, processor if processor or says else own)

    def _with_special(self, model: Model, tokens: list[AddedToken]) -> Model:
        """transformers makes a special token of each that has a role."""
        own = {token.content for token in model.rules.added_tokens}
        new = [(None, token) for token in tokens if token.content not in own]
        return hf_json.with_tokens(model, new, self.path)

    def _finished(self, model: Model, processor: Json | None) -> Model:
        settings = self._class.settings | model.conventions.settings
        conventions = replace(
            model.conventions, roles=self._roles(model), settings=settings, post_processor=processor
        )
        return model.with_conventions(conventions)

    def _roles(self, model: Model) -> dict[str, str]:
        own = {token.content for token in model.rules.added_tokens}
        given = {role: name for role, name in self._class_roles.items() if name in own}
        return given | dict(model.conventions.roles)

    def _class_processor(self, model: Model, config: Json) -> Json | None:
        roles, kind = self._roles(model), self._class
        single = kind.single
        if single is None and (config.get("add_bos_token") or config.get("add_eos_token")):
            ends = [role * bool(config.get(f"add_{role}")) for role in ("bos_token", "eos_token")]
            single = " $A ".join(end * (end in roles) for end in ends)
        pieces, pair = (
            [roles.get(piece, piece) for piece in (text or "").split()]
            for text in (single, kind.pair)
        )
        if not pieces or not all(name in model.ids for name in pieces if name != "$A"):
            return None
        if kind is CLASSES["RobertaTokenizer"]:
            return {
                "type": "RobertaProcessing",
                "sep": [pieces[-1], 0],
                "cls": [pieces[0], 0],
                "trim_offsets": self.config.get("trim_offsets", True),
                "add_prefix_space": PREFIX_SPACE in model.rules.steps,
            }
        return template_processor(pieces, pair or None)

    def _with_prefix_space(self, steps: tuple[Step, ...]) -> tuple[Step, ...]:
        """ByteLevel adds it, to each piece of the splits before its own."""
        if self.class_name is None and steps[-1:] != (GPT2_SPLIT,):
            return steps
        bare = [step for step in steps if step != PREFIX_SPACE]
        if self.config.get("add_prefix_space", self._class.add_prefix_space):
            bare.insert(len(bare) - (bare[-1:] == [GPT2_SPLIT]), PREFIX_SPACE)
        return tuple(bare)

    def note_other_rules(self, model: Model, tell: Callable[[str], None]) -> None:
        """A class of transformers 5 takes only the vocabulary from tokenizer.json."""
        if self._class.pattern and "auto_map" not in self.config:
            rebuilt = self.rules_of_merges(None)
        elif self.class_name == "LlamaTokenizer" and model.unit == "unicode":
            marking = MarkSpaces("▁", "always" if self.config.get("legacy") else "first")
            if self.config.get("add_prefix_space") is False:
                marking = MarkSpaces("▁", "never")
            rebuilt = SplitRules(steps=(marking,))
        else:
            return
        if not rebuilt.splits_like(model.rules):
            tell(
                "The ids follow tokenizer.json, as in training with tokenizers or transformers 4. "
                f"transformers 5's {self.class_name} gives other ids for some text; for those, "
                "load a folder that its save_pretrained wrote."
            )


def side_paths(folder: Path) -> list[Path]:
    return [*(folder / name for name in SIDE_NAMES), *template_paths(folder).values()]


def read_side_files(folder: Path, *, is_ours: bool = False) -> SideFiles:
    """What mmbpe saved says everything itself, whatever class it names."""
    path = folder / FILE_NAME
    config = _object_in(path)
    is_older = "added_tokens_decoder" not in config
    if is_older:
        with reading(folder / _ROLES_NAME):
            older = _object_in(folder / _ROLES_NAME)
            _named_tokens(older)
        config |= older
    with reading(path):
        if config.get("fast_tokenizer_files"):
            raise Unsupported("fast_tokenizer_files")
        roles, extra = _named_tokens(config)
        entries = config.get("added_tokens_decoder", {}).items()
        listed = {int(id_): hf_json.added_token_from_json(entry) for id_, entry in entries}
        config.setdefault("model_max_length", config.get("max_len"))
        conventions = Conventions(
            roles={role: token.content for role, token in roles.items()},
            extra_special_tokens=tuple(token.content for token in extra),
            chat_templates=_template_files(folder) or _inline_templates(config),
            settings={key: config[key] for key in SETTINGS if config.get(key)},
        )
        name = None if is_ours else _class_name(folder, config)
    named = [*roles.values(), *extra]
    if is_older:
        special = {token.content for token in named}
        with reading(folder / _ADDED_NAME):
            listed = {
                int(id_): AddedToken(content, content in special, normalized=content not in special)
                for content, id_ in _object_in(folder / _ADDED_NAME).items()
            }
    return SideFiles(path, config, name, conventions, listed, named)


def _object_in(path: Path) -> Json:
    with reading(path):
        content = json.loads(path.read_bytes()) if path.is_file() else {}
        if not isinstance(content, dict):
            raise Malformed("it holds no JSON object")
    return content


def _class_name(folder: Path, config: Json) -> str | None:
    try:
        model = _object_in(folder / _MODEL_NAME)
    except Error:  # many a program has a config.json
        model = {}
    return class_name(
        config.get("tokenizer_class") or model.get("tokenizer_class"),
        str(model.get("model_type")),
        has_tokenizer_json=(folder / hf_json.FILE_NAME).exists(),
    )


def _named_tokens(config: Json) -> tuple[dict[str, AddedToken], list[AddedToken]]:
    """The tokens by role, in the order in which transformers adds them, and the extra ones."""
    roles = {key: config.get(key) for key in (*ROLES, *config) if key.endswith("_token")}
    extra: list[Any] = []
    for key in ("model_specific", "extra", "additional"):
        if isinstance(tokens := config.get(f"{key}_special_tokens") or [], dict):
            roles |= tokens
        else:
            extra = extra or tokens
    given = {
        role: token for role, token in roles.items() if isinstance(token, str | dict) and token
    }
    return {role: _special(token) for role, token in given.items()}, list(map(_special, extra))


def _special(token: str | Json) -> AddedToken:
    entry = {"content": token} if isinstance(token, str) else token
    return hf_json.added_token_from_json(entry | {"special": True})


def _inline_templates(config: Json) -> dict[str, str]:
    inline = config.get("chat_template") or {}
    if isinstance(inline, list):
        return {entry["name"]: entry["template"] for entry in inline}
    return {DEFAULT_TEMPLATE: inline} if isinstance(inline, str) else dict(inline)


def _template_files(folder: Path) -> dict[str, str]:
    templates = {}
    for name, path in template_paths(folder).items():
        with reading(path):
            templates[name] = path.read_text(encoding="utf-8")
    return templates
