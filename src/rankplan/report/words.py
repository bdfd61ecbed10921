"""Numbers, lists and users' text, made fit to read."""

from collections.abc import Callable, Sequence

import msgspec
import numpy as np

from rankplan.hostlist import compress
from rankplan.plural import counted
from rankplan.spec.placement import Ints
from rankplan.spec.plan import Range


def printable(text: str) -> str:
    """Line breaks, terminal escapes and invisible characters, spelled out as `\\n` or `\\x1b`."""
    if text.isprintable():
        return text
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


def json_text(value: object) -> str:
    return msgspec.json.format(msgspec.json.encode(value)).decode() + "\n"


def clip(text: str, width: int) -> str:
    return text if len(text) <= width else text[: width - 1] + "…"


def figure(value: float | None) -> str:
    """Two decimals, as long as they say something."""
    if value is None:
        return "–"
    if value >= 1000:
        return f"{value:,.0f}"
    return f"{value:.3f}" if 0.001 <= value < 0.01 else f"{value:.2f}"


def rounded(value: float | None) -> str:
    """An estimate, to about three digits."""
    if value is None:
        return "–"
    return f"{value:,.{(value < 100) + (value < 10)}f}"


def between(ends: Range | None, form: Callable[[float], str] = figure) -> str:
    return f"{form(ends[0])} to {form(ends[1])}" if ends else ""


def in_flight(concurrency: float) -> str:
    return f"{concurrency:,.0f}" if concurrency.is_integer() else rounded(concurrency)


def ranges(numbers: Sequence[int] | Ints) -> str:
    """Such as "0-3,8". Of more than three runs, the first two and the last."""
    held = np.flatnonzero(np.bincount(numbers))
    gaps = np.diff(held) > 1
    firsts, lasts = held[np.append(True, gaps)], held[np.append(gaps, True)]

    def run(at: int) -> str:
        return f"{firsts[at]}" if firsts[at] == lasts[at] else f"{firsts[at]}-{lasts[at]}"

    if len(firsts) > 3:
        return f"{run(0)},{run(1)},…,{run(-1)}"
    return ",".join(map(run, range(len(firsts))))


def hostlist(names: Sequence[str], width: int) -> str:
    """As many of the names as fit in `width` as a hostlist, and a count of the rest."""
    if len(names) <= 1024 and len(whole := compress(names)) <= width:
        return whole
    for shown in range(min(len(names) - 1, 16), 0, -1):
        text = f"{compress(names[:shown])} +{len(names) - shown:,} more"
        if len(text) <= width:
            return text
    return clip(names[0], width) if len(names) == 1 else counted(len(names), "node")


def aligned(rows: Sequence[Sequence[str]], right: Sequence[bool] = ()) -> list[list[str]]:
    """Every cell padded to its column's width; `right` marks the columns of figures."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return [
        [
            cell.rjust(width) if at < len(right) and right[at] else cell.ljust(width)
            for at, (cell, width) in enumerate(zip(row, widths, strict=True))
        ]
        for row in rows
    ]
