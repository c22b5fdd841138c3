"""Make the tutorial's small multilingual corpus, from text that is installed on this machine.

python examples/make_corpus.py tutorial

The text is Django's messages with their translations, and Python's language reference.
"""

import argparse
import json
from collections.abc import Iterable
from importlib.metadata import distribution
from pathlib import Path
from pydoc_data.topics import topics

import polib  # type: ignore[import-untyped]

LANGUAGES = {"de": "German", "el": "Greek", "ja": "Japanese", "ru": "Russian"}


def translations(language: str) -> dict[str, str]:
    """By English message."""
    package = Path(str(distribution("django").locate_file("django")))
    return {
        entry.msgid: entry.msgstr
        for path in sorted(package.rglob(f"locale/{language}/LC_MESSAGES/*.po"))
        for entry in polib.pofile(str(path)).translated_entries()
        if entry.msgstr
    }


def write(path: Path, records: Iterable[object]) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    lines = [json.dumps(record, ensure_ascii=False) + "\n" for record in records]
    path.write_text("".join(lines), encoding="utf-8")
    print(f"{path}: {len(lines):,} records")


def make_corpus(folder: Path) -> None:
    texts = {language: translations(language) for language in LANGUAGES}
    in_all = sorted(set.intersection(*map(set, texts.values())))
    texts["en"] = {message: message for message in in_all}
    held_out = in_all[::5]
    for language, messages in texts.items():
        records = [{"text": messages.pop(message)} for message in held_out]
        write(folder / f"held-out/{language}.jsonl", records)

    corpus = [{"text": text, "language": "en"} for text in topics.values()]
    for language, messages in texts.items():
        corpus += [{"text": text, "language": language} for text in messages.values()]
    write(folder / "corpus.jsonl", corpus)

    chats = [
        [
            {"role": "user", "content": f"In {name}: {message}"},
            {"role": "assistant", "content": text},
        ]
        for language, name in LANGUAGES.items()
        for message, text in texts[language].items()
        if len(message) <= 30
    ]
    write(folder / "chats.jsonl", ({"messages": chat} for chat in chats))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="Make the tutorial's corpus.")
    parser.add_argument("folder", type=Path)
    make_corpus(parser.parse_args().folder)
