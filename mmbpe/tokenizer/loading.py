"""Works out what a TOKENIZER argument names, and loads it."""

import gc
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import copy_context
from dataclasses import replace
from pathlib import Path

from mmbpe.errors import Error, UsageError, warn, warnings_given
from mmbpe.pretokenize.presets import PRESETS
from mmbpe.pretokenize.rules import Split, SplitRules, in_words
from mmbpe.runtime.files import StrPath, explained_os_errors, user_path
from mmbpe.runtime.integrity import Json
from mmbpe.tokenizer import tables
from mmbpe.tokenizer.formats import gpt2_files, hf_json, hub, llama_ranks, tekken, tiktoken_file
from mmbpe.tokenizer.formats.folder import (
    FORMAT,
    META_NAME,
    check_listed_file,
    meta_of,
    read_record,
)
from mmbpe.tokenizer.formats.hf_classes import RENUMBERING
from mmbpe.tokenizer.formats.hf_config import SideFiles, read_side_files, side_paths
from mmbpe.tokenizer.formats.loaded_objects import LoadedObject, as_folder, is_loaded_object
from mmbpe.tokenizer.formats.named_vocabulary import Malformed, reading
from mmbpe.tokenizer.formats.sentencepiece import is_model_file, model_from_sentencepiece
from mmbpe.tokenizer.loading_budget import LoadingBudget, check_limits
from mmbpe.tokenizer.model import Model

_MAIN_FILES = (hf_json.FILE_NAME, gpt2_files.MERGES_NAME, tekken.FILE_NAME)


class UnusedPattern(UsageError):
    """A pattern was given for a tokenizer that splits by other rules of its own."""


def load_model(
    source: StrPath | LoadedObject,
    pattern: str | None,
    budget: LoadingBudget | None,
    tell: Callable[[str], None] | None,
) -> tuple[Model, Json]:
    """The model, and what its folder records of how it was trained."""
    if is_loaded_object(source):
        with as_folder(source) as folder:
            return _load(folder, pattern, budget, tell)
    path = locate(source)
    is_named = isinstance(source, str | os.PathLike) and os.path.isfile(user_path(source))
    with explained_os_errors(path):
        return _load(path, pattern, budget, tell, is_named=is_named)


def _load(
    path: Path,
    pattern: str | None,
    budget: LoadingBudget | None,
    tell: Callable[[str], None] | None,
    *,
    is_named: bool = False,
) -> tuple[Model, Json]:
    """`is_named` says that the user chose this very file, and not a folder or a model."""
    folder = path if path.is_dir() else path.parent
    record = read_record(folder)
    if path.is_dir():
        path = _main_file(folder, record)
    files = _files_with(path)
    has_json = (folder / hf_json.FILE_NAME).exists()
    options = [pattern, is_named and is_model_file(path), record, has_json]
    place = tables.place_of(path, files, options)
    loaded = tables.recall(place) if place else None
    need = loaded.facts["need"] if loaded else None
    if budget is not None:  # with tables too, so that a job is never refused only for lack of them
        need = budget.check(path, files, need)
    if loaded and loaded.facts["path"] in (None, str(path)):
        for message in loaded.facts["warnings"]:
            warn(message)
    else:
        loaded, read = copy_context().run(_parse, path, pattern, record, is_named)
        loaded.facts["need"] = need
        is_unchanged = place == tables.place_of(path, _files_with(path), options)
        if place and is_unchanged and files.issuperset(read):  # else their name would mislead
            loaded = tables.keep(place, loaded)
    if tell:
        for note in loaded.facts["notes"]:
            tell(note)
    return loaded.model, loaded.facts["meta"]


def _files_with(path: Path) -> set[Path]:
    """It and those that may be read with it, whether they exist or not."""
    return {path, *side_paths(path.parent), *gpt2_files.pair_of(path)}


