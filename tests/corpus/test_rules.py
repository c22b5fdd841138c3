"""A file gives the right documents with no options, or a message names the option that does."""

import gzip
import json
from contextlib import contextmanager

import pyarrow as pa
import pytest
from corpus_support import as_arrow, as_csv, as_jsonl, as_parquet, pieces, read, saved, shrink

from mmbpe.corpus.memory import ORDINARY_BYTES
from mmbpe.errors import DataWarning, Error
from mmbpe.runtime import budget

pytestmark = pytest.mark.filterwarnings("error::mmbpe.DataWarning")

WRITERS = {"jsonl": as_jsonl, "parquet": as_parquet, "arrow": as_arrow}
LONG = "a much longer string than the others"
LFS = "version https://git-lfs.github.com/spec/v1\noid sha256:" + "0" * 64 + "\nsize 12345\n"


@contextmanager
def told(*parts):
    """Exactly one warning, which holds all the `parts`."""
    with pytest.warns(DataWarning) as caught:
        yield
    (message,) = (str(warning.message) for warning in caught)
    assert all(part in message for part in parts), message


@contextmanager
def refused(*parts):
    with pytest.raises(Error) as refusal:
        yield
    assert all(part in str(refusal.value) for part in parts), refusal.value


@pytest.mark.parametrize("is_small", [False, True])
@pytest.mark.parametrize("write", [*WRITERS.values(), lambda rows: gzip.compress(as_jsonl(rows))])
def test_a_file_without_an_extension_is_alike_named_or_found(
    tmp_path, monkeypatch, write, is_small
):
    if is_small:
        shrink(monkeypatch)
    path = saved(tmp_path / "AA/wiki_00", write([{"id": f"x{n}", "body": LONG} for n in range(30)]))
    for name in (path, tmp_path, tmp_path / "*/wiki_*"):
        assert read(name) == [LONG] * 30
        assert read(name, column="id")[:2] == ["x0", "x1"]


def test_source_code_stays_text(tmp_path):
    files = {"__init__.py": "x = 1", "_b.rb": "{a}", "c.map": '{"version":3}', "d.en": "a\0b c"}
    for name, text in files.items():
        saved(tmp_path / name, text)
    saved(tmp_path / "framed", (3000).to_bytes(8, "little") + b"a record " * 400)
    assert read(tmp_path) == list(files.values())


@pytest.mark.parametrize(
    ("name", "data", "message"),
    [
        *(
            (name, LFS, "Git LFS")
            for name in ["a.txt", "a.parquet", "a.jsonl.gz", "a.csv", "a.arrow", "a.gz", "a"]
        ),
        ("a.wet.gz", gzip.compress(b"WARC/1.0\r\nWARC-Type: warcinfo\r\n"), "WARC"),
        ("crawl", b"WARC/1.0\r\nWARC-Type: warcinfo\r\n", "WARC"),
        ("a.xml", b'<mediawiki xmlns="http://www.mediawiki.org/xml/export-0.11/">', "MediaWiki"),
        ("a.txt", b"7z\xbc\xaf\x27\x1c\0\4", "7z"),
        ("a.feather", b"FEA1\0\0\0\0text", "Feather V1"),
        ("a.txt", as_parquet([{"text": "a"}]), "--format parquet"),
    ],
    ids=lambda value: str(value)[:12],
)
def test_what_is_not_text_is_refused_by_name(tmp_path, name, data, message):
    for given in (saved(tmp_path / name, data), tmp_path):
        with pytest.raises(Error, match=message):
            read(given)


@pytest.mark.parametrize(("name", "what"), [("b.orc", "ORC"), ("part-0", "Avro")])
def test_a_container_in_a_folder_draws_a_warning(tmp_path, name, what):
    saved(tmp_path / "a.txt", "a")
    with pytest.raises(Error, match=what):
        read(saved(tmp_path / name, b"Obj\1\4\x14avro.codec"))
    with told(name, what):
        assert read(tmp_path) == ["a"]


def test_format_text_takes_a_dump_as_it_is(tmp_path):
    assert read(saved(tmp_path / "a.warc", "WARC/1.0\n"), format="text") == ["WARC/1.0\n"]


