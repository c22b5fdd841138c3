"""A template's output as a form, into which the texts of many conversations can be put.

That is right only if the template never looks at a text. So it is given objects that can be added
to a string, trimmed and written, and that stop the rendering at any other use.
"""

import re
from itertools import accumulate
from typing import Any, NoReturn

from jinja2.filters import do_trim

from mmbpe.chat import marks
from mmbpe.chat.marks import Bounds
from mmbpe.chat.sandbox import Sandbox
from mmbpe.corpus.account import Unusable
from mmbpe.runtime.integrity import Json

BLANK = re.compile(r"(Zq7m\d+[tT])")  # with T if its text is trimmed


class _LookedAt(BaseException):
    """No `except Exception` within jinja2 may swallow it."""


class _Sealed:
    """Stands for any text that is not blank."""

    def __init__(self, text: str) -> None:
        self._text = text

    def __add__(self, other: Any) -> "_Sealed":
        return _Sealed(self._text + _unsealed(other))

    def __radd__(self, other: Any) -> "_Sealed":
        return _Sealed(other + self._text)

    def __bool__(self) -> bool:
        return True

    def _refuse(self, *_: Any) -> NoReturn:
        raise _LookedAt

    __getattr__ = __getitem__ = __iter__ = __len__ = __int__ = __float__ = _refuse
    __str__ = __repr__ = __format__ = __eq__ = __hash__ = _refuse


def _unsealed(value: Any) -> Any:
    return value._text if type(value) is _Sealed else value


def _trim(value: Any, *chars: Any, **named: Any) -> Any:
    if type(value) is _Sealed and BLANK.fullmatch(value._text) and not (chars or named):
        return _Sealed(value._text[:-1] + "T")
    return do_trim(value, *chars, **named)


class SealedTemplate:
    def __init__(self, source: str, variables: Json, date: str) -> None:
        self._variables = {"add_generation_prompt": False, **variables}
        self._sandbox = Sandbox(source, date, finalize=_unsealed)
        self._sandbox.filters["trim"] = _trim
        self._sandbox.tests["string"] = lambda value: isinstance(value, str | _Sealed)

    def render(self, messages: list[Json]) -> str | None:
        """Each content is a `BLANK`. None if the template does more with one than write it."""
        if self._sandbox.has_buffers:  # from which a text comes back unsealed
            return None
        sealed = [{**each, "content": _Sealed(each["content"])} for each in messages]
        try:
            return marks.read(self._sandbox.render({**self._variables, "messages": sealed})).text
        except (_LookedAt, Unusable):
            return None


class Form:
    def __init__(self, text: str, learned: list[Bounds]) -> None:
        """No bound of `learned` lies inside a `BLANK` of `text`."""
        self._parts = BLANK.split(text)
        self._blanks = [(int(each[4:-1]), each[-1] == "T") for each in self._parts[1::2]]
        starts = [0, *accumulate(map(len, self._parts))]

        def place(at: int) -> Bounds:
            part = max(part for part in range(0, len(starts), 2) if starts[part] <= at)
            return part, at - starts[part]

        self._learned = [(*place(start), *place(end)) for start, end in learned]

    def filled(self, texts: list[str]) -> tuple[str, list[Bounds]]:
        parts = self._parts.copy()
        parts[1::2] = [texts[at].strip() if trims else texts[at] for at, trims in self._blanks]
        starts = [0, *accumulate(map(len, parts))]
        return "".join(parts), [(starts[a] + b, starts[c] + d) for a, b, c, d in self._learned]
