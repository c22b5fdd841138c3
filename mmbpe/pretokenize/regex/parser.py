"""Parses a regex to a tree, and respells it so that other engines read it as we do.

A user's pattern is in tiktoken's dialect, and tokenizer.json's is in Oniguruma's. The portable
spelling means the same in both, and differs from the source only where it has to.
"""

from dataclasses import dataclass, replace
from functools import cache
from typing import NamedTuple

from mmbpe.pretokenize import unicode
from mmbpe.pretokenize.limits import MOST_REGEX_PARTS, require_within
from mmbpe.pretokenize.regex.class_parser import (
    WORD,
    fully_folded,
    long_folds_in,
    read_brackets,
    read_character,
    read_class_escape,
    simply_folded,
    spell,
)
from mmbpe.pretokenize.regex.cursor import Cursor, spell_set
from mmbpe.pretokenize.regex.syntax import (
    Atomic,
    Backreference,
    Capture,
    Choice,
    Look,
    Node,
    OneOf,
    Repeat,
    chain,
    choice,
    parts_of,
    required_rounds,
    walk,
)

_MOST_REPEATS = 100_000  # Oniguruma's limit
_MOST_NESTING = 50
_QUANTIFIER = r"[?*+]|\{(?:([0-9]+)(,?)([0-9]*)|,([0-9]+))\}"

# The anchors and escapes that engines read differently, each in syntax that all read alike.
ANYTHING = r"[\s\S]"
_W = f"[{WORD}]"

_SHORT_FORMS = {
    r"\b": f"(?:(?<={_W})(?!{_W})|(?<!{_W})(?={_W}))",
    r"\B": f"(?:(?<={_W})(?={_W})|(?<!{_W})(?!{_W}))",
    r"\R": r"(?:\r\n|\r(?!\n)|[\n\v\f\x{85}\x{2028}\x{2029}])",
    r"\N": r"[^\n]",
    r"\O": ANYTHING,
}
_LINE_END = r"(?![^\n])"
_ONIGURUMA_FORMS = _SHORT_FORMS | {
    "^": rf"(?:\A|(?<=\n)(?={ANYTHING}))",
    "$": _LINE_END,
    r"\Z": r"(?=\n?\z)",
}
_TIKTOKEN_FORMS = _SHORT_FORMS | {
    "^": r"\A",
    "$": r"\z",
    r"\Z": r"(?=\n*\z)",
    r"\<": f"(?<!{_W})(?={_W})",
    r"\>": f"(?<={_W})(?!{_W})",
}
_MULTILINE_FORMS = _TIKTOKEN_FORMS | {"^": r"(?<![^\n])", "$": _LINE_END}


class Parsed(NamedTuple):
    tree: Node
    portable: str


@dataclass(frozen=True)
class _Flags:
    ignore_case: bool = False
    dot_takes_newline: bool = False
    multiline: bool = False
    verbose: bool = False


def parse(source: str, *, oniguruma: bool) -> Parsed:
    """Raises BadPattern, which says what is wrong and where."""
    parser = _Parser(source, oniguruma=oniguruma)
    tree = parser.read_all()
    require_within(MOST_REGEX_PARTS, parts_of(tree), "A regex has {} parts")
    if parser.needs_cases_spelled:
        parser = _Parser(source, oniguruma=oniguruma, spell_cases=True)
        parser.read_all()
    return Parsed(tree, parser.portable())


@cache
def _expanded(form: str) -> Node:
    return parse(form, oniguruma=True).tree


def _has_bare_look(node: Node) -> bool:
    if isinstance(node, Choice):
        return any(map(_has_bare_look, node.parts))
    return isinstance(node, Look)


