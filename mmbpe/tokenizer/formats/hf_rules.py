"""`SplitRules` to and from the `normalizer`, `pre_tokenizer` and `decoder` of a tokenizer.json."""

import re
from collections.abc import Iterator

from mmbpe.pretokenize.limits import MOST_REGEX_PARTS, MOST_REGEXES, MOST_STAGES, require_within
from mmbpe.pretokenize.normalizers import mapper
from mmbpe.pretokenize.presets import PRESETS
from mmbpe.pretokenize.regex.cursor import BadPattern
from mmbpe.pretokenize.regex.pattern import Pattern, compiled
from mmbpe.pretokenize.rules import (
    CharacterMap,
    MarkSpaces,
    Normalizer,
    Prepend,
    Replace,
    Split,
    SplitAtWhitespace,
    SplitByteNames,
    SplitRules,
    Step,
    Transform,
)
from mmbpe.pretokenize.unicode import ClassName, class_ranges
from mmbpe.runtime.integrity import Json
from mmbpe.tokenizer.decoder import space_mark
from mmbpe.tokenizer.formats.named_vocabulary import Malformed, Unsupported
from mmbpe.tokenizer.model import Model
from mmbpe.tokenizer.token_names import Unit

GPT2_SPLIT = Split(PRESETS["gpt2"][0])
PREFIX_SPACE = MarkSpaces(" ", "always")

_PLAIN_CLASS = re.compile(r"\[(\^?)((?:\\.|[^\\\[\]&])+)\]", re.DOTALL)
_ONE_ITEM = re.compile(r"\\[pP]\{\w+\}|\\u[0-9A-Fa-f]{4}|\\.|[^.]", re.DOTALL)
_COMPILING = {"ByteLevel", "Digits", "Metaspace", "Precompiled", "Punctuation", "Split"}
_KEEP_THE_START = {"NFC", "NFD", "NFKC", "NFKD", "Lowercase", "StripRight"}


def read_rules(document: Json) -> tuple[Unit, SplitRules]:
    normalizing = list(_flattened(document.get("normalizer"), "normalizers"))
    splitting = list(_flattened(document.get("pre_tokenizer"), "pretokenizers"))
    _check_sizes([*normalizing, *splitting])
    normalizers = [normalizer for part in normalizing for normalizer in _normalizers(part)]
    unit: Unit = "unicode"
    steps: list[Step] = []
    for part in splitting:
        if unit == "byte":  # it sees the bytes' names, not the text
            splits = [step for step in _steps(part) if isinstance(step, Split)]
            if part["type"] not in ("Digits", "Punctuation", "Split"):
                raise Unsupported(f"the pre-tokenizer {part['type']} after ByteLevel")
            steps += [SplitByteNames(split.pattern) for split in splits]
            continue
        if part["type"] == "ByteLevel":
            unit = "byte"
        for step in _steps(part):
            if isinstance(step, MarkSpaces) and step.prefix == "first":
                _require_plain_start(normalizers, steps)
            steps.append(step)
    user_symbols = bool(document.get("model", {}).get("user_symbols"))
    return unit, SplitRules(tuple(normalizers), tuple(steps), user_symbols=user_symbols)


def split_before(mark: str) -> Split:
    """Metaspace's split."""
    return _split(_escaped(mark), "MergedWithNext")


def _flattened(part: Json | None, members: str) -> Iterator[Json]:
    if part is None:
        return
    if part["type"] != "Sequence":
        yield part
        return
    for member in part[members]:
        yield from _flattened(member, members)


def _check_sizes(parts: list[Json]) -> None:
    """Before the work of compiling them all."""
    require_within(MOST_STAGES, len(parts), "It has {} normalizers and pre-tokenizers")
    compiling = [p for p in parts if p["type"] in _COMPILING or "Regex" in p.get("pattern", ())]
    require_within(MOST_REGEXES, len(compiling), "It has {} stages with a pattern")
    size = 0
    for part in compiling:
        if regex := part.get("pattern", {}).get("Regex"):
            size += _compiled(_text(regex)).parts
            require_within(MOST_REGEX_PARTS, size, "Its regexes have at least {} parts")


