"""The check of each record, and the stop token."""

import contextlib

import pytest
from chat.chats import applied, learned_in, template, turns, with_call
from chat.survey import tool_use, verdicts

import mmbpe


def looping(body="{{ m.content }}", before="", over="messages", prompt=""):
    return (
        f"{before}{{% for m in {over} %}}<|im_start|>{{{{ m.role }}}}:{body}<|im_end|>"
        "{% endfor %}"
        f"{{% if add_generation_prompt %}}{{{{ '{prompt}' }}}}<|im_start|>assistant:{{% endif %}}"
    )


CALLS = "{{ m.content }}{% for c in m.tool_calls %}{{ c.function | tojson }}{% endfor %}"
AFTER_THINKING = looping("{{ m.content.split('</think>')[-1] }}")


@pytest.mark.parametrize(
    ("source", "record", "fault"),
    [
        (looping(), with_call({}), "the call of message 2"),
        (
            looping(CALLS.replace("m.tool_calls", "(m.tool_calls or [])[:1]")),
            tool_use("a", "a"),
            "call of",
        ),
        (looping(CALLS, over="messages if m.role != 'tool'"), tool_use("heard2"), "result of"),
        (looping(over="messages if m.role != 'system'"), turns("a", "b", system="a"), "text of"),
        (looping("{{ m.content[:20] }}"), turns("a", "word " * 9), "text of message 2"),
        (AFTER_THINKING, turns("a", "<think>Hm.</think>b"), "reasoning of message 2"),
        (AFTER_THINKING, turns("a", "<think>Hm.</think>", "b", "c"), "message 2 is empty"),
        (
            looping("{% generation %}{{ m.content }}{% endgeneration %}"),
            turns("a", "b"),
            "message 1 would be learned",
        ),
        (
            "{% for m in messages %}{{ m.role }}: {{ m.content }}. {% endfor %}",
            turns("a", "b", "c", "d"),
            "would not learn to stop",
        ),
    ],
)
def test_what_is_lost_or_misplaced_makes_a_bad_record(source, record, fault, encode, saved):
    with pytest.raises(mmbpe.Error, match=f"item 1: .*{fault}"):
        encode(texts=[record], chat_template=saved(source), on_error="fail")


def test_earlier_reasoning_is_counted(encode, saved, qwen):
    records = [turns("a", "<think>Hm.</think>b", "c", "d")] * 2 + [turns("a", "b")]
    with pytest.warns(mmbpe.DataWarning, match="reasoning of earlier turns in 2 records"):
        cache = encode(texts=records, chat_template=saved(AFTER_THINKING))
    assert learned_in(cache, qwen[1])[0] == ["b<|im_end|>", "d<|im_end|>"]


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        (looping(prompt="\\n"), "b<|im_end|>"),
        (looping(before="{% for t in tools %}{{ t.function.name }}{% endfor %}"), "b<|im_end|>"),
        (
            looping().replace("<|im_end|>", "{% if not loop.last %}<|im_end|>{% endif %}"),
            "b<|im_end|>",
        ),
        (looping().replace("<|im_end|>", ""), "b</s>"),  # no model stops on <|im_start|>
        ("{% for m in messages %}{{ m.role }}:{{ m.content }}\n{% endfor %}", "b</s>"),
    ],
)
def test_the_answer_and_a_stop_token_are_learned(source, expected, encode, saved, qwen):
    record = {"messages": turns("a", "b"), "tools": with_call({})["tools"]}
    with pytest.warns(mmbpe.DataWarning) if "tools" not in source else contextlib.nullcontext():
        cache = encode(texts=[record], chat_template=saved(source))
    assert learned_in(cache, qwen[1]) == [[expected]]


@pytest.mark.parametrize(
    "body",
    [
        "{{ m.content }}",
        "{{ '>' + m.content | trim + '<' }}",
        "{{ (m.content + ' ') | trim }}",
        "{{ m.content }}{{ '!' if m.content == 'one' }}",
        "{{ m.content }}{{ '!' if 'n' in m.content }}",
        "{{ m.content }}{{ m.content | int }}",
        "{{ m.content }}{{ '!' if (m.content ~ '') | length > 8 }}",
        "{% set x %}{{ m.content }}{% endset %}{{ x }}{{ '!' if x == 'one' }}",
        "{{ m.content }}{{ '!' if m.content is string }}",
    ],
)
def test_a_template_that_looks_at_texts_is_run_for_each(body, encode, saved, qwen):
    source = looping(body)
    records = [{"messages": turns(*each)} for each in (("one", " 2\n"), ("a long text ", "one"))]
    cache = encode(texts=records, chat_template=saved(source))
    expected = [applied(qwen[1], record, chat_template=source)[0] for record in records]
    assert [ids.tolist() for ids in cache] == expected


@pytest.mark.parametrize(
    "body",
    [
        "{{ '' + m.content }}{% for c in m.tool_calls %}{{ c.function.arguments }}{% endfor %}",
        "{{ m.content or '' }}{% for c in m.tool_calls if m.content is none %}"
        "{{ '' + c.function.arguments }}{% endfor %}",
    ],
)
def test_a_call_is_spelled_as_the_template_needs(body, encode, saved, qwen):
    source = looping(body.replace("{% endfor %}", "{{ c.function.name }}{% endfor %}"))
    records = [with_call(each)["messages"] for each in ({"a": "b"}, '{"a":"b"}')]
    records[1][1]["content"] = None
    cache = encode(texts=records, chat_template=saved(source))
    assert [each[0] for each in learned_in(cache, qwen[1])] == ['{"a": "b"}weather<|im_end|>'] * 2


@pytest.mark.parametrize(
    "name",
    [
        "qwen3",
        "llama3_1",
        "mistral_medium_3_5",
        "laguna",
        "deepseekv3",
        "gemma4",
        "gptoss",
        "glm4moe",
    ],
)
def test_calls_as_openai_writes_them_come_out_right(name):
    found = verdicts(template(name))
    assert [each for each in found.values() if each[0] == "wrong"] == []
    assert found["plain"][0] == found["call"][0] == found["last call"][0] == "right"
