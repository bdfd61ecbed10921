"""Printing that survives a closed pipe, a terminal without Unicode, and NO_COLOR."""

import os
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


def columns() -> int:
    """A pipe always gets 80, so that saved output does not depend on a window."""
    return min(max(shutil.get_terminal_size().columns, 60), 110) if _is_terminal() else 80


def show(lines: Iterable[tuple[str, str]]) -> None:
    """Print (text, tone) pairs."""
    colour = _is_terminal() and not os.environ.get("NO_COLOR") and os.environ.get("TERM") != "dumb"
    text = "".join(
        (click.style(line, **_STYLES[tone]) if colour and tone in _STYLES else line) + "\n"
        for line, tone in lines
    )
    _to_stdout(_encoded(text, sys.stdout))


def show_json(text: str) -> None:
    """JSON is UTF-8, whatever the locale."""
    _to_stdout(text.encode())


def complain(message: str) -> None:
    from rankplan.report.words import printable

    with suppress(OSError):
        _write(sys.stderr, _encoded(printable(message) + "\n", sys.stderr))


def _is_terminal() -> bool:
    return sys.stdout is not None and sys.stdout.isatty()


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
