import json
import logging

import pandas as pd
import pytest
from corpus_support import as_arrow, as_csv, as_jsonl, as_parquet, batches, read, saved, shrink

from mmbpe.corpus.account import Account
from mmbpe.errors import DataWarning, Error, UsageError

WRITERS = {"jsonl": as_jsonl, "parquet": as_parquet, "arrow": as_arrow, "csv": as_csv}
LONG = "a much longer string than the others"


@pytest.fixture(params=[*WRITERS, "texts"])
def read_records(request, tmp_path):
    def read_records(records, **options):
        if request.param == "texts":
            return read(texts=records, **options)
        if request.param == "csv" and isinstance(records[0].get("messages"), list):
            pytest.skip("CSV has no nesting")
        return read(
            saved(tmp_path / f"a.{request.param}", WRITERS[request.param](records)), **options
        )

    return read_records


@pytest.mark.parametrize(
    ("record", "column"),
    [
        ({"url": LONG, "TEXT": "it"}, "TEXT"),
        ({"source": "web", "Content": "it"}, "Content"),
        ({"id": 123456789, "body": "it"}, "body"),
        ({"id": "abc", "body.raw": LONG}, "body.raw"),
    ],
)
def test_the_column_is_found_and_reported(read_records, caplog, record, column):
    with caplog.at_level(logging.INFO):
        assert read_records([record] * 3) == [record[column]] * 3
    assert f'Text column: "{column}"' in caplog.text


def test_an_unclear_or_mistyped_column_lists_the_columns(read_records):
    records = [{"query": "why so?", "reply": "because"}] * 3
    for column in (None, "repyl", ["reply", "qery"]):
        with pytest.raises(Error, match="--column; its columns are: query, reply"):
            read_records(records, column=column)
    assert read_records(records, column=["Reply", "query"]) == ["because\nwhy so?"] * 3


def test_chat_data(read_records):
    turns = [
        {"role": "u", "content": LONG},
        {"role": "t", "content": None},
        {"role": "a", "content": "ok"},
    ]
    records = [{"id": "x", "messages": turns}] * 2
    assert read_records(records, column="messages[].content") == [LONG + "\nok"] * 2
    assert read_records(records) == [LONG + "\nok"] * 2
    with pytest.raises(Error, match=r"messages\[\]\.content"):
        read_records(records, column="messages")


@pytest.mark.parametrize("name", ["a.json", "a.jsonl"])
def test_lines_that_are_lists(tmp_path, name):
    path = saved(tmp_path / name, as_jsonl([[{"content": "a"}, {"content": "b"}]] * 2))
    assert read(path) == read(path, column="[].content") == ["a\nb"] * 2


def test_a_record_too_large_to_look_at(tmp_path):
    ids = list(range(100_000))
    assert read(saved(tmp_path / "a.jsonl", as_jsonl([{"text": "it", "ids": ids}]))) == ["it"]
    path = saved(tmp_path / "b.jsonl", as_jsonl([{"id": "x", "ids": ids, "body": "it"}]))
    with pytest.raises(Error, match="Pass --column"):
        read(path)
    assert read(path, column="body") == ["it"]


def test_a_short_input_is_joined_under_either_name(tmp_path):
    record = {"instruction": LONG, "input": "so", "response": "ok"}
    assert read(saved(tmp_path / "a.jsonl", as_jsonl([record]))) == [f"{LONG}\nso\nok"]


def test_a_table_with_only_a_header_is_empty(tmp_path):
    assert read(saved(tmp_path / "a.csv", "id,review\n")) == []


def test_a_usual_name_is_waited_for(tmp_path):
    records = [{"url": LONG, "text": None}] * 500 + [{"url": LONG, "text": "it"}]
    with pytest.warns(DataWarning, match="500 bad records"):
        assert read(saved(tmp_path / "a.jsonl", as_jsonl(records))) == ["it"]


@pytest.mark.parametrize(
    ("name", "table"),
    [
        ("a.csv", 'sep=;\r\nid;text\r\n1;"""Hi"", you; all"\r\n\r\n;\r\n2;two\r\n'),
        ("a.csv", 'Export, May\n\nid,n,body\n1,7,"""Hi"", you; all"\n2,8,two'),
        ("a.csv", 'A title\ntext\n"""Hi"", you; all"\n\ntwo\n'),
        ("a.csv", 'id, text\r1, """Hi"", you; all"\r2, two\r'),
        ("a.csv", ',text,,\n0,"""Hi"", you; all",,\n1,two,,\n'),
        ("a.tsv", 'id\ttext\n1\t"Hi", you; all\n2\ttwo\n'),
        ("a.tsv", 'Who\t\tWhat\nid\tsaid\tn\n1\t"Hi", you; all\t2\n2\ttwo\t3\n'),
        ("a.tsv", 'text\n"Hi", you; all\ntwo\n'),
    ],
)
def test_tables_as_people_save_them(tmp_path, name, table):
    assert read(saved(tmp_path / name, table)) == ['"Hi", you; all', "two"]


