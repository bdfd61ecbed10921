"""A quick reading of the plain block YAML that kubectl prints, for dumps of many megabytes.

It knows no anchors, tags or flow style, and leaves those and every fault to the full parser.
"""

import json
import re
from typing import Any

from rankplan.readers.located import MAX_DEPTH

# Most of a node's bytes, and nothing that is read.
_BULK = r"\n( ++)(?:annotations|images|managedFields):(?:\n\1[ -].*+|\n(?=\n))++"
_ENTRY = (
    r"""(?m)^( *+)(- ++)?(?:([\w./][\w./-]*+):(?: ++|$))?(.*+)"""
    # A long value goes on over lines that are indented further than its key.
    r"(?(3)(?:(?<![: ])((?:\n++\1(?(2)  ) .*+)++))?)"
)
_EMPTY: dict[str, Any] = {"{}": dict, "[]": list, "null": lambda: None, "~": lambda: None}


def plain_yaml(text: str) -> dict[str, Any] | None:
    """The mapping in one document, its scalars as text, or None if it is not that plain."""
    if "\t" in text:
        return None
    try:
        return _mapping(re.sub(_BULK, "", text))
    except ValueError:
        return None


def _mapping(text: str) -> dict[str, Any]:
    root: dict[str, Any] = {}
    stack: list[tuple[int, Any]] = [(0, root)]  # the open collections, each with its column
    waiting = None  # the last key, while its value may yet start on the next line
    for match in re.finditer(_ENTRY, text):
        spaces, dash, key, value, more = match.groups()
        if not dash and not key and value[:1] in ("", "#"):
            continue
        column = len(spaces)
        if waiting and column + bool(dash) > stack[-1][0]:
            opened: object = [] if dash else {}
            stack[-1][1][waiting] = opened
            stack.append((column, opened))
        while stack[-1][0] > column or (not dash and type(stack[-1][1]) is list):
            stack.pop()
        at, holder = stack[-1]
        if at != column or len(stack) > MAX_DEPTH or bool(dash) != (type(holder) is list):
            raise ValueError
        waiting = key if not value else None
        if dash:
            holder.append({} if key else _scalar(value, None))
            if not key:
                continue
            holder = holder[-1]
            stack.append((column + len(dash), holder))
        if not key or key in holder:
            raise ValueError
        holder[key] = _scalar(value, more) if value else None
    return root


def _scalar(text: str, more: str | None) -> object:
    if more:
        if re.fullmatch(r"[|>]\d?[-+]?", text):
            return more.strip()  # only messages are written so, and their layout is of no use
        text = " ".join(line.strip() for line in (text + more).split("\n"))
    text = text.rstrip()
    if text in _EMPTY:
        return _EMPTY[text]()
    first = text[:1]
    if first == '"':
        return json.loads(text, strict=False) if "\\" in text or not _closed(text) else text[1:-1]
    if first == "'" and _closed(text.replace("''", "") if len(text) > 2 else text):
        return text[1:-1].replace("''", "'")
    if not (first.isalnum() or first in ("/", ".", "_", "(")):
        raise ValueError
    if ": " in text or " #" in text or text[-1] == ":":
        raise ValueError
    return text


def _closed(text: str) -> bool:
    return len(text) > 1 and text.find(text[0], 1) == len(text) - 1
