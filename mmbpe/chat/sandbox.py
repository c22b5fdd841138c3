"""The jinja2 environment that transformers gives a chat template."""

import datetime
import json
from types import BuiltinMethodType
from typing import Any, NoReturn

from jinja2 import TemplateError, TemplateSyntaxError, nodes
from jinja2.runtime import Context, LoopContext
from jinja2.sandbox import ImmutableSandboxedEnvironment
from jinja2.utils import Namespace

from mmbpe.chat import marks
from mmbpe.chat.faults import REJECTED
from mmbpe.corpus.account import Unusable
from mmbpe.errors import Error
from mmbpe.runtime.integrity import Json

_DICT_ATTRIBUTES = frozenset(dir(dict))
_LONGEST_FAULT = 300


# The sandbox takes microseconds to allow each of these, and templates use little else.
_HARMLESS: dict[type, frozenset[str]] = {
    LoopContext: frozenset({"first", "last", "index", "index0", "length"}),
    dict: frozenset({"get", "items", "keys", "values"}),
    str: frozenset({"startswith", "endswith", "split", "strip", "lstrip", "rstrip"}),
}


class Sandbox(ImmutableSandboxedEnvironment):
    """One template, for one thread."""

    def __init__(
        self, source: str, date: str, *, marks_buffers: bool = False, finalize: Any = None
    ) -> None:
        extensions: list[Any] = [marks.GenerationTag, "jinja2.ext.loopcontrols"]
        super().__init__(
            trim_blocks=True, lstrip_blocks=True, extensions=extensions, finalize=finalize
        )
        self.filters |= {"tojson": _to_json, **marks.FILTERS}
        del self.globals["lipsum"]  # random
        self.globals |= {
            "raise_exception": _raise_exception,
            "strftime_now": datetime.datetime.fromisoformat(date).strftime,
        }
        try:
            tree = self.parse(source)
            self.has_buffers = any(map(marks.is_buffer, tree.find_all(nodes.Stmt)))
            self.has_generation_tags = marks.add_to(tree, in_buffers=marks_buffers)
            self._template = self.from_string(tree.set_environment(self))  # type: ignore[arg-type]
        except TemplateSyntaxError as error:
            fault = f"is not valid Jinja, at line {error.lineno}: {error.message}"
            raise Error(f"The chat template {fault.rstrip('.')}. Mend it.") from None
        except (RecursionError, SyntaxError):
            raise Error("The chat template is too deeply nested or too large. Mend it.") from None

    def render(self, variables: Json) -> str:
        """The text with its marks. Raises `Unusable` if the template fails."""
        context = self._template.new_context({**self.globals, **variables}, shared=True)
        try:
            return "".join(self._template.root_render_func(context))
        except MemoryError:
            raise
        except Exception as error:
            fault = " ".join(str(error)[:_LONGEST_FAULT].split()).rstrip(".")
            fault = fault.encode(errors="replace").decode() or type(error).__name__
            raise Unusable(f"the chat template rejects it ({fault})", REJECTED) from None

    def getattr(self, obj: Any, attribute: str) -> Any:
        kind = type(obj)
        if kind is dict and attribute not in _DICT_ATTRIBUTES:
            return obj[attribute] if attribute in obj else self.undefined(obj=obj, name=attribute)
        if attribute in _HARMLESS.get(kind, ()):
            return getattr(obj, attribute)
        if kind is Namespace and attribute[0] != "_" and hasattr(obj, attribute):
            return getattr(obj, attribute)
        return super().getattr(obj, attribute)

    def call(__self, __context: Context, __obj: Any, *args: Any, **kwargs: Any) -> Any:
        kwargs.pop("_loop_vars", None)  # only for functions that take the context, and none does
        kwargs.pop("_block_vars", None)
        if __obj is Namespace or (
            type(__obj) is BuiltinMethodType
            and __obj.__name__ in _HARMLESS.get(type(__obj.__self__), ())
        ):
            return __obj(*args, **kwargs)
        return super().call(__context, __obj, *args, **kwargs)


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
