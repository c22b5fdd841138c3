"""What literal text and classes match under (?i).

tiktoken folds one character to one. Oniguruma also folds one to several, ß to ss, and back.
"""

from functools import cache

from mmbpe.pretokenize import unicode
from mmbpe.pretokenize.regex.cursor import spell_set
from mmbpe.pretokenize.regex.syntax import Chain, Choice, Node, OneOf, chain, choice

_LONGEST_FOLD = 3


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
    """A tree from this module as a regex that needs no (?i)."""
    if isinstance(node, Chain):
        return "".join(map(spell, node.parts))
    if isinstance(node, Choice):
        return f"(?:{'|'.join(map(spell, node.parts))})"
    assert isinstance(node, OneOf)
    return spell_set(node.characters)
