"""JSON, parsed at the standard library's speed. Lines are found by a second, slower pass."""

import json
import math
import re

from rankplan.errors import InputError
from rankplan.readers.located import (
    MAX_DEPTH,
    MAX_NUMBER_DIGITS,
    Document,
    KeyPath,
    place_at,
    repeated_key,
    too_deep,
    too_many_digits,
)

_TOKEN = r'"(?:[^"\\]|\\.)*+"|[{}\[\],\n]|[-+.\w]+'


def parse_json(text: str, *, allow_non_finite: bool = False) -> object:
    """The value in `text`. Bad syntax raises JSONDecodeError, and any other fault InputError."""
    number = float if allow_non_finite else _finite
    try:
        value = json.loads(
            text,
            object_pairs_hook=_unique,
            parse_int=_short_int,
            parse_float=number,
            parse_constant=number,
        )
        _check_depth(value)
    except json.JSONDecodeError:
        raise
    except (ValueError, RecursionError):
        locate_json(None, text, allow_non_finite=allow_non_finite)  # raises, with the line
        raise too_deep(1) from None
    return value


def locate_json(value: object, text: str, *, allow_non_finite: bool = False) -> Document:
    """`value` with the line of each key in `text`. Raises at the first fault other than syntax."""
    lines: dict[KeyPath, int] = {}
    spellings: dict[KeyPath, str] = {}
    steps: list[str | int | None] = []  # a key, a position in a list, or None before a key
    line = 1
    for match in re.finditer(_TOKEN, text):
        token = match[0]
        if token == "\n":
            line += 1
        elif token in "]}":
            steps.pop()
        elif token == ",":
            steps[-1] = steps[-1] + 1 if isinstance(steps[-1], int) else None
        elif steps and steps[-1] is None:
            steps[-1] = json.loads(token)
            if (path := tuple(map(str, steps))) in lines:
                raise repeated_key(path, line, lines[path])
            lines[path] = line
        else:
            lines.setdefault(path := tuple(map(str, steps)), line)
            if token in "[{":
                steps.append(0 if token == "[" else None)
                if len(steps) > MAX_DEPTH:
                    raise too_deep(line)
            elif token[0] != '"' and token != "null":
                _check_literal(token, path, line, allow_non_finite)
                spellings[path] = token
    return Document(value, lines, spellings)


def syntax_error(error: json.JSONDecodeError) -> InputError:
    if not error.doc.strip():
        return InputError("is empty", remedy="Check that it is the right file.")
    cut_short = not error.doc[error.pos :].strip()
    cause = "it ends too early" if cut_short else error.msg.removesuffix(" at").lower()
    return InputError(
        f"not valid JSON: {cause}",
        place=f"line {error.lineno}, column {error.colno}",
        remedy="Check that the whole file was copied."
        if cut_short
        else "Check the commas, double quotes and brackets up to there.",
    )


def _check_literal(token: str, path: KeyPath, line: int, allow_non_finite: bool) -> None:
    if len(token) > MAX_NUMBER_DIGITS:
        raise too_many_digits(path, line)
    if not allow_non_finite and re.match(r"[-\dNI]", token):
        try:
            _finite(token)
        except ValueError:
            raise InputError(
                f"{token} is not a finite number", place=place_at(line, path), remedy="Give one."
            ) from None


def _unique(pairs: list[tuple[str, object]]) -> dict[str, object]:
    mapping = dict(pairs)
    if len(mapping) < len(pairs):
        raise ValueError("repeated key")
    return mapping


def _short_int(token: str) -> int:
    if len(token) > MAX_NUMBER_DIGITS:
        raise ValueError("too many digits")
    return int(token)


def _finite(token: str) -> float:
    if not math.isfinite(number := float(token)):
        raise ValueError("not finite")
    return number


def _check_depth(value: object) -> None:
    level = [value] if isinstance(value, dict | list) else []
    for _ in range(MAX_DEPTH):
        level = [
            child
            for parent in level
            for child in (parent.values() if isinstance(parent, dict) else parent)
            if isinstance(child, (dict, list))
        ]
    if level:
        raise ValueError("too deep")
