"""A template that misbehaves is stopped, with a message."""

import re

import psutil
import pytest
from chat.chats import turns

import mmbpe

LOOP = "{% for m in messages %}{{ m.content + eos_token }}{% endfor %}"
BIG = "{% set big = 'a' * (messages | length * 500000) %}"  # no constant, to compile quickly


@pytest.fixture
def run(encode, saved, monkeypatch):
    """Runs `code` for the second record only, so the trials pass."""
    monkeypatch.setattr("mmbpe.chat.process.SECONDS", 0.5)

    def run(code):
        source = f"{{% if messages[0].content == 'go' %}}{code}{{% endif %}}{LOOP}"
        records = [turns("a", "b"), turns("go", "b")]
        encode(texts=records, chat_template=saved(source), on_error="fail")

    return run


@pytest.mark.parametrize(
    "code",
    [
        "{{ ''.__class__.__name__ }}",
        "{{ raise_exception.__globals__.keys() }}",
        "{{ namespace().__class__.__name__ }}",
        "{{ '{0.__class__.__name__}'.format(messages) }}",
        "{{ messages.append(1) }}",
        "{{ messages[0].update(a=1) }}",
        "{% include 'other.jinja' %}",
        "{% macro f() %}{{ f() }}{% endmacro %}{{ f() }}",
        "{{ lipsum(1) }}",
    ],
)
def test_what_the_sandbox_forbids(code, run):
    with pytest.raises(mmbpe.Error, match="item 2: the chat template rejects it"):
        run(code)


@pytest.mark.parametrize(
    ("code", "fault"),
    [
        (BIG + "{% for _ in range(99999) if 'ab' in big %}{% endfor %}", "ran"),
        ("{% set n = 1500000 %}{{ ('ā' * n).strip('Ă' * n ~ 'ā') }}", "ran"),
        ("{{ messages[0].role * 10**9 }}", "took"),
        (
            BIG + "{% set n = namespace(p=0) %}"
            "{% for i in range(99999) %}{% set n.p = [n.p, big ~ i] %}{% endfor %}",
            "took",
        ),
        (BIG + "{% for _ in range(5) %}{{ big }}{% endfor %}", "wrote"),
    ],
)
def test_time_and_memory_are_bounded(code, fault, run):
    before = psutil.Process().children()
    with pytest.raises(mmbpe.Error, match=f"item 2: the chat template {fault} .*the limit"):
        run(code)
    assert set(psutil.Process().children()) <= set(before)


def test_a_long_conversation_names_its_budget(encode):
    records = [turns("a", "b"), turns("the cat sat. " * 250_000, "b")]
    with pytest.raises(mmbpe.Error, match="for a record of texts that is read whole") as caught:
        encode(texts=records, memory="256M")
    assert (
        len(encode(texts=records, memory=re.search(r"--memory (\w+)", str(caught.value))[1])) == 2
    )


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("\n{% for m in messages %}", "not valid Jinja, at line 2"),
        ("{{ messages | unknown }}", "not valid Jinja"),
        ("{{ eos_token * 10**9 }}" + LOOP, "took more than .* on a trial"),
        ("{{ raise_exception('Never') }}" + LOOP, "Never"),
    ],
)
def test_a_template_that_cannot_work_is_refused_at_once(source, message, encode, saved):
    with pytest.raises(mmbpe.Error, match=message):
        encode(texts=iter(lambda: pytest.fail("a record was read"), 0), chat_template=saved(source))
