"""`encode --keep`, `cache.column` and `info --by`, against the records that were written."""

import csv
import datetime
import decimal
import gzip
import io
import json
import random
import subprocess
import sys
import tarfile
from collections import Counter

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from cache.caches import files_in
from click.testing import CliRunner

import mmbpe
from mmbpe.cache.build import column_work
from mmbpe.cache.build.encoding_work import EncodeDocuments
from mmbpe.cache.columns import column_chunks, read_column, reader_of, stored, summary
from mmbpe.cache.export.token_files import export_cache
from mmbpe.cache.info import describe_cache, verify_cache
from mmbpe.cache.prune import prune
from mmbpe.cache.view import holding, view_path, write_view
from mmbpe.cli import commands
from mmbpe.corpus import plan
from mmbpe.corpus.formats import format as contract
from mmbpe.corpus.formats import parquet

KEEP = ["n", "score", "lang", "good"]
TEMPLATE = (
    "{% for m in messages %}{{ m.role }}: {% if m.role == 'assistant' %}{% generation %}"
    "{{ m.content }}<|endoftext|>{% endgeneration %}"
    "{% else %}{{ m.content }}\n{% endif %}{% endfor %}"
)


def make_rows(count=400, nulls=True):
    """A text begins with its row's number, so the ids tell which values belong to it."""
    rng = random.Random(5)
    return [
        {
            "text": None
            if nulls and n % 97 == 5
            else f"{n} {rng.randbytes(rng.randrange(40)).hex()}",
            "n": n,
            "score": None if n < 30 else n % 5 if n < count // 2 else rng.random(),
            "lang": rng.choice(["de", "NA", "日本", None]),
            "good": rng.choice([True, False, None]),
        }
        for n in range(count)
    ]


def as_lines(rows):
    return "".join(json.dumps(row) + "\n" for row in rows).encode()


def write(path, rows):
    name = path.name
    if ".jsonl" in name:
        path.write_bytes(gzip.compress(as_lines(rows)) if name.endswith("gz") else as_lines(rows))
    elif name.endswith(".json"):
        path.write_text(json.dumps(rows, indent=1))
    elif name.endswith(".csv"):
        with path.open("w", newline="", encoding="utf-8") as file:
            writer = csv.DictWriter(file, rows[0])
            writer.writeheader()
            writer.writerows(row for row in rows if row["text"])
    elif name.endswith(".parquet"):  # one large row group is divided by its pages
        groups = 10_000 if name.startswith("pages") else 50
        small = {"data_page_size": 500, "write_batch_size": 7, "use_dictionary": False}
        pq.write_table(pa.Table.from_pylist(rows), path, row_group_size=groups, **small)
    elif name.endswith(".arrow"):
        with pa.ipc.new_file(path, (table := pa.Table.from_pylist(rows)).schema) as file:
            file.write_table(table, 40)
    else:
        with tarfile.open(path, "w") as tar:
            for at in range(0, len(rows), 50):
                member = tarfile.TarInfo(f"part{at:04}.jsonl")
                member.size = len(data := as_lines(rows[at : at + 50]))
                tar.addfile(member, io.BytesIO(data))
    return path


def assert_aligned(cache, tokenizer, rows, keep=KEEP):
    texts = (tokenizer.decode(ids[:12]).removeprefix("user: ") for ids in cache)
    numbers = [int(text.split(" ")[0]) for text in texts]
    assert numbers
    for name in keep:
        assert cache.column(name).to_pylist() == [rows[n][name] for n in numbers]


def view_of(caches, numbers):
    path = view_path(caches, identity := random.Random(str(numbers)).randbytes(16).hex())
    with holding(caches, path, identity) as scratch:
        return write_view(caches, [pa.array(numbers).to_numpy()], identity, {}, path, scratch)


@pytest.fixture(autouse=True)
def small_parts(monkeypatch):
    monkeypatch.setattr(contract, "PIECE_BYTES", 4000)
    monkeypatch.setattr(plan, "_TASK_WITH_NO_TOTAL", 20_000)
    monkeypatch.setattr(stored, "_BLOCK_DOCUMENTS", 64)


