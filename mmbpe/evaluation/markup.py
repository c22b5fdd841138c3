"""HTML built so that text is always escaped: only `tag` makes markup."""

from html import escape


class Markup(str):
    """A string that is HTML already."""


def tag(name: str, /, *children: object, **attributes: object) -> Markup:
    """`tag("b", "a<b", class_="x")` gives `<b class="x">a&lt;b</b>`."""
    written = "".join(
        f' {key.rstrip("_").replace("_", "-")}="{escape(str(value))}"'
        for key, value in attributes.items()
    )
    inner = "".join(
        child if isinstance(child, Markup) else escape(str(child)) for child in children
    )
    return Markup(f"<{name}{written}>{inner}</{name}>")
