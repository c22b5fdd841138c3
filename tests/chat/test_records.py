"""The shapes and formats of conversations, bad records, and the commands."""

import csv
import datetime
import gzip
import json
import re
import types

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from chat.chats import (
    RECORDS,
    applied,
    contents,
    learned_in,
    save_tokenizer,
    template,
    turns,
    with_call,
    write_lines,
)
from click.testing import CliRunner
from support import run_cli

import mmbpe
from mmbpe.chat.shapes import SHAPES
from mmbpe.cli import commands

PLAIN = {"messages": turns("Hi", "Hello", system="Be kind")}
DATED = "{{ strftime_now('%Y-%m-%d') }}" + template("qwen2")


def sharegpt(*pairs):
    return [{"from": role, "value": text} for role, text in pairs]


def parts(*texts):
    return [{"type": "text", "text": text} for text in texts]


def test_every_shape_gives_the_same_conversation(encode, qwen):
    messages, system = PLAIN["messages"], {"system": "Be kind"}
    valued = [
        {**each, "content": [{"type": "text", "value": each["content"]}]} for each in messages
    ]
    records = [
        PLAIN,
        messages,
        {"Messages": json.dumps(messages), "prompt": "not this", "tools": None, "label": True},
        {"messages": [{**message, "name": None, "tool_calls": None} for message in messages]},
        {"messages": turns(parts("H", "i"), parts("Hello"), system=parts("Be kind"))},
        {"messages": valued},
        {"messages": messages[:2], "response": "Hello"},
        {"conversations": sharegpt(("system", "Be kind"), ("human", "Hi"), ("gpt", "Hello"))},
        {"conversations": sharegpt(("human", "Hi"), ("gpt", "Hello")), "system_prompt": "Be kind"},
        {"conversation": [{"human": "Hi", "assistant": "Hello"}], **system},
        {"prompt": messages[:2], "completion": messages[2:]},
        {"prompt": repr(messages[:2]), "completion": repr(messages[2:])},
        *({shape.question: "Hi", shape.answer: "Hello", **system} for shape in SHAPES),
    ]
    cache = encode(texts=records, on_error="fail")
    assert [ids.tolist() for ids in cache] == [applied(qwen[1], PLAIN)[0]] * len(records)
    assert learned_in(cache, qwen[1]) == [["Hello<|im_end|>"]] * len(records)
    preferences = [
        {"chosen": messages},
        {"prompt": "Hi", "chosen": messages},
        {"prompt": messages[:2], "chosen": messages[2:]},
        {"instruction": "Hi", "chosen": "Hello", **system},
        {"conversations": messages[:2], "chosen": sharegpt(("gpt", "Hello"))[0]},
    ]
    assert contents(encode(texts=preferences, column="chosen")) == contents(cache)[:5]


def test_details_history_and_marks(encode, qwen):
    whole = {"messages": turns("A", "B", "Add\n2 and 5", "7")}
    records = [
        {"instruction": "Add", "input": "2 and 5", "output": "7", "history": [["A", "B"]]},
        {"instruction": "Add", "context": "2 and 5", "response": "7", "history": turns("A", "B")},
        {**whole, "label": False},
    ]
    for mark in ({"weight": 0}, {"loss": False}, {"loss_weight": 0.0}):
        first, second, *others = whole["messages"]
        records.append({"messages": [first, second | mark, *others]})
    cache = encode(texts=records, on_error="fail")
    assert [ids.tolist() for ids in cache] == [applied(qwen[1], whole)[0]] * 5
    both = ["B<|im_end|>", "7<|im_end|>"]
    assert learned_in(cache, qwen[1]) == [both] * 2 + [both[1:]] * 3
    assert left_out_of(cache) == {"marked not to learn": 1}


def left_out_of(cache):
    result = CliRunner().invoke(commands, ["info", str(cache.path), "--json"])
    return json.loads(re.search(r'"records_left_out": (\{.*?\})', result.stdout, re.DOTALL)[1])


def test_every_spelling_of_a_call(encode, qwen):
    record = with_call({"city": "Oslo"})
    (question, call, result, answer), bare = record["messages"], [record["tools"][0]["function"]]
    function = call["tool_calls"][0]["function"]
    text = json.dumps(function)
    pairs = ("human", "Is it cold?"), ("function_call", text), ("observation", "minus 3")

    def spelled(call, role="tool"):
        return [question, {"role": "assistant", **call}, {**result, "role": role}, answer]

    records = [
        with_call('{"city":"Oslo"}'),
        with_call({"city": "Oslo", "colour": None}),
        {"conversations": sharegpt(*pairs, ("gpt", "It is.")), "tools": json.dumps(bare)},
        {"messages": spelled({"content": None, "tool_calls": [function]}), "tools": bare},
        {"messages": spelled({"function_call": function}, "function"), "functions": bare},
        {
            "messages": spelled({"role": "tool_call", "content": text}, "tool_response"),
            "tools": bare,
        },
        {"messages": spelled({"content": [{"type": "tool_call", "value": text}]}), "tools": bare},
    ]
    cache = encode(texts=records, on_error="fail")
    assert [ids.tolist() for ids in cache] == [applied(qwen[1], record)[0]] * len(records)


