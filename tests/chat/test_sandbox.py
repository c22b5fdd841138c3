"""A template that misbehaves is stopped, with a message."""

import pytest
from chat.chats import turns

import mmbpe

LOOP = "{% for m in messages %}{{ m.content + eos_token }}{% endfor %}"
BIG = "{% set big = 'a' * 1000000 %}"


def repeated(start, step):
    return (
        f"{{% set n = namespace(x={start}) %}}"
        f"{{% for _ in range(26) %}}{{% set n.x = {step} %}}{{% endfor %}}"
    )


@pytest.fixture
def run(encode, saved, monkeypatch):
    """Runs `code` for the second record only, so the trials pass."""
    monkeypatch.setattr("mmbpe.chat.limits.SECONDS", 0.2)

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
    "code",
    [
        "{% for _ in range(9999) %}{% for _ in range(9999) %}{% endfor %}{% endfor %}",
        BIG + "{% for _ in range(99999) if 'ab' in big %}{% endfor %}",
        "{% macro f(n) %}{% if n %}{{ f(n - 1) + f(n - 1) }}{% endif %}{% endmacro %}{{ f(26) }}",
        BIG + "{{ (['ab'] * 99999) | select('in', big) | list }}",
        "{{ 'a' * 10**8 }}",
        "{{ 9 ** 99999 }}",
        BIG + "{% for _ in range(99) %}{{ big }}{% endfor %}",
        BIG + "{% set x %}{% for _ in range(99) %}{{ big }}{% endfor %}{% endset %}",
        BIG + "{% set x = [big] * 99 %}",
        BIG + "{% set x = big.replace('a', 'b' * 99) %}",
        BIG + "{% set x = range(99) | join(big) %}",
        BIG + "{% set x = big.join('b' * 99) %}",
        "{% set x = 'a' | center(10**8) %}",
        "{% set x = 'a'.ljust(10**8) %}",
        "{% set x = '%99999999d' % 1 %}",
        "{% set x = '{:{}}'.format(1, 10**8) %}",
        "{% set x = [1] | tojson(indent=10**8) %}",
        repeated("'a'", "n.x + n.x"),
        repeated("'a'", "n.x ~ n.x"),
        repeated("'a'", "[n.x, n.x]"),
        repeated("'a'", "n.x | tojson"),
        repeated("3", "n.x * n.x"),
    ],
)
def test_time_and_size_are_bounded(code, run):
    with pytest.raises(mmbpe.Error, match=r"item 2: the chat template (ran for|made).*the limit"):
        run(code)


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("\n{% for m in messages %}", "not valid Jinja, at line 2"),
        ("{{ messages | unknown }}", "not valid Jinja"),
        ("{{ 'a' * 10**8 }}" + LOOP, "made more than .* on a trial"),
        ("{{ raise_exception('Never') }}" + LOOP, "Never"),
    ],
)
def test_a_template_that_cannot_work_is_refused_at_once(source, message, encode, saved):
    with pytest.raises(mmbpe.Error, match=message):
        encode(texts=iter(lambda: pytest.fail("a record was read"), 0), chat_template=saved(source))
