import gzip
import random

import pytest
from corpus_support import (
    COMPRESSORS,
    as_arrow,
    as_jsonl,
    as_parquet,
    as_table,
    read,
    saved,
    shrink,
    write_form,
)
from support import odd_texts

from mmbpe.corpus.account import Account
from mmbpe.corpus.options import ReadOptions
from mmbpe.errors import DataWarning, Error, UsageError
from mmbpe.runtime import budget

GOOD = b'{"text": "fine"}\n'


def test_bad_records_are_counted_and_shown_with_their_lines(tmp_path, monkeypatch):
    shrink(monkeypatch)
    bad = b'{"text": null}\n{"other": "x"}\n{"text": 5}\n{"text": "cut\n[1]\n{"text": ""} x\n'
    path, account = (
        saved(tmp_path / "a.jsonl", GOOD * 100 + b"\n" + bad + GOOD),
        Account(),
    )
    shown = r"(?s)6 bad records.*a\.jsonl, line 102: .*null.*line 105: not valid JSON"
    with pytest.warns(DataWarning, match=shown):
        assert read(path, account=account) == ["fine"] * 101
    assert Account.from_json(account.to_json()) == account
    with pytest.raises(Error, match=r"a\.jsonl, line 102"):
        read(path, on_error="fail")
    assert read(path, on_error="fail", max_docs=100) == ["fine"] * 100


@pytest.mark.parametrize(
    ("name", "data", "text"),
    [
        ("a.jsonl", rb'{"text": "a\ud800"}', "a\ufffd"),
        ("a.txt", b"ok\xffok \xef\xbf\xbd", "ok\ufffdok \ufffd"),
        ("a.csv", b"text\nok\xe2\x82", "ok\ufffd"),
        ("a.txt", "ok".encode("utf-16") + b"\x00\xd8", "ok\ufffd"),
    ],
)
def test_invalid_text_is_replaced_with_a_warning(tmp_path, name, data, text):
    with pytest.warns(DataWarning, match=f"1 invalid sequence .*{name}.*--encoding"):
        assert read(saved(tmp_path / name, data)) == [text]


def test_a_comment_above_an_array_costs_no_record(tmp_path):
    with pytest.warns(DataWarning, match="1 bad record"):
        assert read(saved(tmp_path / "a.json", '// note\n[\n {"text": "a"}\n]\n')) == ["a"]


def test_halves_of_a_character_in_two_documents_are_invalid(tmp_path):
    with pytest.warns(DataWarning, match="2 invalid"):
        assert read(saved(tmp_path / "a.txt", b"\xc3\n\xa9\n"), lines=True) == ["\ufffd"] * 2


def test_odd_but_valid_records_are_read(tmp_path):
    records = [
        {"n": float("nan"), "text": "a\u2028b\x85c"},
        {"n": "changed", "text": "three megabytes " * 200_000},
        {"n": [10**400], "text": "2024-01-02"},
    ]
    for order in (records, records[1:]):
        path = saved(tmp_path / "a.jsonl", as_jsonl(order, ensure_ascii=False))
        assert read(path) == [record["text"] for record in order]