class _Parser(Cursor):
    def __init__(self, source: str, *, oniguruma: bool, spell_cases: bool = False) -> None:
        super().__init__(source, oniguruma=oniguruma)
        self.spell_cases = spell_cases  # write [Aa] for (?i:a)
        self.needs_cases_spelled = False  # engines disagree on something under (?i)
        self.flags = _Flags()
        self.depth = 0
        self.group_names: list[str | None] = []
        self.references: list[tuple[int, int]] = []  # a group's number, and where it is used

    def read_all(self) -> Node:
        try:
            tree = self._alternatives()
        except RecursionError:
            self.fail("its classes nest too deeply", 0)
        if self.peek():
            self.fail(r"this ) closes nothing; write \) for the character", self.at)
        for number, at in self.references:
            if number > len(self.group_names):
                self.fail(f"there is no group {number} to refer to", at)
        return tree

    def _alternatives(self) -> Node:
        options = [self._sequence()]
        while self.take("|"):
            self.count(1)
            options.append(self._sequence())
        return choice(*options)

    def _sequence(self) -> Node:
        parts: list[Node] = []
        opening = self.at
        while self._skip_comments() not in ("", "|", ")"):
            start = self.at
            self.count(1)
            if found := self.take_match(r"\(\?([a-zA-Z]*)(?:-([a-zA-Z]*))?\)"):
                self._set_flags(found[1], found[2] or "", start, "")
                # Past the head of the regex, Oniguruma lets the flags open a group of their own.
                if start > 0:
                    self.needs_cases_spelled |= "i" in found[0]
                if self.oniguruma and start > opening:
                    self.respell(start, "(?:")
                    parts.append(self._nested(start))
                    self.insert(")")
            else:
                atom = self._atom()
                new = () if self.source[start] == "(" else walk(atom)  # a group's are counted
                self.count(0, *(node.characters for node in new if isinstance(node, OneOf)))
                parts.append(self._quantified(atom, start))
        return chain(*parts)

    def _skip_comments(self) -> str:
        """Move to the next character that means something, and return it."""
        start = self.at
        comment = r"\(\?#[^)]*\)" + r"|[ \t\n\r\f]|#[^\n]*" * self.flags.verbose
        if self.take_match(f"(?:{comment})+"):
            self.respell(start, "")
        return self.peek()

    def _set_flags(self, on: str, off: str, start: int, scope: str) -> None:
        """Apply (?on-off), or (?on-off: if `scope` is the colon. Only i stays in the spelling."""
        names = {"i": "ignore_case", "x": "verbose", "m": "dot_takes_newline"}
        if not self.oniguruma:
            names |= {"m": "multiline", "s": "dot_takes_newline"}
            on = on.replace("u", "")  # always on
        for letter in on + off:
            if letter not in names:
                self.fail(f"the flag {letter} is not supported, only {', '.join(names)}", start)
            self.flags = replace(self.flags, **{names[letter]: letter not in off})
        kept = "" if self.spell_cases else "-i" if "i" in off else "i" if "i" in on else ""
        self.respell(start, f"(?{kept}:" if scope else f"(?{kept})" if kept else "")

    def _quantified(self, node: Node, start: int) -> Node:
        stacked = 0
        while self._skip_comments():
            body, at = self.portable(start), self.at
            found = self.take_match(_QUANTIFIER)
            if not found:
                break
            body = self._repeatable(node, body, at)
            if stacked and not self.oniguruma:
                self.fail("one quantifier follows another; put the first in (?:...)", at)
            spelling = found[0].replace("{,", "{0,")
            least, most = {"?": (0, 1), "*": (0, None), "+": (1, None)}.get(spelling, (0, None))
            is_count = spelling.startswith("{")
            if is_count:
                least = int(found[1] or 0)
                most = (
                    int(upper) if (upper := found[3] or found[4]) else None if found[2] else least
                )
            if max(least * required_rounds(node), most or 0) > _MOST_REPEATS:
                self.fail(f"a count, times those inside it, is at most {_MOST_REPEATS:,}", at)
            possessive = most is not None and most < least
            if most is not None and possessive:
                if not self.oniguruma:
                    self.fail("the first count is larger than the second", at)
                least, most, spelling = most, least, f"{{{most},{least}}}"
            # To Oniguruma, {2}? and {1,3}+ are two quantifiers each.
            is_exact = is_count and "," not in spelling
            lazy = not (possessive or (is_exact and self.oniguruma)) and self.take("?")
            possessive |= not (lazy or (is_count and self.oniguruma)) and self.take("+")
            node = Repeat(node, least, most, lazy)
            spelling = (f"(?:{body})" if stacked else body) + spelling + "?" * (lazy > is_exact)
            if possessive and not is_count:
                node, spelling = Atomic(node), spelling + "+"
            elif possessive and (self.depth or self.peek() not in ("", "|")):
                # At the end of the regex nothing could make it give anything back.
                node, spelling = Atomic(node), f"(?>{spelling})"
            self.respell(start, spelling)
            if (stacked := stacked + 1) > _MOST_NESTING:
                self.fail(f"more than {_MOST_NESTING} quantifiers follow one another", at)
        return node

    def _repeatable(self, node: Node, spelling: str, at: int) -> str:
        """A spelling of `node` that every engine lets a quantifier follow."""
        if isinstance(node, Look):
            if not spelling.startswith(("(?:", "(?i:", "(?-i:")):
                self.fail("an anchor or a lookaround cannot be repeated", at)
            spelling = f"{spelling[:-1]}|{spell_set(())})"  # tiktoken wants more than a lookaround
        if spelling.startswith("(?:") and _has_bare_look(node):
            # Oniguruma wants the group to set a flag.
            ignores_case = self.flags.ignore_case and not self.spell_cases
            spelling = ("(?i:" if ignores_case else "(?-i:") + spelling[3:]
        return spelling

    def _atom(self) -> Node:
        start = self.at
        of_tiktoken = _MULTILINE_FORMS if self.flags.multiline else _TIKTOKEN_FORMS
        for short, form in (_ONIGURUMA_FORMS if self.oniguruma else of_tiktoken).items():
            if self.take(short):
                self.respell(start, form)
                self.needs_cases_spelled |= self.flags.ignore_case and "[" in form
                return _expanded(form)
        if found := self.take_match(r"\\[Az]"):
            return Look(OneOf(unicode.EVERYTHING), behind=found[0] == r"\A", negated=True)
        if self.take_match(_QUANTIFIER):
            self.fail("there is nothing before this to repeat", start)
        if self.take("."):
            if not self.flags.dot_takes_newline:
                return OneOf(unicode.complement(unicode.set_of("\n")))
            self.respell(start, ANYTHING)
            self.needs_cases_spelled |= self.flags.ignore_case
            return OneOf(unicode.EVERYTHING)
        if found := self.take_match(r"\\([1-9])(?![0-9])|\\k<(\w+)>|\(\?P=(\w+)\)"):
            return self._backreference(found[1] or found[2] or found[3], start)
        if self.take("("):
            return self._group(start)
        if self.peek() == "[":
            return self._brackets(start)
        characters = read_class_escape(self, in_brackets=False)
        if characters is None:
            return self._literal(start)
        if self.flags.ignore_case:
            # Only tiktoken folds it, unless it is respelled in brackets.
            folds = unicode.in_any_case(characters) != characters
            self.needs_cases_spelled |= folds or self.portable(start).startswith("[")
        return OneOf(characters)

    def _backreference(self, name: str, start: int) -> Node:
        if name in self.group_names:
            number = self.group_names.index(name) + 1
        elif not name.isdecimal() or not (number := int(name)):
            self.fail(f"there is no group {name} to refer to", start)
        self.references.append((number, start))
        reference = rf"\{number}" if number < 10 else rf"\k<{number}>"
        if self.spell_cases and self.flags.ignore_case:
            reference = f"(?i:{reference})"
        self.respell(start, f"(?:{reference})" if self.peek().isdecimal() else reference)
        return Backreference(number, self.flags.ignore_case)

    def _group(self, start: int) -> Node:
        outer_flags = self.flags
        node: Node
        if found := self.take_match(r"\?(<?)([=!])"):
            node = Look(self._nested(start), behind=bool(found[1]), negated=found[2] == "!")
        elif self.take("?>"):
            node = Atomic(self._nested(start))
        elif found := self.take_match(r"\?([a-zA-Z]*)(?:-([a-zA-Z]*))?:"):
            self._set_flags(found[1], found[2] or "", start, ":")
            node = self._nested(start)
        elif (found := self.take_match(r"\?P?<(\w+)>|\?'(\w+)'")) or self.peek() != "?":
            self.group_names.append(found[1] or found[2] if found else None)
            number = len(self.group_names)
            self.respell(start, "(")
            node = Capture(self._nested(start), number)
        else:
            self.fail("this kind of group is malformed or not supported", start)
        if not self.take(")"):
            self.fail(r"this ( is never closed; write \( for the character", start)
        self.flags = outer_flags
        return node

    def _nested(self, start: int) -> Node:
        self.depth += 1
        if self.depth > _MOST_NESTING:
            self.fail(f"groups nest more than {_MOST_NESTING} deep", start)
        node = self._alternatives()
        self.depth -= 1
        return node

    def _brackets(self, start: int) -> Node:
        members, negated = read_brackets(self)
        characters = unicode.in_any_case(members) if self.flags.ignore_case else members
        node: Node = OneOf(unicode.complement(characters) if negated else characters)
        if self.flags.ignore_case:
            if not negated and (folds := long_folds_in(characters)):
                self.needs_cases_spelled = True
                node = choice(node, *folds) if self.oniguruma else node
            if self.spell_cases and node != OneOf(members):
                self.respell(start, spell(node))
        return node

    def _literal(self, start: int) -> Node:
        character = chr(read_character(self))
        if self.source[start] == "{":
            self.respell(start, r"\{")
        if not self.flags.ignore_case:
            return OneOf(unicode.set_of(character))
        # Oniguruma folds a run of letters as a whole, so that (?i:ss) matches ß.
        text = character
        while letter := self.take_match(rf"[^\W\d](?!{_QUANTIFIER})"):
            text += letter[0]
            self.count(1)
        node = simply_folded(text)
        if (folded := fully_folded(text)) != node:
            self.needs_cases_spelled = True
            node = folded if self.oniguruma else node
        if self.spell_cases:
            self.respell(start, spell(node))
        return node
