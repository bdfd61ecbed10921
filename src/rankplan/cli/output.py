"""Printing that survives a closed pipe, a terminal without Unicode, and NO_COLOR."""

import json
import os
import re
import shutil
import sys
from collections.abc import Iterable
from contextlib import suppress
from typing import Any, TextIO

import click

from rankplan.errors import InputError

_STYLES: dict[str, dict[str, Any]] = {
    "good": {"fg": "green", "bold": True},
    "bad": {"fg": "red", "bold": True},
    "warning": {"fg": "yellow"},
    "heading": {"bold": True},
}
# One character for one, so that columns stay aligned.
_OURS, _IN_ASCII = "×µ–−…├└│─", "xu--~|`|-"
_QUOTED = r"`[^`]*`|(?<!\w)'[^']*'|(?<!\w)\"[^\"]*\""


def columns() -> int:
    """A pipe always gets 80, so that saved output does not depend on a window."""
    return min(max(shutil.get_terminal_size().columns, 60), 110) if is_terminal(sys.stdout) else 80


def error_columns() -> int:
    """The width of the terminal that standard error goes to."""
    with suppress(OSError):
        return os.get_terminal_size(sys.stderr.fileno()).columns or 80
    return 80


def is_terminal(stream: TextIO | None) -> bool:
    return stream is not None and stream.isatty()


def is_capable_terminal(stream: TextIO | None) -> bool:
    return is_terminal(stream) and os.environ.get("TERM") != "dumb"


def wrapped(text: str, width: int, whole: str | None = None) -> list[str]:
    """A message's lines, which break nothing in quotes, and not the path `whole`."""
    from rankplan.report import lines, words

    keep = f"{re.escape(words.printable(whole))}|{_QUOTED}" if whole else _QUOTED
    return [line.text for line in lines.wrapped(text, width, margins=("", "  "), keep=keep)]


def show(lines: Iterable[tuple[str, str]]) -> None:
    """Print (text, tone) pairs."""
    colour = is_capable_terminal(sys.stdout) and not os.environ.get("NO_COLOR")
    text = "".join(
        (click.style(line, **_STYLES[tone]) if colour and tone in _STYLES else line) + "\n"
        for line, tone in lines
    )
    _to_stdout(_encoded(text, sys.stdout))


def show_text(text: str) -> None:
    """Text for a program is UTF-8, whatever the locale."""
    _to_stdout(text.encode())


def show_json(value: object, indent: int | None = 2) -> None:
    show_text(json.dumps(value, indent=indent, ensure_ascii=False) + "\n")


def complain(message: str, whole: str | None = None) -> None:
    """Wrapped on a terminal. A log gets one line, which grep finds whole."""
    width = error_columns() if is_terminal(sys.stderr) else sys.maxsize
    to_stderr("\n".join(wrapped(message, width, whole)) + "\n")


def warn(warnings: Iterable[str]) -> None:
    for warning in warnings:
        complain(f"Warning: {warning}")


def to_stderr(text: str) -> None:
    with suppress(OSError):
        _write(sys.stderr, _encoded(text, sys.stderr))


def _encoded(text: str, stream: TextIO | None) -> bytes:
    encoding = stream.encoding if stream else "ascii"
    if _OURS.encode(encoding, "ignore").decode(encoding) != _OURS:
        text = text.translate(str.maketrans(_OURS, _IN_ASCII))
    return text.encode(encoding, "backslashreplace")


def _to_stdout(data: bytes) -> None:
    try:
        _write(sys.stdout, data)
    except BrokenPipeError:
        pass  # the reader has seen enough, and the exit status still tells the answer
    except OSError as error:
        raise InputError(
            f"cannot write: {error.strerror}", file="standard output", remedy="Send it elsewhere."
        ) from error


def _write(stream: TextIO | None, data: bytes) -> None:
    if stream is None:  # closed before Python started
        return
    try:
        stream.buffer.write(data)
        stream.buffer.flush()
    except OSError:
        # Or Python would flush the same bytes again at exit, and print that failure.
        os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())
        raise
