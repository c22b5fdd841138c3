r"""Reads the parts of a regex that stand for one character: a, \n, \p{L}, [^\s\d].

Under (?i), tiktoken folds one character to one. Oniguruma also folds one to several, ß to ss, and
back.
"""

from functools import cache

from mmbpe.pretokenize import unicode
from mmbpe.pretokenize.regex.cursor import Cursor, spell_code, spell_set
from mmbpe.pretokenize.regex.syntax import Chain, Choice, Node, OneOf, chain, choice
from mmbpe.pretokenize.unicode import CharacterSet, complement, property_set

# Engines disagree on \w. These say what tokenizers means by it, inside brackets and outside.
_WORD_IN_BRACKETS = r"\p{Alphabetic}\p{M}\p{Nd}\p{Pc}"
WORD = _WORD_IN_BRACKETS + r"\x{B2}\x{B3}\x{B9}\x{BC}-\x{BE}"

_CONTROLS = {"t": 9, "n": 10, "v": 11, "f": 12, "r": 13, "a": 7, "e": 27}
_SHORTHANDS = {"s": "space", "d": "digit", "w": "word", "h": "xdigit"}
_POSIX = "alnum|alpha|ascii|blank|cntrl|digit|graph|lower|print|punct|space|upper|word|xdigit"
_NOT_IN_TIKTOKEN = {*_POSIX.split("|"), "unknown", "surrogate"}

_LONGEST_FOLD = 3


def read_class_escape(cursor: Cursor, *, in_brackets: bool) -> CharacterSet | None:
    r"""\s, \W, \p{L} and their like, or None if something else comes next."""
    start = cursor.at
    if found := cursor.take_match(r"\\([sdwhSDWH])"):
        letter, negated = found[1].lower(), found[1].isupper()
        bare_word = letter == "w" and not in_brackets
        characters = property_set(r"\w" if bare_word else _SHORTHANDS[letter])
        if letter in "wh":
            members = WORD if bare_word else _WORD_IN_BRACKETS if letter == "w" else "0-9A-Fa-f"
            bracketed = f"[{'^' * negated}{members}]"
            cursor.respell(start, members if in_brackets and not negated else bracketed)
        return complement(characters) if negated else characters
    found = cursor.take_match(r"\\([pP])\{(\^?)([^}]*)\}")
    if not found and not cursor.oniguruma:
        found = cursor.take_match(r"\\([pP])()([A-Za-z])")
    if not found:
        if cursor.source.startswith((r"\p{", r"\P{"), start):
            cursor.fail("this property has no closing }", start)
        return None
    negated, name = (found[1] == "P") != bool(found[2]), found[3]
    if not cursor.oniguruma:
        name = _bare_property(name)
    key = unicode.canonical_name(name)
    if key is None:
        cursor.fail(f"Unicode 16 has no property {found[3]!r}; try L, Nd or Han", start)
    characters = property_set(r"\w" if key == "word" and not in_brackets else key)
    characters = complement(characters) if negated else characters
    is_block = key.startswith("in") and not key.startswith(("inherited", "inscriptional"))
    if is_block or key in _NOT_IN_TIKTOKEN:
        cursor.respell(start, spell_set(characters))
    else:
        cursor.respell(start, rf"\{'P' if negated else 'p'}{{{name}}}")
    return characters


def _bare_property(name: str) -> str:
    """Han for Script=Han, sc:Han and IsHan, which only tiktoken reads."""
    kind, _, value = name.replace(":", "=").partition("=")
    if kind.lower().replace("_", "").strip() in ("sc", "script", "gc", "generalcategory"):
        return value.strip()
    return name if unicode.canonical_name(name) else name.removeprefix("Is")


def read_character(cursor: Cursor) -> int:
    """A character as it stands, or an escape for one."""
    start = cursor.at
    code = _read_escape(cursor, start) if cursor.take("\\") else ord(cursor.take_any())
    if code >= unicode.CODE_POINTS:
        cursor.fail("there is no such code point", start)
    if 0xD800 <= code < 0xE000:
        cursor.fail(r"a surrogate is no character; write the code point, as in \x{1F600}", start)
    return code


def _read_escape(cursor: Cursor, start: int) -> int:
    if found := cursor.take_match(r"x\{(?a:[\dA-Fa-f]{1,8})\}|u[0-9A-Fa-f]{4}|x[0-7][0-9A-Fa-f]"):
        return int(found[0].strip("xu{}"), 16)
    letter = cursor.peek()
    if not letter:
        cursor.fail("nothing follows the backslash", start)
    if letter in "tnvfr":
        return _CONTROLS[cursor.take_any()]
    if letter in r"\.+*?()|[]{}^$#&-~/'" + '"':
        return ord(cursor.take_any())
    code = _read_unportable_escape(cursor, start)
    cursor.respell(start, spell_code(code))
    return code


