"""The jinja2 environment that transformers gives a chat template, within `RenderLimits`."""

import datetime
import json
from collections.abc import Callable, Iterator
from functools import wraps
from types import BuiltinMethodType
from typing import Any, NoReturn

from jinja2 import TemplateError, TemplateSyntaxError
from jinja2.runtime import Context, LoopContext
from jinja2.sandbox import ImmutableSandboxedEnvironment
from jinja2.utils import Namespace

from mmbpe.chat import marks
from mmbpe.chat.limits import GROWING, OverLimit, RenderLimits
from mmbpe.corpus.account import Unusable
from mmbpe.errors import Error
from mmbpe.runtime.integrity import Json

_DICT_ATTRIBUTES = frozenset(dir(dict))
_LONGEST_FAULT = 300


class _Namespace(Namespace):
    def __repr__(self) -> str:
        return "<Namespace>"  # what it holds has no bound as a whole


# The sandbox takes microseconds to allow each of these, and templates use little else.
_HARMLESS: dict[type, frozenset[str]] = {
    LoopContext: frozenset({"first", "last", "index", "index0", "length"}),
    dict: frozenset({"get", "items", "keys", "values"}),
    str: frozenset({"startswith", "endswith", "split", "strip", "lstrip", "rstrip"}),
}


class Sandbox(ImmutableSandboxedEnvironment):
    """One template, for one thread."""

    intercepted_binops = frozenset({"*", "**", "%"})

    def __init__(self, source: str, date: str, *, marks_buffers: bool = False) -> None:
        extensions: list[Any] = [marks.GenerationTag, "jinja2.ext.loopcontrols"]
        super().__init__(trim_blocks=True, lstrip_blocks=True, extensions=extensions)
        self._limits = limits = RenderLimits()
        self.concat = limits.joined  # type: ignore[method-assign]
        self.filters["tojson"] = _to_json
        for name in GROWING.intersection(self.filters):
            self.filters[name] = self._charged(name, self.filters[name])
        self.filters |= marks.filters(limits)
        del self.globals["lipsum"]  # random, and of any length
        self.globals |= {
            "raise_exception": _raise_exception,
            "strftime_now": datetime.datetime.fromisoformat(date).strftime,
            "namespace": _Namespace,
        }
        try:
            tree = self.parse(source)
            self.has_generation_tags = marks.add_to(tree, in_buffers=marks_buffers)
            self._template = self.from_string(tree.set_environment(self))  # type: ignore[arg-type]
        except TemplateSyntaxError as error:
            fault = f"is not valid Jinja, at line {error.lineno}: {error.message}"
            raise Error(f"The chat template {fault.rstrip('.')}. Mend it.") from None
        except (RecursionError, SyntaxError, OverLimit):
            raise Error("The chat template is too deeply nested or too large. Mend it.") from None

    def render(self, variables: Json, record_bytes: int) -> str:
        """The text with its marks. Raises `Unusable` if the template fails, and `OverLimit`."""
        self._limits.begin(record_bytes)
        context = self._template.new_context({**self.globals, **variables}, shared=True)
        try:
            return self._limits.joined(self._template.root_render_func(context))
        except MemoryError:
            raise
        except Exception as error:
            fault = " ".join(str(error)[:_LONGEST_FAULT].split()).rstrip(".")
            fault = fault.encode(errors="replace").decode() or type(error).__name__
            raise Unusable(f"the chat template rejects it ({fault})") from None

    def getattr(self, obj: Any, attribute: str) -> Any:
        kind = type(obj)
        if kind is dict and attribute not in _DICT_ATTRIBUTES:
            return obj[attribute] if attribute in obj else self.undefined(obj=obj, name=attribute)
        if attribute in _HARMLESS.get(kind, ()):
            return getattr(obj, attribute)
        if kind is _Namespace and attribute[0] != "_" and hasattr(obj, attribute):
            return getattr(obj, attribute)
        return super().getattr(obj, attribute)

    def wrap_str_format(self, value: Any) -> Callable[..., str] | None:
        if (formatter := super().wrap_str_format(value)) is None:
            return None

        def charged(*args: Any, **kwargs: Any) -> str:
            self._limits.before_growing("format", value.__self__, [*args, *kwargs.values()])
            return formatter(*args, **kwargs)

        return charged

    def call(__self, __context: Context, __obj: Any, *args: Any, **kwargs: Any) -> Any:
        limits = __self._limits
        kwargs.pop("_loop_vars", None)  # only for functions that take the context, and none does
        kwargs.pop("_block_vars", None)
        if type(__obj) is BuiltinMethodType and __obj.__name__ in _HARMLESS.get(
            type(__obj.__self__), ()
        ):
            return __obj(*args, **kwargs)
        if __obj is _Namespace:
            return _Namespace(*args, **kwargs)
        limits.tick()
        if (name := getattr(__obj, "__name__", None)) in GROWING and hasattr(__obj, "__self__"):
            args = tuple(map(_listed, args))
            owner, given = __obj.__self__, [*args, *kwargs.values()]
            if name in ("join", "fromkeys") and given:  # the items come as the argument
                owner, given = given[0], [owner, *given[1:]]
            limits.before_growing(name, owner, given)
        result = super().call(__context, __obj, *args, **kwargs)
        return limits.small(result)

    def call_binop(self, context: Context, operator: str, left: Any, right: Any) -> Any:
        if operator != "%" or type(left) is not int:
            self._limits.before_operator(operator, left, right)
        return self.binop_table[operator](left, right)

    def call_filter(self, *args: Any, **kwargs: Any) -> Any:
        """`map` comes here for each item."""
        result = super().call_filter(*args, **kwargs)
        if isinstance(result, str):
            self._limits.written(result)
        return self._limits.tick(result)

    def call_test(self, *args: Any, **kwargs: Any) -> Any:
        return self._limits.tick(super().call_test(*args, **kwargs))

    def _charged(self, name: str, function: Callable[..., Any]) -> Callable[..., Any]:
        at = int(hasattr(function, "jinja_pass_arg"))  # some get the environment first

        @wraps(function)
        def charged(*args: Any, **kwargs: Any) -> Any:
            args = tuple(map(_listed, args))
            self._limits.before_growing(name, args[at], [*args[at + 1 :], *kwargs.values()])
            return function(*args, **kwargs)

        return charged


def _listed(value: Any) -> Any:
    return list(value) if isinstance(value, Iterator | range) else value


def _raise_exception(message: str) -> NoReturn:
    raise TemplateError(message)


def _to_json(
    value: Any,
    ensure_ascii: bool = False,
    indent: Any = None,
    separators: Any = None,
    sort_keys: bool = False,
) -> str:
    """Unlike jinja2's own, it escapes no HTML and keeps the order of keys."""
    return json.dumps(
        value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys
    )
