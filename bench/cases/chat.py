"""Conversations by a chat template, against the usual way of doing that."""

import json
import random
import re
from collections.abc import Iterator
from itertools import cycle, islice
from pathlib import Path

from bench.cases.case import against_fastest_peer, encode
from bench.cases.checks import require_equal
from bench.contest import PRINTED, Contender, compete
from bench.environments import ORACLE, OURS
from bench.jobs.common import documents
from bench.lab import Lab
from bench.results import Outcome, Row
from mmbpe.runtime.files import atomic_write

PEER = "datasets"
_SPECIAL_TOKEN_START = re.compile(r"<(?=\||filename>|reponame>|\w+_\w+>)")
_CONVERSATIONS = 60_000
_CONVERSATIONS_FOR_A_MEGABYTE = 500


def against_datasets(lab: Lab, prose: Path) -> Outcome:
    chats, tokenizer = write_chats(lab, prose), lab.data.root / "smollm2"
    if not (tokenizer / "tokenizer_config.json").exists():
        lab.run(lab.job(ORACLE, "chat.fetch_tokenizer", folder=tokenizer))

    def hash_cache(row: Row, folder: Path) -> None:
        cache = (folder / PRINTED).read_text()
        row.output = lab.ask(lab.job(OURS, "chat.cache_ids", path=cache), folder)

    job = lab.job(PEER, "chat.datasets_map", chats=chats, tokenizer=tokenizer)
    command = encode(chats, tokenizer, "--chat", "--workers", 2)
    contenders = [
        Contender(OURS, {"encode": command}, check=hash_cache),
        Contender(PEER, {"map": job}, is_peer=True),
    ]
    ours, peer = rows = compete(lab, contenders, [chats])
    target = against_fastest_peer(rows, 0.15)
    require_equal(ours.output, peer.output, "apply_chat_template")
    ours.note, peer.note = "ids of `apply_chat_template`, and a loss mask", "ids, and no mask"
    return Outcome(rows, [target])


def write_chats(lab: Lab, prose: Path) -> Path:
    path, scale = lab.data.folder / "chats.jsonl", lab.data.megabytes
    count = round(scale * _CONVERSATIONS_FOR_A_MEGABYTE) if scale else _CONVERSATIONS
    if not path.exists():
        with atomic_write(path) as file:
            for messages in islice(_conversations(prose), max(min(count, _CONVERSATIONS), 1)):
                file.write(f"{json.dumps({'messages': messages}, ensure_ascii=False)}\n".encode())
    return path


def _conversations(prose: Path) -> Iterator[list[dict[str, str]]]:
    """One to three questions with their answers, which are consecutive slices of prose."""
    rng, texts, rest = random.Random(0), cycle(documents(prose)), ""
    while True:
        messages = []
        roles = ["system"] * (rng.random() < 0.3) + ["user", "assistant"] * rng.randint(1, 3)
        for role in roles:
            size = rng.randint(50, 400) if role == "assistant" else rng.randint(20, 200)
            while len(rest) < size:
                # A special token in a message stays text with us, and not with transformers.
                rest += _SPECIAL_TOKEN_START.sub("< ", next(texts))
            messages.append({"role": role, "content": rest[:size]})
            rest = rest[size:]
        yield messages
