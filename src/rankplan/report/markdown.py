"""Markdown blocks from plain text. Every string is escaped, since any may quote a user's."""

import re
from collections.abc import Iterable, Sequence

from rankplan.report.words import aligned, printable


def escape(text: str) -> str:
    """Text that renders as itself, with no more backslashes than that takes."""
    text = printable(text).strip()
    # An underscore inside a word, and a bracket that opens no link, are no markup.
    markup = r"[\\`*|~$]|(?<![^\W_])_|_(?![^\W_])|(?<=\])\(|&(?=#?\w+;)"
    text = re.sub(markup, r"\\\g<0>", text).replace("<", "&lt;")
    text = re.sub(r"^[-+#>=\[]", r"\\\g<0>", text)
    return re.sub(r"^(\d+)([.)])(?=\s|$)", r"\1\\\2", text)


def bullets(items: Iterable[str]) -> str:
    return "\n".join(f"- {escape(item)}" for item in items)


def table(rows: Sequence[Sequence[str]], right: Sequence[bool] = ()) -> str:
    """The first row is the header. Columns line up in the source too, but for closing prose."""
    cells = [[escape(cell) for cell in row] for row in rows]
    lined = aligned(cells, right)
    if not (right and right[-1]):
        lined = [[*row[:-1], row[-1].rstrip()] for row in lined]
    header, *body = lined
    rule = [
        "-" * max(len(cell) - 1, 1) + (":" if at < len(right) and right[at] else "-")
        for at, cell in enumerate(header)
    ]
    return "\n".join(f"| {' | '.join(row)} |" for row in (header, rule, *body))


def preformatted(lines: Iterable[str]) -> str:
    text = "\n".join(map(printable, lines))
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", text))])
    return f"{fence}text\n{text}\n{fence}"
