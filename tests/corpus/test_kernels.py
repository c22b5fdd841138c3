"""The kernels that reading uses, against Python's own decoders."""

import itertools
import json
import random
import re
import warnings

from corpus_support import read, saved
from support import odd_text

from mmbpe.corpus.account import Account
from mmbpe.kernels.json_field import take_field, without_field
from mmbpe.kernels.json_layout import Abridger
from mmbpe.kernels.plain_text import find, is_utf8

EDGE_BYTES = bytes.fromhex("00 7f 80 8f 90 9f a0 bf c0 c1 c2 df e0 e1 ed ef f0 f1 f4 f5 f8 ff")
SCRAPS = [*(bytes([byte]) for byte in b'"\\{}[],: \t\r01-+.eEu\0\xff\xc3'), b"\\ud83d", b"\\ude00"]


def test_is_utf8_agrees_with_the_decoder_at_every_alignment():
    rng = random.Random(0)
    for sequence in itertools.product(EDGE_BYTES, repeat=4):
        data = b"a" * rng.randrange(17) + bytes(sequence) + b"a" * rng.randrange(3)
        assert is_utf8(data) == (data.decode(errors="ignore").encode() == data), data
    assert is_utf8(b"")


def test_find_agrees_with_bytes_near_and_far():
    rng = random.Random(1)
    for _ in range(3000):
        wanted = bytes(rng.choices(b"<|a\n", k=rng.randint(1, 5)))
        scraps = [wanted, wanted[1:], wanted[:-1], b"|", *(b"-" * n for n in (1, 500, 509, 2000))]
        data = b"".join(rng.choices(scraps, k=rng.randrange(12)))
        at = rng.randint(0, len(data))
        assert find(data, at, wanted) == data.find(wanted, at), (data, at, wanted)


def random_value(rng, depth=0):
    kind = rng.randrange(5 if depth < 3 else 3)
    if kind < 2:
        return odd_text(rng, 8) + rng.choice(["", "\\", "\b\f", "\ud800", "\udc00"])
    if kind == 2:
        return rng.choice([0, -12, 1.5e-7, 1e30, True, False, None, float("nan"), float("-inf")])
    values = [random_value(rng, depth + 1) for _ in range(rng.randrange(4))]
    return values if kind == 3 else dict(zip(["text", "é", "n"], values, strict=False))


def random_line(rng):
    names = rng.choices(['"text"', '"text"', '"a"', '"tex"', '"t\\u0065xt"'], k=rng.randint(1, 3))
    values = (json.dumps(random_value(rng), ensure_ascii=rng.random() < 0.5) for _ in names)
    line = ("{" + ",".join(map(": ".join, zip(names, values, strict=True))) + "}").encode(
        errors="backslashreplace"
    )
    for _ in range(rng.choice([0, 0, 1, 2])):
        at = rng.randrange(len(line) + 1)
        line = line[:at] + rng.choice([b"", *SCRAPS]) + line[at + rng.randrange(2) :]
    return line + b"\n"


def text_by_json(line):
    try:
        text = json.loads(line.decode(errors="replace"))["text"]
        return re.sub("[\ud800-\udfff]", "\ufffd", text)
    except (ValueError, KeyError, TypeError):
        return None


def test_both_paths_agree_with_json_on_mangled_lines(tmp_path, monkeypatch):
    rng = random.Random(1)
    lines = [b'{"text": ""}\n', *(random_line(rng) for _ in range(10_000))]
    expected = [text for text in map(text_by_json, lines) if text is not None]
    assert sum(take_field(line, 0, b"text")[3] for line in lines) > len(expected) // 3
    path = saved(tmp_path / "a.jsonl", b"".join(lines))
    all_statistics = [Account(), Account()]
    for account in all_statistics:
        with warnings.catch_warnings(action="ignore"):
            assert read(path, account=account, on_error="skip") == expected
        monkeypatch.setattr(
            "mmbpe.corpus.formats.json.take_field", lambda _, at, key: (b"", bytes(4), at, 0)
        )
        assert account.skipped == len(lines) - len(expected)
    assert all_statistics[0].replaced == all_statistics[1].replaced > 0


def test_a_record_without_its_text_keeps_its_other_fields():
    rng = random.Random(3)
    lines = [b" " + random_line(rng) + b"\r\n" for _ in range(2000)]
    lines = [line for line in lines if take_field(line, 0, b"text")[2] == len(line)]
    assert len(lines) > 100
    rests = without_field(data := b"".join(lines), 0, len(data), b"text")
    for line, rest in zip(lines, rests, strict=True):
        whole, emptied = (json.loads(each.decode(errors="replace")) for each in (line, rest))
        assert repr(emptied) == repr(whole | {"text": ""})


def test_an_abridged_line_is_still_json():
    rng = random.Random(2)
    for _ in range(2000):
        text = odd_text(rng, 40) + "\\"
        abridged = Abridger(10).feed(json.dumps({"a": text, "b": 1}).encode())
        record = json.loads(abridged)
        assert len(abridged) < 35
        assert record["b"] == 1
        assert text.startswith(record["a"][:-1])