@pytest.mark.parametrize(
    "name",
    [
        *(f"b.jsonl{suffix}" for suffix in COMPRESSORS),
        *["array.json", "a.parquet", "b.arrow.zst"],
    ],
)
def test_a_file_cut_anywhere_is_an_error_that_names_it(tmp_path, name):
    path = write_form(tmp_path, name, odd_texts(3, 60))
    data = path.read_bytes()
    for size in [*range(1, len(data), len(data) // 40), len(data) - 8, len(data) - 1]:
        with pytest.raises(Error, match=name):
            read(saved(path, data[:size]))


@pytest.mark.parametrize("suffix", COMPRESSORS)
def test_several_frames_are_read_whole_and_a_damaged_one_is_an_error(tmp_path, suffix):
    frame = COMPRESSORS[suffix](GOOD)
    assert read(saved(tmp_path / f"a.jsonl{suffix}", frame * 3)) == ["fine"] * 3
    with pytest.raises(Error, match="truncated or corrupt"):
        read(saved(tmp_path / f"a.jsonl{suffix}", frame + b"?" + frame[1:]))


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", ["groups.parquet", "pages.parquet", "file.arrow"])
def test_a_changed_byte_in_a_table_gives_text_or_a_clear_error(tmp_path, monkeypatch, name):
    shrink(monkeypatch)
    path, rng = write_form(tmp_path, name, odd_texts(1, 20)), random.Random(0)
    data, refusals = path.read_bytes(), 0
    for _ in range(100):
        at = rng.randrange(len(data))
        saved(path, data[:at] + rng.randbytes(1) + data[at + 1 :])
        try:
            with budget.within(budget.Shares(1, 0, 0, 1 << 28)):
                read(path)
        except (Error, budget.Shortfall) as error:
            assert name in str(error)
            refusals += 1
    assert refusals > 5


def test_a_skippable_zstd_frame_and_compression_under_a_plain_name(tmp_path):
    skippable = b"\x50\x2a\x4d\x18\x03\0\0\0abc"
    assert read(saved(tmp_path / "a.jsonl.zst", skippable + COMPRESSORS[".zst"](GOOD))) == ["fine"]
    assert read(saved(tmp_path / "a.jsonl", gzip.compress(GOOD))) == ["fine"]


@pytest.mark.parametrize("is_small", [False, True])
@pytest.mark.parametrize(
    ("name", "data"),
    [
        ("a.jsonl", b"not json\n" * 100),
        ("a.jsonl", b'{"id": "x", "text": null}\n' * 100),
        ("a.parquet", as_parquet([{"text": None}] * 9)),
    ],
    ids=range(3),
)
def test_a_file_with_no_usable_record_is_an_error(tmp_path, monkeypatch, name, data, is_small):
    if is_small:
        shrink(monkeypatch)
    with pytest.raises(Error, match=f"{name} has no usable record"):
        read(saved(tmp_path / name, data))


@pytest.mark.parametrize(
    ("name", "data"),
    [
        ("a.jsonl", b""),
        ("a.json", b"[]"),
        ("a.csv", b"id,text\n"),
        ("a.parquet", as_parquet(as_table([{"text": "a"}]).slice(0, 0))),
        ("a.arrow", as_arrow(as_table([{"text": "a"}]).slice(0, 0))),
    ],
    ids=range(5),
)
def test_an_empty_part_has_no_documents(tmp_path, name, data):
    saved(tmp_path / name, data)
    saved(tmp_path / "b.jsonl", GOOD)
    assert read(tmp_path) == ["fine"]


@pytest.mark.parametrize("before", [b"", GOOD])
def test_deep_nesting_is_refused(tmp_path, before):
    line = b'{"text": "a", "deep": ' + b"[" * 1_000_000 + b"]" * 1_000_000 + b"}\n"
    with pytest.raises(Error, match=r"a\.jsonl, line \d: nested more than 500"):
        read(saved(tmp_path / "a.jsonl", before + line))
    assert read(saved(tmp_path / "a.jsonl", as_jsonl([{"a": {"b": "[" * 999}}]))) == ["[" * 999]


@pytest.mark.parametrize(
    "options",
    [
        {"format": "xml"},
        {"shard": "2/2"},
        {"shard": "1"},
        {"sample": 0},
        {"sample": float("nan")},
        {"max_docs": 0},
        {"max_bytes": "lots"},
        {"encoding": "base64"},
        {"on_error": "ignore"},
        {"lines": True, "separator": "x"},
        {"column": [""]},
        {"where": "len(text) > 3"},
    ],
    ids=str,
)
def test_wrong_options(options):
    with pytest.raises(UsageError, match="--" + next(iter(options)).replace("_", "-")):
        ReadOptions(**options)


def test_options_of_equal_meaning_are_equal():
    one = ReadOptions(column="a", max_bytes="1K", encoding="UTF8", sample=1, seed=3, shard="1/2")
    assert one.to_json() == ReadOptions(column=["a"], max_bytes=1024, shard=(1, 2)).to_json()


def test_wrong_calls():
    for inputs, texts in [(None, "one text"), (None, None), ([{"text": "a"}], None), ([], [["a"]])]:
        with pytest.raises(UsageError):
            read(inputs, texts)
