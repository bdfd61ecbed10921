"""YAML from data. Every string is quoted, so none can turn into a number, a key or a comment."""

import re
import textwrap
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

Document = dict[str, Any]

_PLAIN_KEY = r"(?!(?:yes|off|null|true|false)$)[a-z][A-Za-z]{2,}"


def manifest(remarks: Iterable[str], documents: Iterable[Document]) -> str:
    head = "".join(f"# {line}\n" for remark in remarks for line in textwrap.wrap(remark, 98))
    return head + "---\n".join("\n".join(_lines(each)) + "\n" for each in documents)


def _lines(value: Mapping[str, Any] | list[Any]) -> Iterator[str]:
    """None, and a list or mapping with nothing in it, is left out."""
    if isinstance(value, list):
        for item in value:
            first, *rest = _lines(item) if isinstance(item, Mapping) else [_scalar(item)]
            yield f"- {first}"
            yield from (f"  {line}" for line in rest)
        return
    for key, item in value.items():
        name = key if re.fullmatch(_PLAIN_KEY, key) else _scalar(key)
        if not isinstance(item, Mapping | list):
            yield from [] if item is None else [f"{name}: {_scalar(item)}"]
        elif inner := list(_lines(item)):
            yield f"{name}:"
            yield from (f"  {line}" for line in inner)


def _scalar(value: str | int) -> str:
    if not isinstance(value, str):
        return str(value).lower()
    # Not JSON's escapes: YAML has no surrogate pairs, and breaks lines at more characters.
    return '"' + re.sub(r"[^ !#-\[\]-~]", lambda found: _escape(found[0]), value) + '"'


def _escape(character: str) -> str:
    short = {'"': '\\"', "\\": "\\\\", "\n": "\\n", "\t": "\\t"}
    code = ord(character)
    return short.get(character) or (f"\\u{code:04x}" if code <= 0xFFFF else f"\\U{code:08x}")
