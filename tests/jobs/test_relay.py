"""A piece that the driver shares out gives what one worker makes of it."""

import csv
import gzip
import io
import json
import lzma
import random

import pytest

import mmbpe
from mmbpe.cache.build.encoding_work import EncodeDocuments
from mmbpe.corpus.reading import reading
from mmbpe.jobs import run
from mmbpe.runtime.pool.pool import Pool
from mmbpe.store.word_counting import CountWords


@pytest.fixture
def relays(monkeypatch):
    """Whether each relay went through."""
    outcomes, relayed = [], run.relayed

    def noted(*arguments):
        done = relayed(*arguments)
        outcomes.append(done is not None)
        return done

    monkeypatch.setattr(run, "relayed", noted)
    monkeypatch.setattr(reading, "PIECE_BYTES", 1 << 16)
    for work in (EncodeDocuments, CountWords):
        monkeypatch.setattr(work, "part_bytes", 1 << 18)
    for module in ("cache.build.builder", "store.ingest"):
        monkeypatch.setattr(f"mmbpe.{module}._BYTES_WORTH_A_WORKER", 1)
    return outcomes


@pytest.fixture(scope="module")
def texts():
    chance = random.Random(0)
    words = ["".join(chance.choices("abcdé語", k=chance.randint(1, 7))) for _ in range(3000)]
    sizes = [*chance.choices(range(1, 300), k=900), 200_000]  # the last spans several parts
    chance.shuffle(sizes)
    return [" ".join(chance.choices(words, k=size)) for size in sizes]


@pytest.fixture(scope="module")
def tokenizer(texts, tmp_path_factory):
    store = mmbpe.ingest(texts=texts[:50], output=tmp_path_factory.mktemp("a") / "b", workers=1)
    return mmbpe.train(store, vocab_size=400, workers=1)


def written(path, texts):
    records = [{"text": text} for text in texts]
    if path.name == "a.jsonl.gz":  # with a bad record after every hundred
        lines = (json.dumps(each) + "\n{" * (n % 100 == 99) for n, each in enumerate(records))
        path.write_bytes(gzip.compress("\n".join(lines).encode(), 1))
    elif path.name == "a.csv.xz":
        csv.writer(table := io.StringIO()).writerows([["text"], *([text] for text in texts)])
        path.write_bytes(lzma.compress(table.getvalue().encode(), preset=0))
    else:
        path.write_text(json.dumps(records, indent=1))
    return path


@pytest.mark.filterwarnings("ignore::mmbpe.DataWarning")
@pytest.mark.parametrize("name", ["a.jsonl.gz", "a.csv.xz", "a.json"])
def test_the_cache_is_the_same_byte_for_byte(tmp_path, relays, texts, tokenizer, name):
    path, options = written(tmp_path / name, texts), {"compress": name == "a.json"}
    alone, shared = (
        mmbpe.encode(path, tokenizer, cache_dir=tmp_path / str(n), workers=n, **options)
        for n in (1, 2)
    )
    assert relays == [True]
    assert shared.path.name == alone.path.name
    assert [tokenizer.decode(ids[:-1]) for ids in shared] == texts
    one, two = ({f.name for f in (tmp_path / n).rglob("*.segment")} for n in "12")
    assert one == two != set()


@pytest.mark.filterwarnings("ignore::mmbpe.DataWarning")
@pytest.mark.parametrize("has_room", [True, False])
def test_the_counts_are_the_same(tmp_path, monkeypatch, relays, texts, has_room):
    if not has_room:
        monkeypatch.setattr(Pool, "spare_in_driver", 0)
    path = written(tmp_path / "a.jsonl.gz", texts)
    alone, shared = (mmbpe.ingest(path, tmp_path / str(n), workers=n) for n in (1, 2))
    assert relays == [has_room]
    assert (shared.documents, shared.words) == (len(texts), alone.words)
    assert shared.most_common() == alone.most_common()


def test_a_file_that_is_cut_short_leaves_no_cache(tmp_path, relays, texts, tokenizer):
    path = written(tmp_path / "a.jsonl.gz", texts)
    path.write_bytes(path.read_bytes()[:-1000])
    with pytest.raises(mmbpe.Error, match=r"a\.jsonl\.gz is truncated"):
        mmbpe.encode(path, tokenizer, cache_dir=tmp_path / "cache", workers=2)
    assert not list((tmp_path / "cache").rglob("*.segment"))
