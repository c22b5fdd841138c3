"""The two dialects of regex, the portable spelling, and what a bad pattern is told."""

import random
import subprocess
import sys

import pytest
from pretokenize.regexes import our_words, random_regex, random_texts, their_words, tiktoken_matches
from support import odd_texts

from mmbpe.errors import Error, UsageError
from mmbpe.pretokenize.presets import PRESETS, stages_of
from mmbpe.pretokenize.regex.pattern import compiled

TIKTOKENS_CL100K = (
    r"'(?i:[sdmt]|ll|ve|re)|[^\r\n\p{L}\p{N}]?+\p{L}++|\p{N}{1,3}+"
    r"| ?[^\s\p{L}\p{N}]++[\r\n]*+|\s++$|\s*[\r\n]|\s+(?!\S)|\s"
)
OR_ANYTHING = r"|[^\n]|\n"  # tiktoken drops gaps
TEXTS = [*odd_texts(5, 150, 8), *random_texts(random.Random(5), 150)]
TEXTS += ["aß ss ſt ﬆ SS", "a{,}a{ aaaaa", "x-~]&b", "aB ac C\n", "12345\n\n"]


def test_presets_are_portable_as_they_stand():
    for name, stages in PRESETS.items():
        assert stages_of(name) == stages_of(stages) == stages
        assert tuple(compiled(stage).portable for stage in stages) == stages
    assert stages_of(TIKTOKENS_CL100K) == PRESETS["cl100k"]
    assert stages_of(["deepseek-v3", "a$"]) == (*PRESETS["deepseek-v3"], r"a\z")


@pytest.mark.parametrize(
    "source",
    [
        TIKTOKENS_CL100K,
        *PRESETS["o200k"],
        *[r"\d{1,3}+", r"\d{1,3}+\d", "a{2}?b?", "a{,2}b", r"\s+$", r"^\S+", r"(?m)^\S+|\s+$"],
        *["(?s)..", "(?s:a.)|b.", "(?i)ss|st", "a(?i)b|c", "(?x) a  b # why\n | c+ "],
        *[r"\pL+", r"\p{Script=Han}+", r"\xe9+\U0001F600?", "[a-c--b]+", "[]~-]+", r"\<\w+"],
        *[r"(?P<one>\S)(?P=one)", r"(?:^|\s)+\S", r"\S+\Z"],
    ],
)
def test_a_users_pattern_means_what_it_does_to_tiktoken(source):
    (portable,) = stages_of(source + OR_ANYTHING)
    texts = [text for text in TEXTS if r"\w" not in source or "½" not in text]
    expected = tiktoken_matches(source + OR_ANYTHING, texts)
    assert our_words(portable, texts) == expected
    assert their_words(portable, texts) == expected
    assert tiktoken_matches(portable, texts) == expected


@pytest.mark.parametrize(
    "source",
    [
        *[r"\d{1,3}+", "a{2}?b", "a{3,1}a", "a{,}|a{", r"\S+$", r"^\s*\S", r"\S\Z", "(?m:..)"],
        *["(?i:ss|st)", "(?i:[ß-à])", "(?i)ß", r"(?i:\p{Lu}+)", "(?:a(?i)b|c)", "(?x) a b #c\n"],
        *[r"\w+\b.", r"\h+|\R", r"\xc3\xa9+|\101\0|\e", "[[:alpha:][:^graph:]]+", "[a-b-c~~]+"],
        *[r"\p{Alnum}+", r"\p{^L}\P{^N}", r"\p{InCJKUnifiedIdeographs}+", r"(?<a>.)\k<a>", "a+*b"],
    ],
)
def test_a_files_pattern_means_what_it_does_to_tokenizers(source):
    pattern = compiled(source + OR_ANYTHING)
    expected = their_words(pattern.source, TEXTS)
    assert our_words(pattern.source, TEXTS) == expected
    assert their_words(pattern.portable, TEXTS) == expected
    assert tiktoken_matches(pattern.portable, TEXTS) == expected
    assert stages_of(pattern.portable) == (pattern.portable,)


def test_generated_patterns_are_respelled_once_and_for_all():
    rng = random.Random(6)
    for _ in range(100):
        (portable,) = stages_of(f"(?:{random_regex(rng, 1)})")
        texts = random_texts(rng, 20, 10)
        assert our_words(portable, texts) == their_words(portable, texts), portable
        assert stages_of(portable) == (compiled(portable).portable,) == (portable,)


@pytest.mark.parametrize(
    ("source", "told"),
    [
        ("ab(c", r"character 3\): this \( is never closed"),
        ("a)", "closes nothing"),
        ("[a-", r"\[ is never closed"),
        ("[z-a]", "backwards"),
        (r"[a-\d]", "cannot end in a class"),
        ("*a", "nothing before this"),
        ("a**", "one quantifier follows another"),
        ("a{3,1}", "larger than the second"),
        ("a{999999}", "at most 100,000"),
        ("(?:a{1000}){1000}", "at most 100,000"),
        ("^*", "cannot be repeated"),
        (r"\p{Klingon}", "no property 'Klingon'"),
        (r"\p{L", "no closing"),
        ("a\\", "nothing follows"),
        (r"a\Kb", r"\\K is malformed or not supported"),
        (r"\x{110000}", "no such code point"),
        (r"\ud83d", "surrogate"),
        (r"(a)\2", "no group 2"),
        ("(?z)a", "flag z"),
        ("(?(1)a|b)", "kind of group"),
        ("(" * 500, "nest"),
        ("[" * 5000, "nest"),
        ("\x1b[31m\n(", r"\\x1b\[31m\\n"),
    ],
    ids=lambda value: ascii(value[:20]),
)
def test_a_bad_regex_is_told_what_and_where(source, told):
    with pytest.raises(UsageError, match=told) as caught:
        stages_of(source)
    assert str(caught.value).isprintable()
    assert len(str(caught.value)) < 200


def test_a_bad_regex_in_a_file_is_no_usage_error():
    with pytest.raises(Error, match="never closed") as caught:
        compiled("(a")
    assert not isinstance(caught.value, UsageError)


@pytest.mark.parametrize("name", ["gpt-2", "gpt4", "GPT2", "cl100k_base", "qwen2.5"])
def test_a_mistyped_name_lists_the_presets(name):
    with pytest.raises(UsageError, match="gpt2, cl100k, o200k"):
        stages_of(name)


@pytest.mark.parametrize("pattern", ["", [], None, [b"a"], 5])
def test_what_is_no_pattern_is_refused(pattern):
    with pytest.raises(UsageError, match="name or a regex"):
        stages_of(pattern)


def test_a_preset_needs_neither_regex_nor_unicodedata():
    script = (
        "import sys; sys.modules['regex'] = sys.modules['unicodedata'] = None\n"
        "from mmbpe.pretokenize import presets; from mmbpe.pretokenize.regex import pattern\n"
        "print(pattern.compiled(*presets.stages_of('o200k')).split(b'fooBar', [0, 6])[0])"
    )
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "[0 3 6]\n"