def _read_unportable_escape(cursor: Cursor, start: int) -> int:
    if cursor.oniguruma and (
        found := cursor.take_match(r"(?i:x[c-f][0-9a-f](?:\\x[89ab][0-9a-f])+)")
    ):
        try:  # to Oniguruma these are the bytes of one character
            return ord(bytes.fromhex(found[0].replace("\\", "").replace("x", "")).decode())
        except ValueError:
            cursor.fail("these bytes are not UTF-8", start)
    if found := cursor.take_match("x([0-9A-Fa-f]{1,2})"):
        code = int(found[1], 16)
    elif found := cursor.take_match("[0-7]{1,3}"):
        code = int(found[0], 8)
    elif found := cursor.take_match("c([A-Za-z])"):
        code = ord(found[1]) % 32
    elif not cursor.oniguruma and (found := cursor.take_match(r"U[0-9A-Fa-f]{8}|u\{[0-9A-Fa-f]+}")):
        code = int(found[0].strip("uU{}"), 16)
    else:
        letter = cursor.take_any()
        if letter == "b":  # outside brackets it never gets here
            return 8
        if letter.isascii() and letter.isalnum() and letter not in _CONTROLS:
            cursor.fail(rf"the escape \{letter} is malformed or not supported", start)
        return _CONTROLS.get(letter, ord(letter))
    if cursor.oniguruma and code > 127:
        cursor.fail(f"this is a byte, not a character; write {spell_code(code)}", start)
    return code


def read_brackets(cursor: Cursor) -> tuple[CharacterSet, bool]:
    """The members of the class that opens here, and whether it is negated."""
    start = cursor.at
    cursor.take("[")
    negated = cursor.take("^")
    characters = _read_members(cursor, start, first=True)
    while not cursor.take("]"):
        operator = cursor.take_any() + cursor.take_any()
        other = _read_members(cursor, start, first=False)
        if operator == "--":
            other = complement(other)
        characters = unicode.intersection(characters, other)
        cursor.count(1, characters)
        if operator == "--" and cursor.peek() == "]":
            cursor.respell(start + 1 + negated, spell_set(characters)[1:-1])
    return characters, negated


def _read_members(cursor: Cursor, opening: int, *, first: bool) -> CharacterSet:
    """The union of all up to the closing bracket or a set operator."""
    operators = ("&&",) if cursor.oniguruma else ("&&", "--")
    members: list[CharacterSet] = []
    while (first and not members) or not cursor.source.startswith(("]", *operators), cursor.at):
        start = cursor.at
        if not cursor.peek():
            cursor.fail(r"this [ is never closed; write \[ for the character", opening)
        if (inner := _read_inner_class(cursor)) is not None:
            cursor.count(0, inner)
            members.append(inner)
            continue
        low = high = _read_member_character(cursor)
        if not cursor.source.startswith(operators, cursor.at) and cursor.take_match(r"-(?=[^\]])"):
            if _read_inner_class(cursor) is not None:
                cursor.fail(r"a range cannot end in a class; write \- for a hyphen", start)
            high = _read_member_character(cursor)
        if high < low:
            cursor.fail("this range runs backwards", start)
        members.append((low, high + 1))
        cursor.count(0, members[-1])
    return unicode.union(*members)


def _read_member_character(cursor: Cursor) -> int:
    start = cursor.at
    code = read_character(cursor)
    # A bare hyphen or tilde could join its neighbour in a range or in one of tiktoken's operators.
    before, bare, after = (cursor.source[at : at + 1] for at in (start - 1, start, start + 1))
    at_edge = after == "]" or before == "[" or cursor.source.endswith("[^", 0, start)
    if bare in "-~" and (bare in (before, after) or (bare == "-" and not at_edge)):
        cursor.respell(start, "\\" + bare)
    return code


def _read_inner_class(cursor: Cursor) -> CharacterSet | None:
    start = cursor.at
    if found := cursor.take_match(rf"\[:(\^?)({_POSIX}):\]"):
        characters = property_set("[[:punct:]]" if found[2] == "punct" else found[2])
        characters = complement(characters) if found[1] else characters
        cursor.respell(start, spell_set(characters))
        return characters
    if cursor.peek() == "[":
        characters, negated = read_brackets(cursor)
        return complement(characters) if negated else characters
    return read_class_escape(cursor, in_brackets=True)


def _any_case(character: str) -> OneOf:
    return OneOf(unicode.set_of(unicode.cases_of(character)))


def simply_folded(text: str) -> Node:
    return chain(*map(_any_case, text))


def _key(text: str) -> str:
    return "".join(unicode.cases_of(character)[0] for character in text)


@cache
def _characters_by_fold() -> dict[str, str]:
    characters: dict[str, str] = {}
    for character, fold in unicode.long_folds().items():
        characters[_key(fold)] = characters.get(_key(fold), "") + character
    return characters


def fully_folded(text: str) -> Node:
    """Like Oniguruma, takes the folds from left to right, and none that overlap."""
    parts: list[Node] = []
    while text:
        size, part = 1, simply_folded(text[0])
        if fold := unicode.long_folds().get(text[0]):
            part = choice(part, simply_folded(fold))
        for length in range(min(_LONGEST_FOLD, len(text)), 1, -1):
            if characters := _characters_by_fold().get(_key(text[:length])):
                size = length
                part = choice(simply_folded(text[:length]), OneOf(unicode.set_of(characters)))
                break
        parts.append(part)
        text = text[size:]
    return chain(*parts)


def long_folds_in(characters: unicode.CharacterSet) -> list[Node]:
    """The texts of several characters that a class with these members also matches."""
    folds = unicode.long_folds()
    found = [fold for one, fold in folds.items() if unicode.contains(characters, ord(one))]
    return [simply_folded(fold) for fold in dict.fromkeys(found)]


def spell(node: Node) -> str:
    """A tree of folded characters as a regex that needs no (?i)."""
    if isinstance(node, Chain):
        return "".join(map(spell, node.parts))
    if isinstance(node, Choice):
        return f"(?:{'|'.join(map(spell, node.parts))})"
    assert isinstance(node, OneOf)
    return spell_set(node.characters)