@pytest.mark.parametrize("name", ["gemma3", "smolvlm"])
def test_parts_reach_a_template_that_reads_them(name, encode, tmp_path):
    theirs = save_tokenizer(tmp_path / "tokenizer", template(name))
    record = {"messages": turns([{"type": "image"}, *parts("a ", " b")], parts("Hello"))}
    half = {"messages": [record["messages"][0], {"role": "assistant", "content": "Hello"}]}
    cache = encode(texts=[record, half], tokenizer=tmp_path / "tokenizer")
    assert [ids.tolist() for ids in cache] == [applied(theirs, record)[0]] * 2
    assert learned_in(cache, theirs)[1][0].lstrip().startswith("Hello<end_of_")


def write_csv(path, records, spell):
    with path.open("w", newline="", encoding="utf-8") as file:
        writer = csv.DictWriter(file, ["id", "messages", "tools"])
        writer.writeheader()
        writer.writerows({key: spell(value) for key, value in row.items()} for row in records)


def table_of(records):
    return pa.table({key: [record.get(key) for record in records] for key in ("messages", "tools")})


WRITERS = {
    "a.jsonl": write_lines,
    "a.json": lambda path, records: path.write_text(json.dumps(records, indent=2)),
    "a.json.gz": lambda path, records: path.write_bytes(
        gzip.compress(json.dumps(records).encode())
    ),
    "a.parquet": lambda path, records: pq.write_table(table_of(records), path, row_group_size=7),
    "a.arrow": lambda path, records: write_arrow(path, table_of(records)),
    "a.csv": lambda path, records: write_csv(path, records, json.dumps),
    "pandas.csv": lambda path, records: write_csv(path, records, repr),
}
MANY = [*RECORDS[:5], RECORDS[6], with_call({"other": True})] * 5


def write_arrow(path, table):
    with pa.ipc.new_stream(path, table.schema) as writer:
        writer.write_table(table, 7)


@pytest.mark.parametrize("name", WRITERS)
def test_every_format(name, encode, qwen, tmp_path, small_tasks):
    WRITERS[name](tmp_path / name, MANY)
    cache = encode(tmp_path / name, on_error="fail")
    assert [ids.tolist() for ids in cache] == [applied(qwen[1], record)[0] for record in MANY]
    assert contents(cache) == contents(encode(texts=MANY))


def test_all_that_pandas_and_datasets_write(encode, tmp_path):
    import datasets
    import pandas

    records = [
        {"messages": turns('It\'s "so"', "array([1 2])\n", "b", "c")},
        with_call({"city": "Oslo", "days": [1, 2]}),
        with_call({"colour": "red"}),
        {"prompt": turns("Hi"), "completion": turns("", "Hello")[1:]},
        {"instruction": "Add", "input": "2", "output": "7", "history": [["A", "B"], ["C", "D"]]},
        {"instruction": "No", "output": "8", "label": False},
    ]
    columns = {key: [record.get(key) for record in records] for each in records for key in each}
    dataset, frame = datasets.Dataset.from_dict(columns), pandas.DataFrame(records)
    writers = {
        "d.jsonl": dataset.to_json,
        "d.parquet": dataset.to_parquet,
        "d.csv": dataset.to_csv,
        "saved": dataset.save_to_disk,
        "p.jsonl": lambda path: frame.to_json(path, orient="records", lines=True),
        "p.json": lambda path: frame.to_json(path, orient="records"),
        "p.parquet": frame.to_parquet,
        "p.arrow": frame.to_feather,
        "p.csv": frame.to_csv,
    }
    expected = contents(encode(texts=records, on_error="fail"))
    assert len(expected) == 5
    for name, write in writers.items():
        write(tmp_path / name)
        assert contents(encode(tmp_path / name, on_error="fail")) == expected, name
    for texts in (dataset, frame, frame.to_dict("records")):
        assert contents(encode(texts=texts, on_error="fail")) == expected