@pytest.fixture
def forbid_tokenizing(monkeypatch):
    return lambda: monkeypatch.delattr(EncodeDocuments, "_encode")


@pytest.mark.filterwarnings("ignore:Skipped")
@pytest.mark.parametrize(
    "name",
    ["a.jsonl", "a.jsonl.gz", "a.json", "a.csv", "a.parquet", "pages.parquet", "a.arrow", "a.tar"],
)
def test_values_lie_beside_their_documents(name, encode, tokenizer, tmp_path):
    path = write(tmp_path / name, rows := make_rows())
    for options in (
        {},
        {"where": "lang != 'de' and n > 70", "max_docs": 120},
        {"sample": 0.5, "shard": "1/3"},
        {"max_bytes": 5000, "max_doc_chars": 30},
    ):
        assert_aligned(cache := encode([path], keep=KEEP, **options), tokenizer, rows)
        assert encode([path], **options).path == cache.path
    assert describe_cache(encode([path]))["columns"] == dict(
        zip(KEEP, ["int64", "float64", "string", "bool"], strict=True)
    )


@pytest.mark.parametrize("name", ["a.parquet", "pages.parquet"])
def test_a_later_column_reads_no_text(
    name, encode, tokenizer, tmp_path, monkeypatch, forbid_tokenizing
):
    path = write(tmp_path / name, rows := make_rows(nulls=False))
    first = encode([path], keep="lang")
    forbid_tokenizing()
    leaves, read = set(), parquet._Table.rows

    def watched(table, group, wanted, pages):
        leaves.update(wanted if table._context.kept else ())
        return read(table, group, wanted, pages)

    monkeypatch.setattr(parquet._Table, "rows", watched)
    assert encode([path], keep=["lang", "score"]).path == first.path
    assert leaves == {2}
    assert_aligned(first, tokenizer, rows, ["lang", "score"])


@pytest.mark.filterwarnings("ignore:Skipped")
@pytest.mark.parametrize("kind", ["dicts", "table", "jsonl", "csv", "tar"])
def test_streams_keep_their_names(kind, encode, tokenizer, tmp_path, monkeypatch):
    rows = make_rows()
    rows[40]["text"] += " a long one, which is cut across pieces" * 15_000

    def run(**options):
        if kind in ("dicts", "table"):
            texts = iter(rows) if kind == "dicts" else pa.Table.from_pylist(rows)
            return encode(texts=texts, where="n != 7", **options)
        with write(tmp_path / f"a.{kind}", rows).open() as file:
            monkeypatch.setattr(sys, "stdin", file)
            return encode(
                ["-"], **({} if kind == "tar" else {"format": kind, "where": "n != 7"}), **options
            )

    assert_aligned(first := run(keep=["n", "lang"]), tokenizer, rows, ["n", "lang"])
    assert run().path == run(keep=KEEP).path == first.path
    assert_aligned(first, tokenizer, rows)


def test_equal_text_with_other_values_changes_no_column(encode, tmp_path):
    old, new = ([{"text": "a", "score": score}] for score in (1, 2))
    caches = [encode(texts=rows, keep="score") for rows in (old, new, old, new)]
    assert [cache.column("score").to_pylist() for cache in caches] == [[1], [2], [1], [2]]
    assert len({cache.path for cache in caches}) == 2
    # Here the bytes of the column lie past those that name the cache, and the footer is the same.
    rows = [{"text": f"{n} " * 30, "n": n} for n in range(400)]
    for _ in range(2):
        path = write(tmp_path / "a.parquet", rows)
        cache = encode([path], max_docs=10, keep="n")
        assert cache.column("n").to_pylist() == [row["n"] for row in rows[:10]]
        rows[2]["n"], rows[3]["n"] = 3, 2