@pytest.mark.parametrize("is_small", [False, True])
@pytest.mark.parametrize("format", [*WRITERS, "texts"])
def test_a_choice_that_would_leave_much_out_stops(tmp_path, monkeypatch, format, is_small):
    if is_small:
        shrink(monkeypatch)
    turns = [{"role": "user", "content": "four words and more " * 2}]
    rows = [{"id": "0f3a" * 20, "prompt": "Hi, friend", "messages": turns}] * 30
    given = {"texts": rows}
    if format != "texts":
        given = {"inputs": saved(tmp_path / f"a.{format}", WRITERS[format](rows))}
    with refused("80%", "--column prompt --column 'messages[].content'"):
        read(**given)
    assert read(**given, column="prompt") == ["Hi, friend"] * 30


def test_a_translation_is_text_and_an_address_is_not(tmp_path):
    with refused("--column", "en, zh"):
        read(saved(tmp_path / "a.csv", as_csv([{"en": "The weather is fine", "zh": "天气很好"}])))
    row = {"text": "a b", "url": "https://example.org/" + "x" * 50, "date": "2024-01-02 10:00:00"}
    for format, write in WRITERS.items():
        assert read(saved(tmp_path / f"a.{format}", write([row]))) == ["a b"]


def test_files_that_disagree_on_the_column_are_named(tmp_path):
    saved(tmp_path / "documents/a.jsonl", as_jsonl([{"id": "x", "text": LONG}]))
    saved(tmp_path / "attributes/a.jsonl", as_jsonl([{"id": "x", "score": 1}]))
    with refused('"id" in ', "attributes/a.jsonl", '"text" in ', "documents/a.jsonl"):
        read(tmp_path)
    saved(tmp_path / "attributes/a.jsonl", as_jsonl([{"id": "x", "body": LONG}]))
    with told('"body" in ', '"text" in '):
        assert read(tmp_path) == [LONG] * 2


@pytest.mark.parametrize(
    ("table", "documents"),
    [
        ("word\napple\npear\nresponse\nbanana\n", ["apple", "pear", "response", "banana"]),
        ("sentence\nHello, world\nfoo\nbar\n", ["Hello, world", "foo", "bar"]),
        ("label,review\ngood,a fine film\nbad,dull\n", ["a fine film", "dull"]),
        (",sentence\n0,one\n1,two\n", ["one", "two"]),
        ("Corpus\nid;body\n1;a, b\n2;c, d\n", ["a, b", "c, d"]),
        ("My corpus, 2024\nid;text\n1;a, b\n2;c, d\n", ["a, b", "c, d"]),
        ("id,body\n1,one,\n2,two,\n", ["one", "two"]),
    ],
)
def test_plain_tables(tmp_path, table, documents):
    assert read(saved(tmp_path / "a.csv", table)) == documents


@pytest.mark.parametrize("title", ['My corpus\n""\n', "My corpus\n\n", "# Source: me\n"])
def test_a_title_above_one_column(tmp_path, title):
    with refused("line 1 may be a title", "--column"):
        read(path := saved(tmp_path / "a.csv", f"{title}sentence\none\ntwo\n"))
    assert read(path, column="sentence") == ["one", "two"]


def test_a_delimiter_settles_what_could_be_either(tmp_path):
    path = saved(tmp_path / "a.csv", "sentence\nHello;there\nfoo;a long cell here\n")
    with refused("--delimiter"):
        read(path)
    assert read(path, delimiter="tab") == ["Hello;there", "foo;a long cell here"]
    assert read(saved(tmp_path / "b", "id^text\n1^a,b\n"), delimiter="^") == ["a,b"]


@pytest.mark.parametrize("padding", [0, 1000])
@pytest.mark.parametrize(
    "odd", [{300: '"Is it safe?" she asked.'}, {300: '"a', 350: 'b"'}, {300: '"a'}]
)
def test_quotes_that_are_text(tmp_path, odd, padding):
    texts = [odd.get(n, f"row {n}" + "." * padding) for n in range(400)]
    path = saved(tmp_path / "a.tsv", "id\ttext\n" + "".join(f"1\t{text}\n" for text in texts))
    assert read(path, quoting="none") == texts
    if padding or len(odd) == 2:  # the start of the file does not show it
        with pytest.raises((DataWarning, Error), match="--quoting none"):
            read(path)
    else:
        assert read(path) == texts


@pytest.mark.parametrize("first", ["See you at noon", "Ok", "Please see me in my office at noon"])
def test_a_table_without_a_header(tmp_path, first):
    path = saved(tmp_path / "a.tsv", f"ham\t{first}\nspam\t{LONG}\nham\t{LONG}\n")
    with pytest.raises(Error, match="--no-header"):
        read(path)
    assert read(path, no_header=True) == read(path, no_header=True, column=2) == [first, LONG, LONG]
    assert read(path, no_header=True, column="1") == ["ham", "spam", "ham"]