def _parse(
    path: Path, pattern: str | None, record: Json | None, is_named: bool
) -> tuple[tables.Loaded, list[Path]]:
    """With all that must be said of the model, and the files that it was read from."""
    facts: Json = {"meta": {}, "notes": [], "warnings": []}
    warnings_given.set(facts["warnings"])
    if path.suffix.lower() == tiktoken_file.SUFFIX:
        model, files = _from_ranks(path, path.read_bytes(), pattern), [path]
        with reading(path):
            check_limits(model)
    else:
        model, files = _with_side_files(path, pattern, record, is_named, facts)
    facts["path"] = str(path) if facts["warnings"] else None  # which they name
    return tables.Loaded(model, facts), files


def _with_side_files(
    path: Path, pattern: str | None, record: Json | None, is_named: bool, facts: Json
) -> tuple[Model, list[Path]]:
    is_ours = record is not None and path.name in record["files"]
    side = read_side_files(path.parent, is_ours=is_ours)
    if is_model_file(path) and side.class_name in RENUMBERING and not is_named:
        raise Error(
            f"The model numbers its tokens as {side.class_name} does, not as {path.name}. For its "
            "ids, load a folder that `AutoTokenizer.from_pretrained(...).save_pretrained` wrote "
            f"with a tokenizer.json. For those of `sentencepiece`, name the file: {path}"
        )
    with _collector_paused():
        model, files = _read(path, pattern, side)
    refuse_unused(pattern, model, path)
    with reading(path):
        check_limits(model)
    if path.name == hf_json.FILE_NAME:
        side.note_other_rules(model, facts["notes"].append)
    if record is not None and is_ours:
        model, facts["meta"] = _as_saved(model, files, record, pattern)
    return model, files


def locate(source: object) -> Path:
    """The file or folder of this name, or else the download of the Hub's model of this name."""
    if not isinstance(source, str | os.PathLike) or source == "":
        raise UsageError(
            "A tokenizer is given by its path or its Hub name, or as an object of `tokenizers` or "
            f"`transformers`, not by {source!r:.80}."
        )
    if os.path.exists(path := user_path(source)):
        return path
    if isinstance(source, str) and hub.could_be_model_name(source):
        return hub.download(source)
    raise Error(f"{os.fspath(source)}: no such file or folder. Check the tokenizer's path.")


@contextmanager
def _collector_paused() -> Iterator[None]:
    """A file may hold a list for each merge. None is in a cycle, and all are soon freed."""
    if was_enabled := gc.isenabled():
        gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def _main_file(folder: Path, record: Json | None) -> Path:
    for path in (folder / name for name in _MAIN_FILES):
        if path.is_file():
            return path
        if record and path.name in record["files"]:
            raise FORMAT.damaged(path, "the file is missing")
    others = [p for p in folder.iterdir() if p.suffix == tiktoken_file.SUFFIX or is_model_file(p)]
    if len(others) == 1:
        return others[0]
    if others:
        names = ", ".join(sorted(path.name for path in others))
        raise Error(f"{folder} holds several tokenizers: {names}. Give one of these files.")
    raise Error(
        f"{folder} is not a tokenizer: it holds no tokenizer.json, merges.txt or .model. "
        "Give a folder that `mmbpe train` wrote, or a tokenizer's file."
    )


def _read(path: Path, pattern: str | None, side: SideFiles) -> tuple[Model, list[Path]]:
    """The model, and the files that it was read from."""
    files = [path, side.path]
    if is_model_file(path):
        return side.completing(_from_model_file(path, pattern, side)), files
    if path.suffix.lower() in (".txt", ".bpe"):
        merges_path, vocab_path = path, gpt2_files.partner(path, "merges", "vocab", ".json")
    else:
        with reading(path):
            document = hf_json.read_document(path)
            if not isinstance(document, dict):
                raise Malformed("it holds no JSON object")
            if isinstance(document.get("model"), dict):
                model = hf_json.model_from_json(document, side.conventions, path)
                if path.name == hf_json.FILE_NAME:
                    model = side.completing_json(model)
                return model, files
            if isinstance(document.get("vocab"), list):
                return side.completing(tekken.model_from_tekken(document)), files
            if set(map(type, document.values())) != {int}:
                raise Malformed("it holds neither a model nor a vocabulary")
        merges_path, vocab_path = gpt2_files.partner(path, "vocab", "merges", ".txt"), path
        if not merges_path.is_file():
            raise Error(
                f"{path} holds a vocabulary but no merges. Put {merges_path.name} beside it."
            )
    rules = side.rules_of_merges(pattern)
    vocab = vocab_path if vocab_path.is_file() else None
    model = gpt2_files.read_gpt2_files(merges_path, vocab, rules, side.listed_for_merges)
    return side.completing(model), [merges_path, vocab_path, files[1]]


