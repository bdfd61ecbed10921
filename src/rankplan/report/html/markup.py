"""Elements from plain text. Every string is escaped, since any may quote a user's."""

from collections.abc import Iterable, Sequence

from markupsafe import Markup, escape

from rankplan.report.words import printable

Content = str | Iterable["Content"]


def joined(content: Content) -> Markup:
    if isinstance(content, str):
        return content if isinstance(content, Markup) else escape(printable(content))
    return Markup("".join(map(joined, content)))


def tag(name: str, /, *content: Content, **attributes: object) -> Markup:
    """`name` may carry classes, as in "p.note". A `_` in an attribute's name stands for `-`."""
    name, *classes = name.split(".")
    listed = {"class": " ".join(filter(None, classes)) or None, **attributes}
    opening = "".join(
        f' {key.replace("_", "-")}="{escape(round(value, 1) if type(value) is float else value)}"'
        for key, value in listed.items()
        if value is not None
    )
    closing = "" if name in ("meta", "link", "input") else f"</{name}>"
    return Markup(f"<{name}{opening}>{joined(content)}{closing}")


def section(key: str, title: str, *content: Content) -> Markup:
    return tag("section", tag("h2", title), content, id=key) + "\n"


def bullets(items: Iterable[Content]) -> Markup:
    listed = [tag("li", item) for item in items]
    return tag("ul", listed) if listed else Markup()


def table(rows: Sequence[Sequence[Content]], right: Sequence[bool] = (), kind: str = "") -> Markup:
    """The first row is the header, and `right` marks the columns of figures."""
    styles = [".n" * (at < len(right) and right[at]) for at in range(len(rows[0]))]
    header = [tag(f"th{s}", cell, scope="col") for s, cell in zip(styles, rows[0], strict=True)]
    body = (
        tag("tr", (tag(f"td{s}", cell) for s, cell in zip(styles, row, strict=True)))
        for row in rows[1:]
    )
    whole = tag(f"table.{kind}", tag("thead", tag("tr", header)), tag("tbody", body))
    return tag("div.scroll", whole, tabindex=0)


def badge(word: str) -> Markup:
    """Where a figure came from."""
    return tag(f"span.badge.{word.split()[0].lower()}", word)