def _normalizers(part: Json) -> list[Normalizer]:
    match part["type"]:
        case "NFC" | "NFD" | "NFKC" | "NFKD" | "Lowercase" | "StripAccents" as name:
            return [Transform(name)]
        case "Strip":
            left: list[Normalizer] = [Transform("StripLeft")] if part["strip_left"] else []
            return [*left, Transform("StripRight")] if part["strip_right"] else left
        case "Prepend":
            return [Prepend(_text(part["prepend"]))] if part["prepend"] else []
        case "Precompiled":
            if not (table := part["precompiled_charsmap"]):
                return []
            kept = tuple(map(_text, part.get("kept", ())))
            normalizer = CharacterMap(table, bool(part.get("longest_match")), kept)
            mapper(normalizer)  # checks it
            return [normalizer]
        case "Replace":
            return [_replace(part["pattern"], _text(part["content"]))]
    raise Unsupported(f"the normalizer {part['type']}")


def _replace(pattern: Json, new: str) -> Replace:
    if "Regex" in pattern:
        old = _compiled(_text(pattern["Regex"])).portable
        if not compiled(old).can_be_empty:
            return Replace(old, new, is_regex=True)
    elif old := _text(pattern["String"]):
        return Replace(old, new)
    raise Unsupported(f"a Replace normalizer whose pattern {old!r} can match nothing")


def _steps(part: Json) -> list[Step]:
    match part["type"]:
        case "ByteLevel":
            prefix: list[Step] = [PREFIX_SPACE] if part["add_prefix_space"] else []
            return [*prefix, GPT2_SPLIT] if part.get("use_regex", True) else prefix
        case "Metaspace":
            return _metaspace(part)
        case "WhitespaceSplit":
            return [SplitAtWhitespace()]
        case "Digits":
            behavior = "Isolated" if part["individual_digits"] else "Contiguous"
            return [_split(_regex_class("digit"), behavior)]
        case "Punctuation":
            return [_split(_regex_class("punctuation"), part.get("behavior", "Isolated"))]
        case "Split":
            pattern = part["pattern"]
            regex = _text(pattern["Regex"]) if "Regex" in pattern else _escaped(pattern["String"])
            return [_split(regex, part["behavior"], invert=part.get("invert", False))]
    raise Unsupported(f"the pre-tokenizer {part['type']}")


def _metaspace(part: Json) -> list[Step]:
    mark = _text(part["replacement"])
    scheme = part.get("prepend_scheme", "always")
    if part.get("add_prefix_space") is False:  # how older files say it
        scheme = "never"
    if len(mark) != 1 or scheme not in ("always", "first", "never"):
        raise Malformed("its Metaspace has an invalid replacement or prepend_scheme")
    step = MarkSpaces(mark, scheme)
    return [step, split_before(mark)] if part.get("split", True) else [step]


def _require_plain_start(normalizers: list[Normalizer], earlier: list[Step]) -> None:
    """Hugging Face finds the first piece by its offset in the raw text, which we do not track."""
    keep_the_start = all(
        isinstance(normalizer, Transform) and normalizer.name in _KEEP_THE_START
        for normalizer in normalizers
    )
    if not keep_the_start or (normalizers and earlier) or SplitAtWhitespace() in earlier:
        raise Unsupported('Metaspace with prepend_scheme "first" after these normalizers')


def _split(regex: str, behavior: str, *, invert: bool = False) -> Split:
    """The isolated split that makes the same pieces."""
    pattern = _compiled(regex)
    one = pattern.portable
    if behavior == "Isolated" or (behavior == "Removed" and invert and not pattern.has_gaps):
        return Split(one)
    if pattern.is_one_character and behavior == "Contiguous":
        return Split(compiled(f"(?:{one})+").portable)
    if pattern.is_one_character and behavior == "MergedWithNext" and not invert:
        return Split(compiled(f"(?:{one}){_any_other(one)}*|{_any_other(one)}+").portable)
    if pattern.is_one_character and behavior == "MergedWithPrevious" and not invert:
        return Split(compiled(f"{_any_other(one)}+(?:{one})?|(?:{one})").portable)
    shown = regex if len(regex) <= 40 else f"{regex[:40]}..."
    raise Unsupported(f"a split at {shown} with the behavior {behavior}{', inverted' * invert}")


def _any_other(one: str) -> str:
    """A regex for each character that the one-character regex `one` does not match."""
    if plain := _PLAIN_CLASS.fullmatch(one):
        return f"[{plain[2]}]" if plain[1] else f"[^{plain[2]}]"
    return f"[^{one}]" if _ONE_ITEM.fullmatch(one) else rf"(?:(?!{one})[\s\S])"


