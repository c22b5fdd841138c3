"""Conversations, the templates that `trl` ships, and small tokenizers that fit them."""

import functools
import importlib.util
import itertools
import json
import re
from pathlib import Path

import tokenizers
from support import real_texts
from tokenizers import AddedToken, decoders, models, normalizers, pre_tokenizers, trainers

TEMPLATES = Path(importlib.util.find_spec("trl").origin).parent / "chat_templates"
CONTROL_TOKEN = re.compile(
    r"<\|[\w:]+\|?>|<\w+\|>|<｜[^<>]+｜>|<(?:start|end)_of_\w+>|<end_of_utterance>|\[/?[A-Z_]{4,}\]"
)
ORDINARY_ADDED = ["<think>", "</think>", "<tool_call>", "</tool_call>"]


def turns(*contents, system=None):
    roles = itertools.cycle(["user", "assistant"])
    opening = [{"role": "system", "content": system}] if system else []
    return opening + [{"role": next(roles), "content": content} for content in contents]


def with_call(arguments):
    function = {"name": "weather", "arguments": arguments}
    call = {"id": "abcdefghi", "type": "function", "function": function}
    parameters = {"type": "object", "properties": {"city": {"type": "string", "description": "A"}}}
    tool = {"name": "weather", "description": "Looks outside", "parameters": parameters}
    messages = [
        {"role": "user", "content": "Is it cold?"},
        {"role": "assistant", "content": "", "tool_calls": [call]},
        {"role": "tool", "name": "weather", "tool_call_id": "abcdefghi", "content": "minus 3"},
        {"role": "assistant", "content": "It is."},
    ]
    return {"messages": messages, "tools": [{"type": "function", "function": tool}]}


RECORDS = [
    {"messages": turns("Hi", "Hello there")},
    {"messages": turns("same", "same", "same", "same", system="same")},
    {"messages": turns(" padded \n", "\n  padded too \n\n", "assistant", "<b>user</b>")},
    {"messages": turns("e\u0301 中文?", "1 e\u0301\u0301 😀", "And?", "s", "Left open")},
    {"messages": turns("A", "<think>\nhm\n</think>\n\nB", "C", "<think>\nso\n</think>\n\nD")},
    {"messages": [*turns("Why?"), {"role": "assistant", "content": "So.", "thinking": "Well."}]},
    with_call({"city": "Oslo", "days": 2, "exact": 0.5}),
    with_call('{"city": "Oslo"}'),
]


def template(name):
    return (TEMPLATES / f"{name}.jinja").read_text(encoding="utf-8")


def without_generation_tags(source):
    """Other tags take their place, so that the white space around them is treated alike."""
    source = re.sub(r"(\{%-?\s*)generation(\s*-?%\})", r"\1with\2", source)
    return re.sub(r"(\{%-?\s*)endgeneration(\s*-?%\})", r"\1endwith\2", source)


@functools.cache
def _trained(style):
    settings = {"vocab_size": 700, "show_progress": False}
    if style == "byte":
        tokenizer = tokenizers.Tokenizer(models.BPE())
        tokenizer.normalizer = normalizers.NFC()
        tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
        tokenizer.decoder = decoders.ByteLevel()
        settings["initial_alphabet"] = pre_tokenizers.ByteLevel.alphabet()
    else:
        tokenizer = tokenizers.Tokenizer(models.BPE(byte_fallback=True))
        tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme=style)
        tokenizer.decoder = decoders.Sequence([decoders.Replace("▁", " "), decoders.ByteFallback()])
        settings["special_tokens"] = [f"<0x{byte:02X}>" for byte in range(256)]
    tokenizer.train_from_iterator(real_texts(3), trainers.BpeTrainer(**settings))
    return json.dumps({**json.loads(tokenizer.to_str()), "added_tokens": []})


def save_tokenizer(folder, source, style="byte", **flags):
    """Gives transformers' tokenizer. `style` is `byte`, or the prepend scheme of a Metaspace."""
    import transformers

    tokenizer = tokenizers.Tokenizer.from_str(_trained(style))
    special = ["<s>", "</s>", *sorted(set(CONTROL_TOKEN.findall(source)))]
    tokenizer.add_special_tokens([AddedToken(each, normalized=False, **flags) for each in special])
    tokenizer.add_tokens([AddedToken(each, normalized=False) for each in ORDINARY_ADDED])
    theirs = transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, bos_token="<s>", eos_token="</s>", chat_template=source
    )
    theirs.save_pretrained(folder)
    return theirs


def applied(theirs, record, **settings):
    """transformers' ids and mask, or None if the template rejects the record."""
    try:
        result = theirs.apply_chat_template(
            record["messages"], record.get("tools"), return_assistant_tokens_mask=True, **settings
        )
    except Exception:
        return None
    return result["input_ids"], list(map(bool, result["assistant_masks"]))


def learned(theirs, ids, mask):
    """The text of each stretch of learned tokens."""
    stretches = itertools.groupby(zip(ids, mask, strict=True), lambda pair: pair[1])
    return [
        theirs.decode([id_ for id_, _ in pairs]) for is_learned, pairs in stretches if is_learned
    ]


def contents(cache):
    return [(ids.tolist(), cache.loss_mask(at).tolist()) for at, ids in enumerate(cache)]


def learned_in(cache, theirs):
    return [learned(theirs, *document) for document in contents(cache)]


def write_lines(path, records):
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return path
