"""Tokenizer files are read and written a slice at a time, with the same result as whole."""

import json
import random
import tracemalloc

import pytest
from support import odd_text

import mmbpe
from mmbpe.pretokenize.rules import SplitRules
from mmbpe.tokenizer import model as model_module
from mmbpe.tokenizer.encoder import encoder_memory
from mmbpe.tokenizer.formats import json_stream
from mmbpe.tokenizer.model import Model

LIKE_SYNTAX = ['"', ",", '", "', '"], ["', '1, "', "]", "}", "\\", '":', "1", " "]


def streamed(path):
    with json_stream.json_stream(path) as stream:
        document = {}
        for key in stream.keys():  # noqa: SIM118
            if stream.peek() == "{":
                document[key] = {k: v for part in stream.slices() for k, v in part.items()}
            elif stream.peek() == "[":
                document[key] = [member for part in stream.slices() for member in part]
            else:
                document[key] = stream.value()
        return document


@pytest.mark.parametrize("window", [1, 16, 200, 1 << 17])
def test_a_stream_agrees_with_json_on_sound_and_damaged_files(tmp_path, monkeypatch, window):
    monkeypatch.setattr(json_stream, "_WINDOW", window)
    rng, path = random.Random(window), tmp_path / "a.json"

    def name():
        return "".join(rng.choices([*LIKE_SYNTAX, odd_text(rng, 2)], k=rng.randint(0, 3)))

    for trial in range(300):
        size = rng.choice([0, 1, 20])
        document = {
            "vocab": {name(): rng.randrange(10**5) for _ in range(size)},
            "number": 1.5e300,
            "pairs": [[name(), name()] for _ in range(size)],
            "lines": [name() for _ in range(size)],
        }
        text = json.dumps(document, indent=rng.choice([None, 1]), ensure_ascii=rng.random() < 0.5)
        if trial % 2:
            at = rng.randrange(1, len(text))
            text = text[:at] + rng.choice(["", text[at + 1 :], "," + text[at:]])
        path.write_bytes(text.encode(rng.choice(["utf-8", "utf-8-sig", "utf-16"])))
        try:
            expected = json.loads(text)
        except json.JSONDecodeError as error:
            with pytest.raises(json.JSONDecodeError) as found:
                streamed(path)
            assert found.value.lineno == error.lineno
        else:
            assert streamed(path) == expected


def tokenizer_of(pairs):
    start = Model.initial(SplitRules.from_pattern("gpt2", ["<|endoftext|>"]), "byte")
    return mmbpe.Tokenizer(start.with_merges(pairs))


def test_slices_and_the_order_of_fields_change_nothing(tmp_path, monkeypatch):
    pairs = [(left, right) for left in range(1, 20) for right in range(1, 70)]
    tokenizer_of(pairs).save(tmp_path / "whole")
    monkeypatch.setattr(model_module, "_CHARACTERS_IN_A_SLICE", 100)
    tokenizer_of(pairs).save(tmp_path / "sliced")
    for path in (tmp_path / "whole").iterdir():
        assert path.read_bytes() == (tmp_path / "sliced" / path.name).read_bytes()
    text = (tmp_path / "sliced/tokenizer.json").read_text(encoding="utf-8")
    assert text == json.dumps(json.loads(text), ensure_ascii=False, indent=2) + "\n"
    (tmp_path / "sorted.json").write_text(json.dumps(json.loads(text), sort_keys=True))
    loaded = mmbpe.Tokenizer.load(tmp_path / "sorted.json")
    assert loaded.fingerprint == tokenizer_of(pairs).fingerprint


@pytest.mark.parametrize(
    "pairs",
    [
        [(left, right) for left in range(1, 257) for right in range(1, 257)],
        [(256, 256), *((257 + merge, 1) for merge in range(2500))],
    ],
    ids=["many", "long"],
)
def test_saving_and_loading_take_no_more_than_is_set_aside(tmp_path, pairs):
    tracemalloc.start()
    try:
        tokenizer_of(pairs).save(tmp_path)
        loaded = mmbpe.Tokenizer.load(tmp_path)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < encoder_memory(loaded._model)