def _compiled(regex: str) -> Pattern:
    try:
        return compiled(regex)
    except BadPattern as problem:
        raise Unsupported(f"a regex that is refused ({str(problem).splitlines()[0]})") from None


def _regex_class(name: ClassName) -> str:
    runs = (
        _escaped(chr(first)) + (f"-{_escaped(chr(last))}" if last > first else "")
        for first, last in class_ranges(name)
    )
    return f"[{''.join(runs)}]"


def _escaped(text: str) -> str:
    return re.sub(r"[\\.^$|?*+()\[\]{}&~-]", r"\\\g<0>", _text(text))


def _text(value: str) -> str:
    """`value`, or an error if it is not valid text."""
    return value.encode().decode()


def normalizer_json(model: Model) -> Json | None:
    return _sequence("normalizers", list(map(_one_normalizer_json, model.rules.normalizers)))


def pre_tokenizer_json(model: Model) -> Json | None:
    steps = [step for step in model.rules.steps if not isinstance(step, SplitByteNames)]

    def take_last(step: Split | MarkSpaces) -> bool:
        return steps[-1:] == [step] and bool(steps.pop())

    # Tools know ByteLevel and Metaspace best, so each stands for all the steps that it can.
    last = []
    if model.unit == "byte":
        use_regex = take_last(GPT2_SPLIT)
        last = [_byte_level(add_prefix_space=take_last(PREFIX_SPACE), use_regex=use_regex)]
        last += [_split_json(s.pattern) for s in model.rules.steps if isinstance(s, SplitByteNames)]
    parts: list[Json] = []
    for previous, step in zip([None, *steps], steps, strict=False):
        if isinstance(step, MarkSpaces):
            metaspace = {"replacement": step.mark, "prepend_scheme": step.prefix, "split": False}
            parts.append({"type": "Metaspace", **metaspace})
        elif isinstance(previous, MarkSpaces) and step == split_before(previous.mark):
            parts[-1]["split"] = True
        elif isinstance(step, SplitAtWhitespace):
            parts.append({"type": "WhitespaceSplit"})
        else:
            parts.append(_split_json(step.pattern))
    return _sequence("pretokenizers", [*parts, *last])


def decoder_json(model: Model) -> Json | None:
    parts: list[Json] = [{"type": "ByteFallback"}, {"type": "Fuse"}]
    if model.unit == "byte":
        parts = [_byte_level(add_prefix_space=True, use_regex=True)]
    if marking := space_mark(model.rules):
        # SentencePiece-style files replace first. Where the mark is no token it comes in bytes.
        is_token = marking.mark in model.character_ids
        parts.insert(
            0 if is_token else len(parts), _one_normalizer_json(Replace(marking.mark, " "))
        )
        if marking.prefix != "never":
            parts.append({"type": "Strip", "content": " ", "start": 1, "stop": 0})
    return _sequence("decoders", parts)


def _sequence(members: str, parts: list[Json]) -> Json | None:
    if len(parts) > 1:
        return {"type": "Sequence", members: parts}
    return parts[0] if parts else None


def _split_json(regex: str) -> Json:
    return {"type": "Split", "pattern": {"Regex": regex}, "behavior": "Isolated", "invert": False}


def _byte_level(*, add_prefix_space: bool, use_regex: bool) -> Json:
    return {
        "type": "ByteLevel",
        "add_prefix_space": add_prefix_space,
        "trim_offsets": True,
        "use_regex": use_regex,
    }


def _one_normalizer_json(normalizer: Normalizer) -> Json:
    match normalizer:
        case Prepend(text):
            return {"type": "Prepend", "prepend": text}
        case Replace(old, new, is_regex):
            pattern = {"Regex" if is_regex else "String": old}
            return {"type": "Replace", "pattern": pattern, "content": new}
        case CharacterMap(table, longest_match, kept):
            own = {"longest_match": True, "kept": list(kept)} if longest_match else {}
            return {"type": "Precompiled", "precompiled_charsmap": table, **own}
        case Transform("StripLeft" | "StripRight" as name):
            left = name == "StripLeft"
            return {"type": "Strip", "strip_left": left, "strip_right": not left}
        case _:
            return {"type": normalizer.name}