@pytest.mark.parametrize("format", [*WRITERS, "json"])
@pytest.mark.parametrize(
    ("record", "path"),
    [
        ({"version": 1, "data": [{"text": "a b"}, {"text": "c d"}]}, "data"),
        ({"text": ["a b", "c d"]}, "text"),
        (
            {"é": {"pages": [{"n": 1, "rows": ["a b"]}, {"n": 2, "rows": ["c d"]}]}},
            "é.pages[].rows",
        ),
    ],
)
def test_records_inside_a_record(tmp_path, monkeypatch, format, record, path):
    shrink(monkeypatch, block=5)
    write = WRITERS.get(format, lambda rows: json.dumps(rows[0], indent=1))
    file = saved(tmp_path / f"a.{format}", write([record]))
    with refused("--records", path):
        read(file)
    assert read(file, records=path) == read(texts=[record], records=path) == ["a b", "c d"]
    with pytest.raises(Error, match="--records"):
        read(file, records="other")


PARTS = [{"type": "image", "url": "u"}, {"type": "text", "text": "in parts"}]
CHATS = [
    {"messages": [{"role": "user", "content": "plain"}, {"role": "assistant", "content": "ok"}]},
    {"messages": [{"role": "user", "content": PARTS}, {"role": "assistant", "content": "ok"}]},
]


@pytest.mark.parametrize("column", [None, "messages[].content"])
@pytest.mark.parametrize("repeats", [1, 300])
@pytest.mark.parametrize("order", [1, -1])
def test_content_as_a_string_or_as_parts(tmp_path, order, repeats, column):
    rows = [chat for chat in CHATS[::order] for _ in range(repeats)]
    texts = [text for text in ["plain\nok", "in parts\nok"][::order] for _ in range(repeats)]
    assert read(saved(tmp_path / "a.jsonl", as_jsonl(rows)), column=column) == texts


@pytest.mark.parametrize("format", ["parquet", "arrow"])
def test_a_map_is_read_as_an_object(tmp_path, format):
    table = pa.table({"m": pa.array([[("body", LONG)]] * 2, pa.map_(pa.string(), pa.string()))})
    path = saved(tmp_path / f"a.{format}", WRITERS[format](table))
    assert read(path) == read(path, column="m.body") == [LONG] * 2


@pytest.mark.parametrize("is_small", [False, True])
def test_an_arrow_stream_needs_no_end_mark(tmp_path, monkeypatch, is_small):
    if is_small:
        shrink(monkeypatch)
    data = as_arrow([{"text": LONG}] * 50)
    with told("no end mark"):
        assert read(saved(tmp_path / "a.arrow", data[:-8])) == [LONG] * 50
    for size in (0, 30, len(data) - 9, len(data) - 1):
        with pytest.raises(Error, match="truncated"):
            read(saved(tmp_path / "a.arrow", data[:size]))


def test_an_option_changes_a_digest_only_where_it_applies(tmp_path):
    text, table = saved(tmp_path / "a.txt", "a"), saved(tmp_path / "a.csv", "a")
    assert pieces(text)[0].digest() == pieces(text, format="text", no_header=True)[0].digest()
    assert pieces(table)[0].digest() != pieces(table, no_header=True)[0].digest()


def test_a_list_of_records_may_be_larger_than_memory(tmp_path):
    path = saved(tmp_path / "a.json", json.dumps({"data": [{"text": "word " * 200}] * 30_000}))
    with pytest.raises(Error, match="--records"):
        read(path)
    with budget.within(budget.Shares(1, 0, 0, ORDINARY_BYTES)):
        assert len(read(path, records="data")) == 30_000


@pytest.mark.filterwarnings("error::mmbpe.DataWarning")
@pytest.mark.parametrize(("opening", "closing"), [("```csv\n", "```\n"), ("\n~~~\r\n", "~~~")])
@pytest.mark.parametrize(
    ("table", "options"),
    [
        ('review\none\n```\n"a, b\n```\nc"\n', {}),
        ('id;text\n1;one\n2;```\n3;"a, b\n```\nc"\n', {}),
        ('one\n```\n"a, b\n```\nc"\n', {"no_header": True}),
    ],
)
def test_a_table_in_a_markdown_fence(tmp_path, opening, closing, table, options):
    path = saved(tmp_path / "a.csv", (opening + table + closing).encode())
    assert read(path, **options) == ["one", "```", "a, b\n```\nc"]