@pytest.mark.filterwarnings("ignore:Skipped")
@pytest.mark.parametrize("name", ["a.jsonl", "a.parquet", None])
def test_bad_chats_shift_no_value(name, encode, tokenizer, tmp_path, forbid_tokenizing):
    rows = make_rows(150, nulls=False)
    for row in rows:
        turns = [
            {"role": "user", "content": row.pop("text")},
            {"role": "assistant", "content": "A"},
        ]
        row["messages"] = [] if row["n"] % 11 == 3 or 40 < row["n"] < 110 else turns
    (template := tmp_path / "chat.jinja").write_text(TEMPLATE)
    source = {"inputs": [write(tmp_path / name, rows)]} if name else {"texts": rows}
    if name == "a.jsonl":
        source["inputs"][0].write_bytes(as_lines(rows[:9]) + b"{broken\n" + as_lines(rows[9:]))
    options = {"chat": True, "chat_template": template, "on_error": "skip", "max_docs": 140}
    cache = encode(**source, **options, keep="n")
    forbid_tokenizing()
    assert encode(**source, **options, keep=KEEP).path == cache.path
    assert 50 < len(cache) < 80
    assert_aligned(cache, tokenizer, rows)


def test_a_type_changes_no_value(encode, tmp_path):
    day, f32 = datetime.datetime(2024, 1, 2, 3, 4), pa.array([0.1, None], pa.float32())
    given = {  # the values, and what comes back
        "hash": ([2**64 - 1, 0], "uint64", None),
        "huge": ([2**70, -1], "large_string", [str(2**70), "-1"]),
        "inexact": ([2**53 + 1, 0.5], "large_string", [str(2**53 + 1), "0.5"]),
        "mixed": ([True, "x\ud800"], "large_string", ["true", "x\ufffd"]),
        "nan": ([float("nan"), 1], "int64", [None, 1]),
        "none": ([None, None], "null", None),
        "tags": ([["a", None], []], "list<item: large_string>", None),
        "meta": ([{"a": [1]}, {}], "large_string", ['{"a":[1]}', "{}"]),
        "when": ([day, None], "large_string", [day.isoformat(), None]),
        "id": ([decimal.Decimal(2**60 + 1), 1], "int64", [2**60 + 1, 1]),
        "../a b/": ([1, 2.5], "double", None),
    }
    rows = [{"text": "a"} | {name: it[0][at] for name, it in given.items()} for at in (0, 1)]
    cache = encode(texts=rows, keep=[*given, "meta.a"])
    for name, (values, kind, expected) in given.items():
        assert (str(cache.column(name).type), cache.column(name).to_pylist()) == (
            kind,
            expected or values,
        )
    lines = write(tmp_path / "a.jsonl", [{"text": "a\n", "meta": {"a": 1}}, {"text": "b"}])
    for name, values in (("meta.a", [1, None]), ("Text", ["a\n", "b"])):
        assert encode([lines], keep=name).column(name).to_pylist() == values
    assert cache.column("meta.a").to_pylist() == [[1], None]
    meta = pa.StructArray.from_arrays([f32], ["p"])
    pq.write_table(pa.table({"text": ["a", "b"], "meta": meta}), tmp_path / "a.parquet")
    assert encode([tmp_path / "a.parquet"], keep="meta.p").column("meta.p").equals(f32)
    (path := tmp_path / "a.csv").write_text("text,zip,Tel,n,x\na,007,+49,NA,1e3\nb,12,1, 3,\n")
    cache = encode([path], keep=["zip", "tel", "n", "x"])
    found = [cache.column(name).to_pylist() for name in ("zip", "tel", "n", "x")]
    assert found == [["007", "12"], ["+49", "1"], [None, 3], [1000.0, None]]


def test_what_cannot_be_kept_is_refused_before_tokenizing(
    encode, tmp_path, root, monkeypatch, forbid_tokenizing
):
    forbid_tokenizing()
    rows = make_rows(nulls=False)
    (tmp_path / "a.txt").write_text("Hello")
    with pytest.raises(mmbpe.Error, match=r"a\.txt holds plain text"):
        encode([tmp_path / "a.txt"], keep="n")
    for name in ("a.jsonl", "a.parquet", "a.csv"):
        with pytest.raises(mmbpe.Error, match='No document has a column "scor"'):
            encode([write(tmp_path / name, rows)], keep=["n", "scor"])
    for value, message in ((b"\xff", "not text"), ("x" * (2**20 + 1), "limit")):
        with pytest.raises(mmbpe.Error, match=message):
            encode(texts=[{"text": "a", "x": value}], keep="x")
    with pytest.raises(mmbpe.Error, match="needs the name"):
        encode(texts=rows, keep=[""])
    monkeypatch.setattr(column_work, "_DOCUMENTS_TO_SHOW_A_COLUMN", 10)
    with pytest.raises(mmbpe.Error, match="None of the first 10 documents"):
        encode([tmp_path / "a.jsonl"], keep="scor")
    prune(root)
    assert [name for name in files_in(root) if not name.endswith("lock")] == []


