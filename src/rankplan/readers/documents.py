"""JSON and YAML text as plain values, or an InputError that gives the line and the cause."""

import json
import re

from rankplan.errors import InputError
from rankplan.readers.json_text import locate_json, parse_json, syntax_error
from rankplan.readers.located import Document, line_at
from rankplan.readers.text import too_large, unwrap_paste

__all__ = ["MAX_DOCUMENT_BYTES", "Document", "load_document", "load_json"]

MAX_DOCUMENT_BYTES = 2**20

_TAB_WIDTHS = (8, 4, 2)
_QUOTED = r""""(?:[^"\\\n]|\\.)*+"?|(?<!\w)'[^'\n]*+'"""
_DOUBLE, _SINGLE = "\u201c\u201d\u201e", "\u2018\u2019"
_CURLY = (
    rf"(?:^|(?<=[:,\[{{])|(?<=- ))( *+)"  # only where a key or a value starts
    rf"([{_DOUBLE}][^{_DOUBLE}\n]*+[{_DOUBLE}]|[{_SINGLE}][^{_SINGLE}\n]*+[{_SINGLE}])"
)


def load_json(text: str, file: str | None, *, allow_non_finite: bool = False) -> object:
    """Strict JSON of any size. Python writes NaN and Infinity, so a caller may allow them."""
    try:
        return parse_json(text, allow_non_finite=allow_non_finite)
    except json.JSONDecodeError as error:
        raise syntax_error(error).within(file=file) from None
    except InputError as error:
        raise error.within(file=file) from None


def load_document(text: str, file: str | None, limit_bytes: int = MAX_DOCUMENT_BYTES) -> Document:
    """YAML or JSON that a person wrote or pasted, told apart by content. Keys are always text."""
    if len(text) > limit_bytes:
        raise too_large(limit_bytes, file)
    text = _retype(unwrap_paste(text))
    try:
        return _load_braces(text) if text.lstrip().startswith(("{", "[", "//")) else _yaml(text)
    except InputError as error:
        raise error.within(file=file) from None


def _load_braces(text: str) -> Document:
    text = re.sub(rf"(?m)({_QUOTED})|(?<!\S)//.*", lambda match: match[1] or "", text)
    try:
        return locate_json(parse_json(text), text)
    except json.JSONDecodeError as error:
        strict = syntax_error(error)
    try:  # YAML's flow style covers trailing commas, single quotes and bare keys
        return _yaml(text)
    except InputError as error:
        meant_as_json = re.match(r'[\s{\[]*"', text) and error.problem.startswith("not valid")
        raise (strict if meant_as_json else error) from None


def _yaml(text: str) -> Document:
    from rankplan.readers.yaml_text import parse_yaml  # ruamel.yaml takes 20 ms to import

    tab = re.search(r"(?m)^ *\t", text)
    if tab is None or not re.search(r"(?m)^\t* ", text):
        return parse_yaml(_expand_indents(text, _TAB_WIDTHS[0]))
    for width in _TAB_WIDTHS:  # among spaces, a tab is as wide as makes the lines align
        try:
            return parse_yaml(_expand_indents(text, width))
        except InputError as error:
            if not error.problem.startswith("not valid"):
                raise
            last = error
    line = line_at(text, tab.start())
    remedy = f"{last.remedy} Indent with spaces alone: line {line} has a tab."
    raise InputError(last.problem, place=last.place, remedy=remedy)


def _expand_indents(text: str, width: int) -> str:
    return re.sub(r"(?m)^[ \t]+", lambda match: match[0].expandtabs(width), text)


def _retype(text: str) -> str:
    """Undo what editors do to syntax: tabs inside a line, and curly quotes. Quoted text stays."""
    if "\t" in text:
        text = re.sub(rf"(?m)(^[ \t]+|{_QUOTED})|\t", lambda match: match[1] or " ", text)
    if not text.isascii():
        text = re.sub(rf"(?m)({_QUOTED})|{_CURLY}", _straighten, text)
    return text


def _straighten(match: re.Match[str]) -> str:
    if match[1]:
        return match[1]
    indent, curly = match[2], match[3]
    quote = '"' if curly[0] in _DOUBLE else "'"
    return indent + quote + curly[1:-1] + quote
