"""Keywords of public functions: names a mistyped one, and lists the values of a repeatable one."""

import functools
import inspect
from collections.abc import Callable, Iterable
from typing import ParamSpec, TypeVar, get_args

Arguments = ParamSpec("Arguments")
Value = TypeVar("Value")


def keywords_checked(function: Callable[Arguments, Value]) -> Callable[Arguments, Value]:
    """Refuse what the signature lacks. `**more: Unpack[Keywords]` stands for that class's keys."""
    known = _keywords_of(function)

    @functools.wraps(function)
    def checked(*arguments: Arguments.args, **keywords: Arguments.kwargs) -> Value:
        if keywords and not known.issuperset(keywords):
            raise wrong_keyword(function, keywords)
        return function(*arguments, **keywords)

    return checked


def wrong_keyword(function: Callable[..., object], keywords: Iterable[str]) -> TypeError:
    """A method whose call takes a microsecond has `**mistyped` and raises this, with no wrapper."""
    from difflib import get_close_matches  # too slow an import for every start

    name, known = function.__qualname__.removesuffix(".__init__"), _keywords_of(function)
    keyword = next(keyword for keyword in keywords if keyword not in known)
    nearest = get_close_matches(keyword.lower(), known, n=1)
    advice = f"Did you mean {nearest[0]!r}?" if nearest else f"It takes {', '.join(sorted(known))}."
    return TypeError(f"{name}() got an unexpected keyword argument {keyword!r}. {advice}")


def _keywords_of(function: Callable[..., object]) -> set[str]:
    known: set[str] = set()
    for parameter in inspect.signature(function).parameters.values():
        if parameter.kind is parameter.VAR_KEYWORD:
            for unpacked in get_args(parameter.annotation):
                known.update(unpacked.__annotations__)
        elif parameter.name not in ("self", "cls"):
            known.add(parameter.name)
    return known


def strings(value: str | Iterable[str]) -> tuple[str, ...]:
    """A repeatable option's values. One string is one value, not its characters."""
    return (value,) if isinstance(value, str) else tuple(value)
