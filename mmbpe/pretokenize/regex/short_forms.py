"""The anchors and escapes that engines read differently, each in syntax that all read alike."""

from mmbpe.pretokenize.regex.class_parser import WORD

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


def short_forms(*, oniguruma: bool, multiline: bool) -> dict[str, str]:
    if oniguruma:
        return _ONIGURUMA_FORMS
    return _MULTILINE_FORMS if multiline else _TIKTOKEN_FORMS