@pytest.mark.parametrize(
    ("table", "message"),
    [
        ("1,one text of many words\n2,and another\n", "line 1 may be a title or data"),
        ("id,date\n1,2024-03-10\n", "its columns are: id, date"),
        ("text,text\na,b\n", "several columns named"),
        ('id,text\n1,a\n2,"never closed\n3,b\n', "line 3 is never closed"),
        ("id,text\n1,a\n2,b\n3,with, a comma\n", "line 4: 3 cells under a header of 2"),
    ],
)
def test_an_ambiguous_table_names_the_cause(tmp_path, table, message):
    with pytest.raises(Error, match=message):
        read(saved(tmp_path / "a.csv", table), on_error="fail")


@pytest.mark.parametrize(
    ("name", "data"),
    [
        ("a.json", '{\n " the": 4294967297,\n "\\u00e9,\\"": 2, "no": -1, "zero": 0}'),
        ("counts", '{" the": 4294967297, "é,\\"": 2.0, "no": 9223372036854775808}'),
        ("a.tsv", '\ufeff the\t4294967297\r\nno count\r\n\r\né,"\t2'),
    ],
)
def test_word_counts(tmp_path, name, data):
    saved(tmp_path / "a.manifest.json", '{"unicode_bigrams": {"cutoff_freq": 17}}')
    account = Account()
    with pytest.warns(DataWarning, match="1 bad record"):
        (batch,) = batches(saved(tmp_path / name, data), format="counts", account=account)
    assert list(batch.documents()) == [b" the", 'é,"'.encode()]
    assert batch.columns["count"].tolist() == [2**32 + 1, 2]
    assert account.cutoff == (17 if name.startswith("a.") else None)


def test_an_option_that_applies_to_no_input_is_refused(tmp_path):
    text, rows = saved(tmp_path / "a.txt", "a"), saved(tmp_path / "b.jsonl", '{"body": "b"}')
    assert read([text, rows], column="body", lines=True) == ["a", "b"]
    idle = [(text, {"column": "body"}), (rows, {"lines": True}), (rows, {"separator": "x"})]
    for path, option in [*idle, (rows, {"delimiter": ";"}), (text, {"records": "data"})]:
        with pytest.raises(UsageError, match=f"--{min(option)} has no effect"):
            read(path, **option)


@pytest.mark.parametrize(
    "record",
    [
        {"output": "c", "input": "b", "instruction": "a", "id": "x" * 99},
        {"instruction": "a", "context": "b", "response": "c", "category": "open_qa"},
        {"system_prompt": "a", "Question": "b", "Response": "c"},
        {"prompt": "a\nb", "completion": "c"},
        {"question": "a\nb", "answer": "c"},
        {"instruction": "a\nb", "output": "c"},
        {"instruction": "other words", "output": "and more", "text": "a\nb\nc"},
    ],
)
def test_the_fields_of_an_instruction_are_joined_in_order(read_records, record):
    assert read_records([record] * 3) == ["a\nb\nc"] * 3


def test_no_field_of_an_instruction_is_lost_further_down(tmp_path):
    rows = [{"instruction": "a", "output": "c"}] * 300
    rows += [{"instruction": "a", "input": "b", "output": "c"}]
    assert read(saved(tmp_path / "a.jsonl", as_jsonl(rows)))[-2:] == ["a\nc", "a\nb\nc"]
    rows += [{"instruction": "a", "answer": "c"}] * 20
    with pytest.raises(Error, match=r'20 bad records.*line 302: "output" is missing'):
        read(saved(tmp_path / "a.jsonl", as_jsonl(rows)))


@pytest.mark.parametrize("orient", ["columns", "index", "split"])
@pytest.mark.parametrize("rows", [20, 20_000])
def test_the_layouts_of_pandas_are_named(tmp_path, orient, rows):
    pd.DataFrame({"text": [LONG] * rows, "n": 1}).to_json(tmp_path / "a.json", orient=orient)
    for column in (None, "text"):
        with pytest.raises(Error, match='orient="records"'):
            read(tmp_path / "a.json", column=column)


def test_a_column_with_a_dot_beside_the_text(tmp_path, monkeypatch):
    shrink(monkeypatch)
    rows = [{"text.lang": "en", "text": f"{LONG} {n}"} for n in range(99)]
    path = saved(tmp_path / "a.parquet", as_parquet(rows, data_page_size=99, write_batch_size=3))
    assert read(path) == [row["text"] for row in rows]


@pytest.mark.parametrize("indent", [None, 0])
def test_word_counts_are_pointed_to_their_format(tmp_path, indent):
    counts = json.dumps({f"word number {n}": n for n in range(2000)}, indent=indent)
    with pytest.raises(Error, match="--format counts") as refusal:
        read(saved(tmp_path / "a.json", counts))
    assert len(str(refusal.value)) < 320 + len(str(tmp_path))
