"""A sign of life on standard error, once a command has run for a second."""

import os
import sys
import threading
import time
from collections.abc import Iterable
from typing import Self

from rankplan.cli import output
from rankplan.cli.options import STANDARD_INPUT

QUIET_S = 1.0
_REDRAW_S = 0.1


class Progress:
    """Shows `phase`, which the command sets as it goes. Print nothing else inside its block.

    A terminal gets one line that is redrawn and then erased. A log gets a line for each phase.
    """

    def __init__(self, phase: str, inputs: Iterable[str | None] = ()) -> None:
        self.phase = phase
        self._shown = ""  # the line on a terminal, or the phase in a log
        self._redraws = output.is_capable_terminal(sys.stderr)
        self._wanted = os.environ.get("RANKPLAN_PROGRESS") != "0" and not _is_typed(inputs)
        self._done = threading.Event()
        self._ticker = threading.Thread(target=self._tick, daemon=True)

    def __enter__(self) -> Self:
        self._ticker.start()
        return self

    def __exit__(self, *raised: object) -> None:
        self._done.set()
        self._ticker.join()
        if self._redraws and self._shown:
            output.to_stderr(f"\r{' ' * len(self._shown)}\r")

    def _tick(self) -> None:
        started, wait_s = time.monotonic(), QUIET_S
        while self._wanted and not self._done.wait(wait_s):
            self._show(self.phase, time.monotonic() - started)
            wait_s = _REDRAW_S

    def _show(self, phase: str, gone_s: float) -> None:
        line = f"[{gone_s:5.1f} s] {phase}"
        if self._redraws:
            # A line that wraps could not be erased.
            self._shown = line.ljust(len(self._shown))[: output.error_columns() - 1]
            output.to_stderr("\r" + self._shown)
        elif phase != self._shown:
            self._shown = phase
            output.to_stderr(line + "\n")


def _is_typed(inputs: Iterable[str | None]) -> bool:
    """Whether someone is typing or pasting an input, which a redrawn line would cover."""
    reads = any(name and name.endswith(STANDARD_INPUT) for name in inputs)
    return reads and output.is_terminal(sys.stdin)
