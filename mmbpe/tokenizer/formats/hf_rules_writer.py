"""Writes `SplitRules` as the `normalizer`, `pre_tokenizer` and `decoder` of a tokenizer.json."""

from mmbpe.pretokenize.rules import (
    CharacterMap,
    MarkSpaces,
    Normalizer,
    Prepend,
    Replace,
    Split,
    SplitAtWhitespace,
    SplitByteNames,
    Transform,
)
from mmbpe.runtime.integrity import Json
from mmbpe.tokenizer.decoder import space_mark
from mmbpe.tokenizer.formats.hf_rules_reader import GPT2_SPLIT, PREFIX_SPACE, split_before
from mmbpe.tokenizer.model import Model


def normalizer_json(model: Model) -> Json | None:
    return _sequence("normalizers", list(map(_normalizer, model.rules.normalizers)))


def pre_tokenizer_json(model: Model) -> Json | None:
    steps = [step for step in model.rules.steps if not isinstance(step, SplitByteNames)]

    def take_last(step: Split | MarkSpaces) -> bool:
        return steps[-1:] == [step] and bool(steps.pop())

    # Tools know ByteLevel and Metaspace best, so each stands for all the steps that it can.
    last = []
    if model.unit == "byte":
        use_regex = take_last(GPT2_SPLIT)
        last = [_byte_level(add_prefix_space=take_last(PREFIX_SPACE), use_regex=use_regex)]
        last += [_split(s.pattern) for s in model.rules.steps if isinstance(s, SplitByteNames)]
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
            parts.append(_split(step.pattern))
    return _sequence("pretokenizers", [*parts, *last])


def decoder_json(model: Model) -> Json | None:
    parts: list[Json] = [{"type": "ByteFallback"}, {"type": "Fuse"}]
    if model.unit == "byte":
        parts = [_byte_level(add_prefix_space=True, use_regex=True)]
    if marking := space_mark(model.rules):
        # SentencePiece-style files replace first. Where the mark is no token it comes in bytes.
        is_token = marking.mark in model.character_ids
        parts.insert(0 if is_token else len(parts), _normalizer(Replace(marking.mark, " ")))
        if marking.prefix != "never":
            parts.append({"type": "Strip", "content": " ", "start": 1, "stop": 0})
    return _sequence("decoders", parts)


def _sequence(members: str, parts: list[Json]) -> Json | None:
    if len(parts) > 1:
        return {"type": "Sequence", members: parts}
    return parts[0] if parts else None


def _split(regex: str) -> Json:
    return {"type": "Split", "pattern": {"Regex": regex}, "behavior": "Isolated", "invert": False}


def _byte_level(*, add_prefix_space: bool, use_regex: bool) -> Json:
    return {
        "type": "ByteLevel",
        "add_prefix_space": add_prefix_space,
        "trim_offsets": True,
        "use_regex": use_regex,
    }


def _normalizer(normalizer: Normalizer) -> Json:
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
