"""A piece that the driver shares out gives what one worker makes of it."""

import csv
import gzip
import io
import json
import lzma
import random
import tarfile
import zipfile

import pytest
from chat.chats import template, turns
from corpus_support import FORMS, as_jsonl, as_parquet, saved
from stores import files_in

import mmbpe
from mmbpe.cache.build.chat_work import EncodeChats
from mmbpe.cache.build.encoding_work import EncodeDocuments
from mmbpe.corpus.formats import format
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
    monkeypatch.setattr(format, "PIECE_BYTES", 1 << 16)
    for work in (EncodeDocuments, EncodeChats, CountWords):
        monkeypatch.setattr(work, "part_bytes", 1 << 18)
    for module in ("cache.build.find", "store.ingest"):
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
    elif path.name == "a.zip":
        with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive:
            archive.writestr("a.jsonl", as_jsonl(records))
    elif path.name == "a.tgz":
        with tarfile.open(path, "w:gz", compresslevel=1) as archive:
            archive.add(saved(path.with_name("a.jsonl"), as_jsonl(records)), "a.jsonl")
    elif path.name == "a.json":
        path.write_text(json.dumps(records, indent=1))
    else:
        saved(path, FORMS[path.name](records))
    return path


@pytest.mark.filterwarnings("ignore::mmbpe.DataWarning")
@pytest.mark.parametrize(
    "name", ["a.jsonl.gz", "a.csv.xz", "a.json", "a.zip", "a.tgz", "b.arrow.zst", "b.parquet.gz"]
)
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


def chunks_in(folder):
    return {name: data for name, data in files_in(folder).items() if name.endswith(".npy.zst")}


def test_the_stores_of_groups_are_the_same(tmp_path, relays, texts):
    records = [{"lang": f"l{n // 100 + n % 2}", "text": text} for n, text in enumerate(texts)]
    path = saved(tmp_path / "a.jsonl.gz", gzip.compress(as_jsonl(records), 1))
    alone, shared = (
        {
            value: (store.documents, store.bytes)
            for value, store in mmbpe.ingest(
                path, tmp_path / str(n), workers=n, group_by="lang"
            ).items()
        }
        for n in (1, 2)
    )
    assert relays == [True]
    assert shared == alone
    assert chunks_in(tmp_path / "2") == chunks_in(tmp_path / "1") != {}


def test_imported_counts_are_the_same(tmp_path, relays):
    lines = "".join(f"w{n % 30_000}\t{n + 1}\n" for n in range(60_000))
    path = saved(tmp_path / "a.tsv.gz", gzip.compress(lines.encode(), 1))
    for n in (1, 2):
        store = mmbpe.ingest(path, tmp_path / str(n), workers=n, format="counts")
        assert store.words == 60_000 * 60_001 // 2
    assert relays == [True]
    assert chunks_in(tmp_path / "2") == chunks_in(tmp_path / "1") != {}


def test_an_outsize_row_group_beside_another(tmp_path, relays, texts):
    records = [{"turns": [text]} for text in [*texts, "the last"]]
    path = saved(tmp_path / "a.parquet", as_parquet(records, row_group_size=len(texts)))
    for n in (1, 2):
        mmbpe.ingest(path, tmp_path / str(n), workers=n, column="turns[]")
    assert relays == [True]
    assert chunks_in(tmp_path / "2") == chunks_in(tmp_path / "1") != {}


@pytest.fixture
def encode_chats(tmp_path, texts, tokenizer):
    """Encodes 900 conversations, of which some are replaced, by their line's number."""
    source = saved(tmp_path / "template.jinja", template("qwen2"))

    def encode(workers, replaced, **options):
        lines = (
            replaced.get(number) or json.dumps({"messages": turns(text[:900], text[-900:])})
            for number, text in enumerate(texts[:900], 1)
        )
        path = saved(tmp_path / "a.jsonl.gz", gzip.compress("\n".join(lines).encode(), 1, mtime=0))
        options |= {"cache_dir": tmp_path / str(workers), "workers": workers}
        return mmbpe.encode(path, tokenizer, chat=True, chat_template=source, **options)

    return encode


def test_a_cache_of_chats_is_the_same_byte_for_byte(tmp_path, relays, encode_chats):
    unanswered, half_a_pair = (
        json.dumps({"messages": turns(*said)}) for said in (["a"], "a\ud800")
    )
    replaced = {3: unanswered, 400: "{", 401: unanswered, 700: half_a_pair, 899: "[]"}
    caches, warnings = [], []
    for workers in (1, 2):
        with pytest.warns(mmbpe.DataWarning) as caught:
            caches.append(encode_chats(workers, replaced))
        warnings.append([str(each.message) for each in caught])
    assert relays == [True]
    assert len(caches[1]) == 896
    assert warnings[0] == warnings[1]
    assert all(text in "".join(warnings[1]) for text in ("line 401:", "line 899:", "Replaced 1"))
    assert files_in(caches[1].path) == files_in(caches[0].path)
    one, two = ([f.read_bytes() for f in (tmp_path / n).rglob("*.segment")] for n in "12")
    assert one == two != []


@pytest.mark.filterwarnings("ignore::mmbpe.DataWarning")
def test_the_first_bad_chat_is_the_one_that_stops_the_job(relays, encode_chats):
    """It comes late in the first part, and the other worker meets one at once."""
    with pytest.raises(mmbpe.Error, match=r"a\.jsonl\.gz, line 150:"):
        encode_chats(
            2, dict.fromkeys(range(150, 900), json.dumps({"a": "b" * 2000})), on_error="fail"
        )


def test_a_file_that_is_cut_short_leaves_no_cache(tmp_path, relays, texts, tokenizer):
    path = written(tmp_path / "a.jsonl.gz", texts)
    path.write_bytes(path.read_bytes()[:-1000])
    with pytest.raises(mmbpe.Error, match=r"a\.jsonl\.gz is truncated"):
        mmbpe.encode(path, tokenizer, cache_dir=tmp_path / "cache", workers=2)
    assert not list((tmp_path / "cache").rglob("*.segment"))
