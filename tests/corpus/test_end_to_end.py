"""Ingest and encode on top of the reading layer."""

import json
import random
from collections import Counter

import pytest
from corpus_support import FORMS, as_parquet, saved, shrink, write_form
from support import odd_texts, peak_memory, real_texts, run_cli
from tokenizers import Tokenizer, pre_tokenizers

import mmbpe
from mmbpe.runtime.sizes import MIB

DOCUMENTS = [real_texts()[0][:6000], "", *odd_texts(6, 60), "last"]


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    """A tokenizer, and the store that it came from."""
    folder = tmp_path_factory.mktemp("trained")
    store = mmbpe.ingest(texts=DOCUMENTS, output=folder / "store", pattern="gpt2")
    mmbpe.train(store, vocab_size=400, work_dir=folder / "work").save(folder / "tokenizer")
    return folder / "tokenizer", folder / "store"


def test_every_form_gives_the_counts_and_ids_of_hugging_face(tmp_path, monkeypatch, trained):
    shrink(monkeypatch, block=512, piece=2000)
    for name in FORMS:
        write_form(tmp_path / "data", name, DOCUMENTS)
    mmbpe.ingest(tmp_path / "data", tmp_path / "store", pattern="gpt2", workers=1)
    run_cli("export", tmp_path / "store", "--format", "json", "-o", tmp_path / "counts.json")
    split = pre_tokenizers.ByteLevel(add_prefix_space=False).pre_tokenize_str
    words = Counter(text[start:end] for text in DOCUMENTS for _, (start, end) in split(text))
    expected = {word: count * len(FORMS) for word, count in words.items()}
    assert json.loads((tmp_path / "counts.json").read_bytes()) == expected

    cache = mmbpe.encode(tmp_path / "data", trained[0], add_eos=False, workers=1)
    oracle = Tokenizer.from_file(str(trained[0] / "tokenizer.json"))
    ids = [oracle.encode(text).ids for text in DOCUMENTS]
    assert [cache[index].tolist() for index in range(len(cache))] == ids * len(FORMS)


def test_exported_counts_read_back(tmp_path, trained):
    run_cli("export", trained[1], "--format", "json", "-o", tmp_path / "a.json")
    again = mmbpe.ingest(tmp_path / "a.json", tmp_path / "store", format="counts", pattern="gpt2")
    first = mmbpe.Store.open(trained[1])
    assert (again.words, again.distinct_words) == (first.words, first.distinct_words)


def test_a_row_group_larger_than_the_budget_stays_within_it(tmp_path):
    import pyarrow as pa

    rng, source = random.Random(0), "".join(real_texts())
    texts = pa.array(source[at : at + 1000] for at in rng.choices(range(500_000), k=1000))
    table = pa.table({"text": pa.chunked_array([texts] * 290)})
    path = saved(tmp_path / "a.parquet", as_parquet(table, use_dictionary=False))
    peak = peak_memory("ingest", path, "-o", tmp_path / "store", "--memory", "256M", "-q")
    assert peak < 256 * MIB < table.nbytes
    assert mmbpe.Store.open(tmp_path / "store").documents == len(table)