def _from_model_file(path: Path, pattern: str | None, side: SideFiles) -> Model:
    if tiktoken_file.holds_ranks(data := path.read_bytes()):
        model = _from_ranks(path, data, pattern)
    else:
        with reading(path):
            model = model_from_sentencepiece(data)
        if side.class_name is not None:
            warn(
                f"The ids of {path} are those of `sentencepiece`. transformers loads this model as "
                f"{side.class_name}, which may number or split otherwise: for its ids, load the "
                "model's tokenizer.json, or AutoTokenizer's result."
            )
    # A token that the file has keeps its kind.
    listed = [(id_, t) for id_, t in sorted(side.listed.items()) if t.content not in model.ids]
    return hf_json.with_tokens(model, listed, side.path)


def _from_ranks(path: Path, data: bytes, pattern: str | None) -> Model:
    with reading(path):
        ranks = tiktoken_file.read_ranks(data)
    if is_model_file(path) and (llama := llama_ranks.recognize(ranks)):
        with reading(path):
            model = tiktoken_file.model_from_ranks(ranks, llama.rules, len(ranks))
        return model.with_conventions(llama.conventions)
    if pattern is None:
        raise UsageError(
            f"{path} does not say how text is split. Give --pattern, such as cl100k or o200k."
        )
    rules = SplitRules.from_pattern(pattern)
    with reading(path):
        return tiktoken_file.model_from_ranks(ranks, rules, len(ranks))


def refuse_unused(pattern: str | None, model: Model, name: StrPath) -> None:
    """A pattern that the tokenizer splits by does no harm, wherever it came from."""
    if pattern is not None and _splits(SplitRules.from_pattern(pattern)) != _splits(model.rules):
        raise UnusedPattern(
            f"--pattern does not apply to {name}, which has splitting rules of its own. "
            "Leave it out, and MMBPE_PATTERN too."
        )


def _splits(rules: SplitRules) -> list[Split]:
    return [step for step in rules.steps if isinstance(step, Split)]


def _as_saved(
    model: Model, files: list[Path], record: Json, pattern: str | None
) -> tuple[Model, Json]:
    """The tokenizer that was saved, which `model` is unless a file changed or holds no rules."""
    same_ids = model.fingerprint == record["fingerprint"]
    if same_ids and model.role_ids() == record.get("role_ids"):
        return model, meta_of(record)
    for path in (path for path in files if path.name in record["files"]):
        try:
            check_listed_file(path.parent, record, path.name)
        except Error:  # nothing tells damage from an edit
            raise Error(
                f"{path} is damaged or was edited: it gives other ids or roles than when it was "
                f"saved. If that is your edit, delete {META_NAME} beside it; if not, restore it."
            ) from None
    if same_ids or files[0].name == hf_json.FILE_NAME:
        return model, {}
    other = f"{files[0]} was saved with other splitting rules than {in_words(model.rules)}"
    if pattern is not None:
        warn(f"{other}, so it gives other ids.")
        return model, {}
    for preset in PRESETS:
        rules = SplitRules.from_pattern(preset).with_tokens(model.rules.added_tokens)
        if (saved := replace(model, rules=rules)).fingerprint == record["fingerprint"]:
            return saved, meta_of(record)
    raise Error(f"{other}, and holds none. Give its --pattern, or load a tokenizer.json.")
