"""A regex that backtracks without end is refused, and no other is."""

import itertools
import random
import time
from types import SimpleNamespace

import pytest
import tokenizers
from pretokenize.regexes import our_words, their_words

import mmbpe
from mmbpe.pretokenize.regex import backtracking
from mmbpe.pretokenize.regex.pattern import compiled

ENDLESS = "(a|aa)+(?=bc)"
REFUSAL = r"\(\?=bc\).* backtracks too much on the text from 'a+"


@pytest.fixture
def impatient(monkeypatch):
    monkeypatch.setattr(backtracking, "_GRACE", 0.05)
    monkeypatch.setattr(backtracking, "_SECONDS_BETWEEN_CHECKS", 0.005)
    monkeypatch.setattr(backtracking, "_SECONDS_A_TURN", 0.01)


@pytest.mark.filterwarnings("ignore::mmbpe.DataWarning")
def test_ingest_names_the_regex_and_the_text(tmp_path, impatient):
    texts = ["é fine " * 1000 + "a" * 60]
    with pytest.raises(mmbpe.Error, match=REFUSAL):
        mmbpe.ingest(texts=texts, output=tmp_path / "store", pattern=f"{ENDLESS}|.", workers=1)


@pytest.mark.filterwarnings("ignore::mmbpe.DataWarning")
@pytest.mark.parametrize("use", ["split", "replace"])
def test_a_loaded_tokenizer_refuses_and_still_works(tmp_path, impatient, use):
    steps = tokenizers.pre_tokenizers
    vocabulary = {character: n for n, character in enumerate(sorted(steps.ByteLevel.alphabet()))}
    theirs = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, []))
    pattern = tokenizers.Regex(f"{ENDLESS}|." if use == "split" else ".")
    to_bytes = steps.ByteLevel(add_prefix_space=False, use_regex=False)
    theirs.pre_tokenizer = steps.Sequence([steps.Split(pattern, "isolated"), to_bytes])
    theirs.decoder = tokenizers.decoders.ByteLevel()
    if use == "replace":
        theirs.normalizer = tokenizers.normalizers.Replace(tokenizers.Regex(ENDLESS), "x")
    theirs.save(str(tmp_path / "tokenizer.json"))
    ours = mmbpe.Tokenizer.load(tmp_path / "tokenizer.json")
    with pytest.raises(mmbpe.Error, match=REFUSAL):
        ours.encode("a" * 60)
    with pytest.raises(mmbpe.Error, match=REFUSAL):  # each is quick, and together they are not
        ours.encode_batch(["a" * 18] * 20_000)
    assert list(ours.encode("aaabc a")) == theirs.encode("aaabc a").ids


@pytest.mark.parametrize("pattern", [r"(\w)\1+|\s", r"(?<=ab)c*", r"x(?=yz)", r".+(?=xy)"])
def test_being_stopped_at_any_point_changes_nothing(monkeypatch, pattern):
    """As on Windows after a suspension, or beside busy threads: timeouts come without work."""
    rng = random.Random(0)

    class Stopping:
        def __init__(self, real):
            self.pattern, self._real = real.pattern, real

        def finditer(self, *arguments, timeout):
            yield from itertools.islice(self._real.finditer(*arguments), rng.randrange(3))
            raise TimeoutError

    engine = compiled(pattern).backtracker
    monkeypatch.setattr(engine, "_regex", Stopping(engine._regex))
    hours = itertools.count(step=3600)
    clocks = SimpleNamespace(monotonic=hours.__next__, thread_time=time.thread_time)
    monkeypatch.setattr(backtracking, "time", clocks)
    parts = ["ab", "c", " ", "xyz", "éé", "-" * 255, "-" * 600]
    texts = ["".join(rng.choices(parts, k=12)) + "xy" for _ in range(30)]
    assert our_words(pattern, texts) == their_words(pattern, texts)


def test_a_long_gap_or_match_is_no_stall(impatient):
    text = "ab " * 700_000
    assert compiled(r"(\w)\1(?=\W)").backtracker.replacing("!")(text + "cc.") == text + "!."
    assert compiled(r"(?:\w+ )++").backtracker.replacing("!")(text + "cc.") == "!cc."


def test_a_slow_machine_gets_more_time(monkeypatch):
    def is_refused(slowness):
        seconds = itertools.count()
        clocks = SimpleNamespace(monotonic=itertools.count().__next__, thread_time=seconds.__next__)
        monkeypatch.setattr(backtracking, "time", clocks)
        monkeypatch.setattr(backtracking, "_slowness", lambda: slowness)
        work = backtracking.WorkAllowance()
        return any(work.is_spent(0) for _ in range(10))

    assert is_refused(1) and not is_refused(20)
