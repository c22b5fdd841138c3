"""Judges stock templates: `PYTHONPATH=tests python -m chat.survey TEMPLATE.jinja...`.

A result is right if transformers writes the same text, but for a stop token at its end; every
word of the conversation is in it; and the assistant's words are learned, with a stop token and
with no header or word of anyone else.
"""

import json
import re
import sys
from collections import Counter
from contextlib import suppress
from datetime import datetime
from itertools import product
from pathlib import Path
from unittest.mock import patch

from chat.chats import turns
from transformers.utils.chat_template_utils import render_jinja_template

import mmbpe
from mmbpe.chat.renderer import Renderer

DAY = datetime(2025, 1, 31)
ROLES = {"bos_token": "<s>", "eos_token": "</s>"}
NOT_SPECIAL = r"</?(?:think|tool_call|tool_response|tools|arg_\w+|function|parameter)>"
LOOKS_SPECIAL = re.compile(
    rf"(?!{NOT_SPECIAL})(?:<[|｜][^<>\s'\"{{}}]+>|<\w+\|>|<(?:start|end)_?of_?\w+>|\[/?[A-Z_]{{4,}}\]"
    r"|<SPECIAL_\d+>|</?(?:assistant|user)>|\[e~\[|\]~!?b[\[\]]|<seed:[be]os>|<\w+_(?:end|start)>)"
)
HEADER = re.compile(
    r"\W*(?:im_start|start_header_id|start_of_turn|start)?\W*(?i:assistant|model|chatbot_token)\b"
)


def tool_use(*cities):
    calls = [
        {
            "id": f"call0000{n}",
            "type": "function",
            "function": {"name": "weather", "arguments": {"city": city}},
        }
        for n, city in enumerate(cities)
    ]
    results = [
        {"role": "tool", "name": "weather", "tool_call_id": call["id"], "content": f"heard{n + 2}"}
        for n, call in enumerate(calls)
    ]
    city = {"type": "string", "description": "A city"}
    parameters = {"type": "object", "properties": {"city": city}, "required": ["city"]}
    tool = {"name": "weather", "description": "Looks outside", "parameters": parameters}
    question, answer = turns("heard1", "said9")
    call = {"role": "assistant", "content": "", "tool_calls": calls}
    messages = [question, call, *results, answer]
    return {"messages": messages, "tools": [{"type": "function", "function": tool}]}


REASONED = {
    "role": "assistant",
    "content": "said1",
    "reasoning_content": "said2",
    "thinking": "said2",
}
CONVERSATIONS = {
    "plain": {"messages": turns("heard1", "said1")},
    "multi-turn": {"messages": turns("heard1", "said1", "heard2", "said2", system="heard3")},
    "reasoning": {"messages": [*turns("heard1"), REASONED]},
    "inline reasoning": {"messages": turns("heard1", "<think>\nsaid2\n</think>\n\nsaid1")},
    "call": tool_use("said1"),
    "two calls": tool_use("said1", "said2"),
    "last call": tool_use("said1") | {"messages": tool_use("said1")["messages"][:2]},
}


def as_openai_writes(record):
    record = json.loads(json.dumps(record))
    for message in record["messages"]:
        for call in message.get("tool_calls", ()):
            call["function"]["arguments"] = json.dumps(call["function"]["arguments"])
            message["content"] = None
    return record


def references(source, record):
    """transformers' text, for each spelling that some template wants."""
    for as_text, no_content, in_parts in product((False, True), ("", None), (False, True)):
        messages = json.loads(json.dumps(as_openai_writes(record) if as_text else record))[
            "messages"
        ]
        for message in messages:
            content = message["content"] or no_content
            is_part = in_parts and content is not None
            message["content"] = [{"type": "text", "text": content}] if is_part else content
        with suppress(Exception):
            tools = record.get("tools")
            with patch("transformers.utils.chat_template_utils.datetime", now=lambda: DAY):
                texts, _ = render_jinja_template([messages], tools, chat_template=source, **ROLES)
            yield texts[0]


def fault_in(source, stops, record, text, learned):
    said = " ".join(learned)
    endings = {text} | {text.removesuffix(stop).rstrip() for stop in stops if text.endswith(stop)}
    if not any({each, each.rstrip()} & endings for each in references(source, record)):
        return "another text"
    for word in re.findall(r"(?:said|heard)\d", json.dumps(record)):
        if word not in text or (word in said) != word.startswith("said"):
            return f"{word} is misplaced"
    if not all(each.rstrip().endswith(stops) for each in learned):
        return "no stop token"
    rest = LOOKS_SPECIAL.sub("", text.rpartition(learned[-1])[2])
    if re.search(r"\w", re.sub("</s>|assistant", "", rest)):  # some always write the next header
        return "the turn goes on after what is learned"
    if any(map(HEADER.match, learned)):
        return "a header is learned"
    return "misspelled arguments" if re.search(r"\\\"said|\{'city'", said) else None


def verdicts(source):
    """For each conversation: right, refused with its reason, or wrong with what is."""
    written = next(references(source, CONVERSATIONS["multi-turn"]), "")
    special = (*ROLES.values(), *LOOKS_SPECIAL.findall(source + written))
    settings = {"template": source, "tools_template": source, "train_on": "assistant"}
    settings |= {"roles": ROLES, "options": {}, "column": None, "date": str(DAY)}
    try:
        render = Renderer(settings, special, special)
    except mmbpe.Error as error:
        return dict.fromkeys(CONVERSATIONS, ("refused", str(error)))
    found = {}
    for name, record in CONVERSATIONS.items():
        try:
            text, stretches, *_ = render(json.dumps(as_openai_writes(record)))[0]
        except mmbpe.Error as error:
            text, stretches = str(error), ""
        if isinstance(stretches, str):
            found[name] = "refused", text
        else:
            learned = [text[start:end] for start, end in stretches]
            fault = fault_in(source, special, record, text, learned)
            found[name] = ("wrong", f"{fault}: {learned}") if fault else ("right", str(learned))
    return found


if __name__ == "__main__":
    counts = Counter()
    for source, path in {Path(path).read_text("utf-8"): path for path in sys.argv[1:]}.items():
        for name, (verdict, detail) in verdicts(source).items():
            counts[name, verdict] += 1
            print(verdict, Path(path).stem, name, detail, sep="\t", flush=True)
    print(*sorted(counts.items()), sep="\n")
