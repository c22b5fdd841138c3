"""Lists and objects that a table holds as text: in JSON, or as Python or numpy print them."""

import ast
import json
import re
from typing import Any

_TOKEN = re.compile(
    r"""'(?:[^'\\]|\\.)*+'|"(?:[^"\\]|\\.)*+"|array\(|,\s*dtype=[^)]*\)|[-+.\w]+|\S""", re.DOTALL
)


def as_json(text: str) -> str:
    """`null` if it is no literal. numpy leaves out commas, and puts `array(` around a list."""
    tokens: list[str] = []
    for token in _TOKEN.findall(text):
        token = "(" if token == "array(" else ")" if token[0] == "," and token[-1] == ")" else token
        if tokens and tokens[-1] not in "([{,:" and token not in ")]},:":
            tokens.append(",")
        tokens.append("None" if token == "nan" else token)
    try:
        return json.dumps(ast.literal_eval("".join(tokens)))
    except (ValueError, SyntaxError, TypeError):
        return "null"


def without_nulls(value: Any) -> Any:
    """A table gives each object the keys of all the others, as nulls."""
    if type(value) is dict:
        return {key: without_nulls(item) for key, item in value.items() if item is not None}
    return list(map(without_nulls, value)) if type(value) is list else value