def test_workers_shards_and_samples_agree(encode, tmp_path, small_tasks):
    records = [{"prompt": f"Say {number}", "completion": "a" * number} for number in range(1, 200)]
    path = write_lines(tmp_path / "a.jsonl", records)
    whole = contents(encode(texts=records))
    assert contents(encode(path, workers=2, compress=True)) == whole
    assert [each for n in range(3) for each in contents(encode(path, shard=(n, 3)))] == whole
    assert contents(encode(path, max_docs=70)) == whole[:70]
    sample = contents(encode(path, sample=0.5))
    assert 70 < len(sample) < 130
    moved = write_lines(tmp_path / "b.jsonl", records[::-1])
    assert contents(encode(moved, sample=0.5)) == sample[::-1]


def test_a_long_conversation_is_whole(encode, qwen):
    record = {"messages": turns("a b " * 200_000, "c d", "e", "f g " * 100)}
    cache = encode(texts=[PLAIN, record, PLAIN])
    assert learned_in(cache, qwen[1])[1] == ["c d<|im_end|>", "f g " * 100 + "<|im_end|>"]
    assert len(cache) == 3 and qwen[1].decode(cache[1]).count("a b ") == 200_000


BAD = [
    ({"text": "plain"}, 'no "messages"'),
    ({"messages": []}, "empty"),
    ({"messages": 5}, "not a list"),
    ({"messages": [{"content": "a"}]}, "message 1 has no role"),
    ({"messages": turns("a", None)}, "message 2 has no content"),
    ({"messages": turns("a", 5)}, "neither text"),
    ({"messages": turns("only asked")}, "no message of the assistant"),
    ({"messages": turns([{"type": "image"}], "a")}, "not text"),
    ({"messages": turns("a", " ")}, "answer in message 2 is empty"),
    ({"prompt": "a", "chosen": "b"}, "--column chosen"),
    ({"messages": turns("a", "b")[::-1]}, "rejects it .*must alternate"),
]


@pytest.mark.parametrize(("record", "fault"), BAD)
def test_a_bad_record_is_named(record, fault, encode, saved, tmp_path, small_tasks):
    records = [PLAIN] * 50 + [record, PLAIN]
    path = write_lines(tmp_path / "a.jsonl", records)
    path.write_text(path.read_text().replace("\n", "\n\n", 1))
    settings = {"chat_template": saved(template("mistral"))}
    with pytest.warns(mmbpe.DataWarning, match=f"(?s)Skipped 1 bad.*a.jsonl, line 52: .*{fault}"):
        cache = encode(path, **settings)
    assert len(cache) == 51 and cache.source(50).record == 51
    with pytest.raises(mmbpe.Error, match=f"a.jsonl, line 52: .*{fault}"):
        encode(path, on_error="fail", **settings)
    with pytest.raises(mmbpe.Error, match=f"texts, item 51: .*{fault}"):
        encode(texts=records, on_error="fail", **settings)


def test_bad_records_of_other_kinds(encode, tmp_path):
    good = json.dumps(PLAIN)
    path = tmp_path / "a.jsonl"
    path.write_text("\n".join([good, good[:-9], "[" * 9999, good.replace("Hi", r"\ud800")]))
    with pytest.warns(mmbpe.DataWarning) as caught:
        assert len(encode(path)) == 2
    skipped, replaced = (str(warning.message) for warning in caught)
    assert "line 2: not valid JSON" in skipped and "line 3" in skipped and "U+FFFD" in replaced
    pq.write_table(table_of([PLAIN, {}]), tmp_path / "a.parquet")
    with pytest.raises(mmbpe.Error, match=r"a.parquet, row 2: no"):
        encode(tmp_path / "a.parquet", on_error="fail")
    pq.write_table(pa.table({"text": ["plain"]}), tmp_path / "b.parquet")
    with pytest.raises(mmbpe.Error, match=r"b.parquet has no usable record.*row 1: no"):
        encode([path, tmp_path / "b.parquet"])


def test_what_a_template_leaves_out_is_reported(encode, saved):
    with pytest.warns(mmbpe.DataWarning) as caught:
        unused = {**PLAIN, "tools": with_call({})["tools"]}
        encode(texts=[with_call({}), unused], chat_template=saved(template("qwen2")))
    said = " ".join(str(warning.message) for warning in caught)
    assert "leaves out the tools in 1 record" in said and "the call of message 2" in said


@pytest.mark.parametrize(
    "settings",
    [
        {"add_bos": True},
        {"max_bytes": 10},
        {"max_doc_chars": 10},
        {"train_on": "user"},
        {"chat": False, "train_on": "all"},
        {"chat_options": {"date": "today"}},
        {"column": "messages[].content"},
    ],
)
def test_options_that_make_no_sense(settings, encode):
    with pytest.raises(mmbpe.UsageError):
        encode(texts=[PLAIN], **settings)


