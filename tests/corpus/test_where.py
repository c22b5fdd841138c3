"""--where keeps the records that SQLite keeps, in every format."""

import random
import sqlite3

import pyarrow as pa
import pytest
from corpus_support import as_arrow, as_csv, as_jsonl, as_parquet, read, saved, shrink

import mmbpe
from mmbpe.corpus.account import Account
from mmbpe.errors import Error, UsageError

pytestmark = pytest.mark.filterwarnings("error::mmbpe.DataWarning")

_rng = random.Random(0)
ROWS = [
    {
        "text": f"document number {n}",
        "n": n,
        "score": _rng.choice([None, 0.5, 2.0, 3.0, 4.25]),
        "rank": _rng.choice([None, 1, 2, 3]),
        "lang": _rng.choice([None, "de", "en", "fr"]) if n > 40 else "de",
        "clean": _rng.choice([None, True, False]),
    }
    for n in range(120)
]
WRITERS = {
    "jsonl": as_jsonl,
    "csv": as_csv,
    "arrow": as_arrow,
    "parquet": lambda rows: as_parquet(rows, row_group_size=5),
}


def condition(rng, depth=2):
    """In Python's spelling, and in SQL's."""
    if depth and rng.random() < 0.7:
        (a, x), (b, y) = condition(rng, depth - 1), condition(rng, depth - 1)
        word = rng.choice(["and", "or", "not"])
        return (
            (f"not ({a})", f"not ({x})")
            if word == "not"
            else (f"({a}) {word} ({b})", f"({x}) {word} ({y})")
        )
    column = rng.choice(["n", "score", "rank", "lang"])
    values = {"n": [7, 60, 119], "score": [0.5, 3, 4.25], "rank": [1, 2.5, 3]}.get(
        column, ["de", "fr"]
    )
    sign, value = rng.choice(["<", "<=", "==", "!=", ">", ">="]), rng.choice(values)
    same = [f"{column} {sign} {value!r}", f"{value!r} {sign} {column}", "clean", "rank < score"]
    same += [f"{column} {word} {tuple(values[:2])}" for word in ("in", "not in")]
    nulls = [(f"{column} {word} None", f"{column} {word} null") for word in ("is", "is not")]
    return rng.choice([*zip(same, same, strict=True), *nulls, ("5 < n <= 9", "n between 6 and 9")])


@pytest.mark.parametrize("form", [*WRITERS, "rows", "table"])
def test_records_are_kept_as_in_sql(tmp_path, monkeypatch, form):
    shrink(monkeypatch, block=1000, piece=2000)
    database, rng = sqlite3.connect(":memory:"), random.Random(1)
    database.execute(f"create table t ({', '.join(ROWS[0])})")
    database.executemany("insert into t values (?, ?, ?, ?, ?, ?)", [[*r.values()] for r in ROWS])
    given = {"texts": ROWS if form == "rows" else pa.Table.from_pylist(ROWS)}
    if form in WRITERS:
        given = {"inputs": saved(tmp_path / f"a.{form}", WRITERS[form](ROWS))}
    for _ in range(60):
        (ours, theirs), account = condition(rng), Account()
        expected = [text for (text,) in database.execute(f"select text from t where {theirs}")]
        assert read(**given, where=ours, account=account) == expected, ours
        assert account.reasons["--where"] == len(ROWS) - len(expected)


@pytest.mark.parametrize("form", ["jsonl", "parquet", "arrow"])
def test_nested_columns_lists_and_records_without_text(tmp_path, form):
    rows = [
        {"text": "a", "meta": {"lang": "de", "url": "x.de/a"}, "tags": ["p", "q"], "id": 2**60 + 1},
        {"text": None, "meta": {"lang": "en", "url": "x.org"}, "tags": [], "id": 2**60},
        {"text": "c", "meta": None, "tags": None, "id": None},
    ]
    path = saved(tmp_path / f"a.{form}", WRITERS[form](rows))
    for where in ('meta.lang == "de"', '"q" in tags', '".de/" in meta.url', f"id == {2**60 + 1}"):
        assert read(path, where=where) == ["a"]
    assert read(path, where="meta.lang is None") == ["c"]


def test_a_number_of_32_bits_equals_its_literal(tmp_path):
    table = pa.table({"text": ["a", "b"], "p": pa.array([0.7, 0.1], pa.float32())})
    path = saved(tmp_path / "a.parquet", as_parquet(table, row_group_size=1))
    assert read(path, where="p >= 0.7") == read(path, where="p in (0.7, 5)") == ["a"]