def test_a_stopped_pass_resumes(encode, tokenizer, tmp_path, root, monkeypatch):
    path = write(tmp_path / "a.jsonl", rows := make_rows(nulls=False))
    encode([path])
    begun, work = [], column_work.ReadColumns.__call__

    def stopping(self, task):
        begun.append(task[0])
        if begun == [0, 1, 2]:
            raise KeyboardInterrupt
        return work(self, task)

    monkeypatch.setattr(column_work.ReadColumns, "__call__", stopping)
    with pytest.raises(KeyboardInterrupt):
        encode([path], keep=KEEP)
    damaged = min(root.rglob("*.part"))
    damaged.write_bytes(damaged.read_bytes().replace(b"0", b"1"))
    assert_aligned(encode([path], keep=KEEP), tokenizer, rows)
    assert (begun.count(0) + begun.count(1), begun.count(2)) == (3, 2)
    assert not [*root.rglob("*.part")]


def test_damage_is_named_and_mended_and_prune_leaves_nothing(encode, tokenizer, tmp_path, root):
    path = write(tmp_path / "a.jsonl", rows := make_rows(nulls=False))
    cache = encode([path], keep="n")
    (file,) = cache.path.glob("*.column")
    data = file.read_bytes()
    assert pa.ipc.open_stream(data).read_all()["value"].to_pylist() == [*range(400)]
    for at in (900, len(data) - 75):  # in a block, and in the index
        file.write_bytes(data[:at] + bytes([data[at] ^ 1]) + data[at + 1 :])
        assert [file.name in str(fault) for fault in verify_cache(cache)] == [True]
        with pytest.raises(mmbpe.Error, match=file.name):
            cache.column("n")
    with pytest.warns(match=file.name):
        assert_aligned(encode([path], keep="n"), tokenizer, rows, ["n"])
    with pytest.raises(mmbpe.Error, match=r'Its columns are "n"\..*--keep'):
        cache.column("lang")
    prune(root, max_size=0)
    assert not cache.path.exists()


def test_views_and_exports_carry_columns(encode, tokenizer, tmp_path):
    path = write(tmp_path / "a.jsonl", rows := make_rows(nulls=False))
    shards = [encode([path], keep=KEEP, shard=(index, 3)) for index in range(3)]
    assert [str(shard.column("score").type) for shard in shards[::2]] == ["int64", "double"]
    numbers = random.Random(1).choices(range(400), k=300)
    view = view_of(shards, numbers)
    assert read_column(view, "n", 70, 200).to_pylist() == numbers[70:200]
    for cache in (shards[0], view):  # the second replaces the first
        export_cache(cache, "mmbpe", tmp_path / "out")
        assert_aligned(mmbpe.TokenCache.open(tmp_path / "out"), tokenizer, rows)
        assert len([*(tmp_path / "out").glob("*.column")]) == len(KEEP)
    export_cache(view, "parquet", tmp_path / "out.parquet")
    assert pq.read_table(tmp_path / "out.parquet").select(KEEP).to_pylist() == [
        {name: rows[n][name] for name in KEEP} for n in numbers
    ]