def test_the_template_and_its_options_name_the_cache(encode, saved, qwen, tmp_path):
    path = write_lines(tmp_path / "a.jsonl", [PLAIN])
    first = encode(path)
    assert encode(path, chat_template=saved(template("qwen2_5"))).path == first.path
    greeting = encode(path, chat_template=saved("{{ word }}" + DATED), chat_options={"word": "Ho"})
    assert qwen[1].decode(greeting[0]).startswith("Ho")
    others = [
        encode(path, chat_template=saved("{{ word }}" + DATED), chat_options={"word": "Ha"}),
        encode(path, chat_template="chatml"),
        encode(path, train_on="last"),
        encode(path, chat=False),
    ]
    assert len({cache.path for cache in (first, greeting, *others)}) == 6


def test_a_cache_keeps_its_first_date(encode, saved, qwen, tmp_path, monkeypatch):
    paths = [write_lines(tmp_path / f"{n}.jsonl", [RECORDS[n]]) for n in range(2)]
    first = encode(paths[0], chat_template=saved(DATED))
    today = qwen[1].decode(first[0])[:10]

    class Later(datetime.date):
        today = classmethod(lambda cls: cls(2099, 1, 1))

    monkeypatch.setattr("mmbpe.chat.settings.datetime", types.SimpleNamespace(date=Later))

    def dates(**settings):
        return [
            qwen[1].decode(ids)[:10]
            for ids in encode(paths, chat_template=saved(DATED), **settings)
        ]

    assert encode(paths[0], chat_template=saved(DATED)).path == first.path
    assert dates() == [today] * 2
    assert dates(cache_dir=tmp_path / "other") == ["2099-01-01"] * 2
    assert dates(chat_options={"date": "2025-01-31"}) == ["2025-01-31"] * 2


def test_many_bad_records_stop_the_job(encode, qwen, tmp_path):
    path = write_lines(
        tmp_path / "a.jsonl", [PLAIN] * 20 + [{"prompt": "a", "completion": " "}] * 11
    )
    with pytest.raises(mmbpe.Error, match=r"11 bad records among 31 .*line 21: the answer"):
        encode(path)
    with pytest.warns(mmbpe.DataWarning, match="Skipped 11"):
        assert left_out_of(encode(path, on_error="skip")) == {"empty answer": 11}
    seen = run_cli("peek", "--chat", "-t", qwen[0], path, "--on-error", "skip")
    for line in ("shapes    messages: 20", "empty answer: 11", 'learned "Hello<|im_end|>"'):
        assert line in seen.stdout
    assert "line 21: the answer in message 2 is empty" in seen.stderr


def test_the_commands(qwen, encode, tmp_path):
    path = write_lines(tmp_path / "a.jsonl", RECORDS[:2])
    piped = run_cli(
        "encode", "-", "-t", qwen[0], "--chat", "--train-on", "last", input=path.read_text()
    )
    cache = mmbpe.TokenCache.open(piped.stdout.strip())
    assert contents(cache) == contents(encode(path, train_on="last"))
    facts = json.loads(run_cli("info", cache.path, "--json").stdout)
    assert facts["loss_mask"] and facts["chat"]["train_on"] == "last" and not facts["add_eos"]
    assert "--chat applies" in run_cli("encode", path, "-t", qwen[0]).stderr
    assert "--chat applies" not in piped.stderr

    shown = run_cli("show", "--chat", "-t", qwen[0], path).stdout
    assert shown == run_cli("show", "--chat", "-t", qwen[0], input=path.read_text()).stdout
    numbers = " ".join(shown.splitlines()[1::2]).split()
    assert numbers == [f"{id_}{'*' * mark}" for id_, mark in zip(*contents(cache)[0], strict=True)]


def test_a_format_without_arguments_is_reported_and_one_that_loses_them_refused(encode, saved):
    source = (
        "{% for m in messages %}<|im_start|>{{ m.role }}: {{ m.content }}"
        "{% for c in m.tool_calls %}{{ c.function.name }}@{% endfor %}<|im_end|>{% endfor %}"
        "{% if add_generation_prompt %}<|im_start|>assistant: {% endif %}"
    )
    record = {"messages": with_call({"port": "Oban"})["messages"]}
    with pytest.warns(mmbpe.DataWarning, match="the arguments of calls"):
        encode(texts=[record], chat_template=saved(source))
    losing = source.replace("@", "{{ c.function.arguments | length }}")
    with pytest.raises(mmbpe.Error, match="leaves out the call's arguments"):
        encode(texts=[record], chat_template=saved(losing))
