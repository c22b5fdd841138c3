"""The frozen table is Unicode 16 as tokenizers sees it."""

import random

import pytest
from pretokenize.regexes import our_words, their_words

from mmbpe.pretokenize import unicode

POSIX = "alnum alpha ascii blank cntrl digit graph lower print punct space upper word xdigit"
NAMES = "L Lu LC M Nd P Sc Zs Cf Cn Co Han Latn Greek Garay Common Unknown Emoji Any InThai"
CLASSES = [rf"\p{{{name}}}" for name in [*NAMES.split(), *POSIX.split(), "White_Space", "^Ll"]]
CLASSES += [f"[[:{name}:]]" for name in POSIX.split()]
CLASSES += [r"\w", r"[\w]", r"\W", r"[^\W]", r"\s", r"\d", r"\h", r"(?i:[\p{Lt}a-z])", "(?i:[^k])"]


def size(characters):
    return sum(high - low for low, high in unicode.ranges(characters))


def test_known_sizes():
    sizes = [size(unicode.property_set(name)) for name in ("L", "N", "space")]
    assert sizes == [141_028, 1_911, 25]


@pytest.mark.parametrize(
    ("source", "character", "matches"),
    [
        (r"\p{L}", "\u1c89", True),
        (r"\p{L}", "\u088f", False),
        (r"\s", "\x1c", False),
        ("(?i:s)", "\u017f", True),
        ("(?i:i)", "\u0130", False),
    ],
)
def test_characters_that_other_tables_get_wrong(source, character, matches):
    assert len(our_words(source, [f"-{character}-"])[0]) == (3 if matches else 1)


def test_classes_match_as_in_tokenizers():
    codes = [*range(0x500), *range(0x2000, 0x2200), *range(0x10D40, 0x10D90), 0x10FFFF]
    codes += random.Random(0).sample(range(0x20000), 2000)
    # Between two neighbours of the other kind, a character is a word of its own.
    texts = [
        between.join(chr(code) for code in codes if not 0xD800 <= code < 0xE000)
        for between in "a\0"
    ]
    for source in CLASSES:
        assert our_words(source, texts) == their_words(source, texts), source


def test_set_operations_agree_with_pythons():
    rng = random.Random(0)
    for _ in range(200):
        one, other = (set(map(chr, rng.sample(range(12), rng.randint(0, 8)))) for _ in range(2))
        first, second = unicode.set_of(one), unicode.set_of(other)
        assert unicode.union(first, second) == unicode.set_of(one | other)
        difference = unicode.intersection(first, unicode.complement(second))
        assert {chr(c) for c in range(20) if unicode.contains(difference, c)} == one - other
