"""A restart does not do again what the stopped run had done."""

import pytest
from faults import flip_a_byte
from support import real_texts

import mmbpe
from mmbpe.training.bpe import checkpoint, rounds
from mmbpe.training.bpe.checkpoint import CHECKPOINT, Learned
from mmbpe.training.bpe.rounds import Rounds
from mmbpe.training.mix import WeightedChunk


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    return mmbpe.ingest(texts=real_texts(8), output=tmp_path_factory.mktemp("restart") / "store")


@pytest.fixture(scope="module")
def calm(store):
    return mmbpe.train(store, vocab_size=1500).fingerprint


@pytest.fixture
def train(store, tmp_path):
    return lambda **options: mmbpe.train(store, vocab_size=1500, work_dir=tmp_path, **options)


@pytest.fixture
def stop(train, tmp_path, monkeypatch):
    """Stops a run after some merges, and gives its work folder."""

    def after(merges, **options):
        note = Rounds._note_merges

        def until_then(self, keys, counts):
            if len(self.learned) + len(keys) > merges:
                raise KeyboardInterrupt
            note(self, keys, counts)

        with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
            patch.setattr(Rounds, "_note_merges", until_then)
            train(**options)
        return next(tmp_path.glob(".mmbpe-train-*/checkpoint.json")).parent

    return after


def test_the_store_is_not_read_again(stop, train, calm, monkeypatch):
    stop(300, hot_pairs=100)
    monkeypatch.delattr(WeightedChunk, "read")
    assert train().fingerprint == calm


def test_a_long_round_is_saved_on_its_way(stop, train, calm, monkeypatch):
    monkeypatch.setattr(checkpoint, "_LEAST_SECONDS_BETWEEN_SAVES", 0)
    monkeypatch.setattr(checkpoint, "_WORK_PER_SAVE", 0)
    assert 750 < len(Learned.load(stop(1000) / "checkpoint.json")) <= 1000
    assert train().fingerprint == calm


def test_the_rounds_go_on_as_they_would_have(stop, train, monkeypatch):
    monkeypatch.setattr(rounds, "_LEAST_SYMBOLS_WORTH_A_ROUND", 6000)
    monkeypatch.setattr(checkpoint, "_LEAST_SECONDS_BETWEEN_SAVES", 1000)
    plans, plan = [], Rounds._plan
    monkeypatch.setattr(Rounds, "_plan", lambda *given: plans.append(plan(*given)) or plans[-1])
    train()
    whole = plans[:]
    stop(600)
    plans.clear()
    train()
    assert len(plans) < len(whole)
    assert plans == whole[-len(plans) :]


@pytest.mark.parametrize("harm", ["flip", "cut", "empty", "as released", "no checkpoint"])
def test_words_that_cannot_be_trusted_are_made_again(stop, train, calm, harm):
    folder = stop(300, hot_pairs=100)
    words, saved = next((folder / "words").iterdir()), folder / "checkpoint.json"
    if harm == "flip":
        flip_a_byte(words)
    elif harm == "as released":
        CHECKPOINT.write(saved, {"merges": CHECKPOINT.read(saved)["merges"]})
        words.unlink()
    elif harm == "no checkpoint":
        saved.unlink()
    else:
        words.write_bytes(words.read_bytes()[:-32] if harm == "cut" else b"")
    assert train().fingerprint == calm
