"""HTML built so that text is always escaped: only `tag` makes markup."""

from html import escape

from mmbpe.errors import printable


class Markup(str):
    """A string that is HTML already."""


def tag(name: str, /, *children: object, **attributes: object) -> Markup:
    """`tag("b", "a<b", class_="x")` gives `<b class="x">a&lt;b</b>`."""
    written = "".join(
        f' {key.rstrip("_").replace("_", "-")}="{_text(value)}"'
        for key, value in attributes.items()
    )
    inner = "".join(child if isinstance(child, Markup) else _text(child) for child in children)
    return Markup(f"<{name}{written}>{inner}</{name}>")


def _text(value: object) -> str:
    return escape(printable(str(value)))