def test_parquet_skips_the_row_groups_and_columns_that_it_can(tmp_path):
    rows = [{"text": f"text {n}", "n": n, "other": f"unread {n}"} for n in range(30)]
    data = as_parquet(rows, row_group_size=10, compression="none", write_page_checksum=True)
    for word in (b"text 5", b"text 25", b"unread 15"):
        data = data.replace(word, word.upper())
    path = saved(tmp_path / "a.parquet", data)
    assert read(path, where="12 <= n < 14") == ["text 12", "text 13"]
    with pytest.raises(Error, match="corrupt"):
        read(path, where="n < 14")


@pytest.mark.parametrize("form", WRITERS)
def test_a_mistyped_column_or_value_stops(tmp_path, form):
    path = saved(tmp_path / f"a.{form}", WRITERS[form](ROWS))
    with pytest.raises(Error, match='column "scor"'):
        read(path, where="scor > 1 or n > 3")
    with pytest.raises(Error, match="cannot compare 'de' with 3"):
        read(path, where="lang > 3")


def test_numbers_with_commas_are_never_ordered_as_text(tmp_path):
    path = saved(tmp_path / "a.csv", "text;a;b\nx y;3,5;10,0\ny z;1,5;1,5\n")
    for where in ("a >= 3", "a > b", "a in (3.5, 2)"):
        with pytest.raises(Error, match=r"'3,5'.*with a comma is text"):
            read(path, where=where)
    with pytest.raises(Error, match="order numbers as text"):
        read(path, where="b > '3,0'")
    assert read(path, where="a == b") == read(path, where="a == '1,5'") == ["y z"]


def test_a_point_that_may_separate_thousands_stops(tmp_path):
    table = "text;n;score\nx y;700;3.125\ny z;1.400;2.250\n"
    with pytest.raises(Error, match=r"line 3: 1\.400 .* or 1400"):
        read(path := saved(tmp_path / "a.csv", table), where="n > 1000")
    assert read(path, where="score > 3") == ["x y"]
    assert read(saved(tmp_path / "b.csv", table.replace(";", ",")), where="n < 2") == ["y z"]


def test_sparse_columns_do_not_stop(tmp_path):
    rows = [{"text": "a", "flagged": True}, *[{"text": "b"}] * 9]
    path = saved(tmp_path / "a.jsonl", as_jsonl(rows))
    assert read(path, where="flagged is None", max_docs=2) == ["b", "b"]
    path = saved(tmp_path / "a.csv", "text,score\na,NA\nb,4\nc,\\N\n")
    assert read(path, where="not score < 3") == ["b"]


@pytest.mark.parametrize(
    "where",
    [
        "__import__('os').getcwd()",
        "a[0]",
        "a + 1 > 2",
        "a = 3",
        "a == None",
        "1 < 2",
        "",
        "a) or (b",
        "not " * 999 + "a",
    ],
)
def test_an_expression_is_never_run(where):
    with pytest.raises(UsageError, match="--where"):
        read(texts=[{"text": "a", "a": 1}], where=where)


def test_every_job_filters_and_sources_count_what_was_left_out(tmp_path):
    path, where = saved(tmp_path / "a.parquet", WRITERS["parquet"](ROWS)), "n in (17, 118)"
    with pytest.raises(UsageError, match="no columns for --where"):
        read(saved(tmp_path / "a.txt", "a"), where=where)
    assert mmbpe.ingest(path, tmp_path / "store", where=where).documents == 2
    tokenizer = mmbpe.Trainer().tokenizer()
    for given in ({"inputs": path}, {"texts": ROWS}):
        cache = mmbpe.encode(**given, tokenizer=tokenizer, where=where)
        assert [cache.source(n).record for n in range(len(cache))] == [17, 118]
    chats = [{"prompt": "Hi", "completion": row["text"], "n": row["n"]} for row in ROWS]
    tokenizer = mmbpe.Trainer(special_tokens=["<|im_start|>", "<|im_end|>"]).tokenizer()
    for form in WRITERS:
        path = saved(tmp_path / f"chats.{form}", WRITERS[form](chats))
        cache = mmbpe.encode(path, tokenizer, where=where, chat=True, chat_template="chatml")
        assert [tokenizer.decode(ids).split()[-1] for ids in cache] == [
            "17<|im_end|>",
            "118<|im_end|>",
        ]