def test_info_by_counts_as_plain_python_does(encode, monkeypatch):
    rows = make_rows(nulls=False)
    for row in rows:
        row |= {"x": row["score"] and row["score"] - 0.5, "url": f"u{row['n'] * (row['n'] % 3)}"}
        row |= {"few": row["n"] % 4 or None, "none": None}
    cache = encode(texts=rows, keep=[*KEEP, "x", "url", "few", "none"])
    monkeypatch.setattr(summary, "_MOST_VALUES", 16)

    def by(name, *more):
        done = CliRunner().invoke(commands, ["info", str(cache.path), "--by", name, *more])
        assert done.exit_code == 0, done.output
        return json.loads(done.stdout) if more else done.stdout

    def counts(holds):
        lengths = [len(ids) for ids, row in zip(cache, rows, strict=True) if holds(row)]
        return {"documents": len(lengths), "tokens": sum(lengths)}

    for name in ("lang", "good", "few", "none", "url"):
        found = by(name, "--json")
        assert found["nulls"] == counts(lambda row: row[name] is None)  # noqa: B023
        for group in found["groups"]:
            value = group["value"]
            assert group == {"value": value, **counts(lambda row: row[name] == value)}  # noqa: B023
        assert bool(found["others"]["documents"]) == (name == "url")
    assert found["groups"][0]["value"] == "u0"
    for name in ("n", "x"):
        ranked = sorted(row[name] for row in rows if row[name] is not None)
        groups = by(name, "--json")["groups"]
        assert [it["min"] for it in groups] == sorted(
            {ranked[len(ranked) * k // 10] for k in range(10)}
        )
        for group in groups:
            inside = {value for value in ranked if group["min"] <= value <= group["max"]}
            assert group == group | counts(lambda row: row[name] in inside)  # noqa: B023
        assert sum(group["documents"] for group in groups) == len(ranked)
    assert f" {Counter(row['lang'] for row in rows)['日本']} " in by("lang")


def test_encode_without_keep_imports_no_pyarrow(tokenizer_file, tmp_path):
    path = write(tmp_path / "a.jsonl", make_rows(5))
    program = "import mmbpe, sys; mmbpe.encode(*sys.argv[1:3], cache_dir=sys.argv[3])"
    program += "; print(*sys.modules)"
    command = [sys.executable, "-c", program, path, tokenizer_file, tmp_path / "caches"]
    assert b"pyarrow" not in subprocess.run(command, capture_output=True, check=True).stdout


def test_long_values_that_lie_together_or_repeat_are_read_a_few_at_a_time(encode, tmp_path):
    notes = ["x" * 900_000 + str(n) if 500 <= n < 512 else str(n) for n in range(3000)]
    cache = encode(
        texts=[{"text": "a", "note": note} for note in notes], column="text", keep="note"
    )
    for numbers in (range(3000), [7, *[500] * 12, 3]):
        view, expected = mmbpe.select(cache, documents=numbers), [notes[n] for n in numbers]
        chunks = column_chunks(view, [reader_of(view, "note")], 0, len(view))
        arrays = [array for *_, [array] in chunks]
        assert max(array.nbytes for array in arrays) <= 2 << 20 and len(arrays) < 40
        assert pa.concat_arrays(arrays).to_pylist() == expected
        export_cache(view, "parquet", tmp_path / "a.parquet")
        assert pq.read_table(tmp_path / "a.parquet")["note"].to_pylist() == expected
        assert len(mmbpe.select(view, where="'x' in note and tokens > 0")) == 12


def test_a_float32_compares_alike_where_it_is_widened(encode, tmp_path):
    score = pa.array([0.7, 0.1, None], pa.float32())
    meta = pa.StructArray.from_arrays([score], ["score"])
    table = pa.table({"text": [*"abc"], "more": [*"def"], "score": score, "meta": meta})
    pq.write_table(table, file := tmp_path / "a.parquet")
    (other := tmp_path / "b.jsonl").write_text('{"text": "g", "score": 0.7}')
    mixed = encode([file, other], column="text", keep="score")
    apart = [encode(each, column="text", keep="score") for each in (file, other)]
    for cache in (mixed, mmbpe.select(apart, documents=range(4))):
        assert cache.column("score").to_pylist() == [0.7, 0.1, None, 0.7]
    for name in ("score", "meta.score"):
        joined = encode(file, column=["text", "more"], where=f"{name} >= 0.7", keep=name)
        assert joined.column(name).to_pylist() == [0.7]
