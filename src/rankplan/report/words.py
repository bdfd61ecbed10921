"""Numbers, lists and users' text, made fit to read."""

from collections.abc import Iterable, Sequence

from rankplan.hostlist import compress


def printable(text: str) -> str:
    """Line breaks, terminal escapes and invisible characters, spelled out as `\\n` or `\\x1b`."""
    if text.isprintable():
        return text
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


def clip(text: str, width: int) -> str:
    return text if len(text) <= width else text[: width - 1] + "…"


def sentence(text: str) -> str:
    """With a full stop. The first letter stays as it is: it may start a key or a host's name."""
    return text if text.endswith((".", "?", "!")) else f"{text}."


def count(number: int, noun: str, plural: str | None = None) -> str:
    return f"{number:,} {noun if number == 1 else plural or noun + 's'}"


def figure(value: float | None) -> str:
    """Two decimals, as long as they say something."""
    if value is None:
        return "–"
    if value >= 1000:
        return f"{value:,.0f}"
    return f"{value:.2g}" if 0 < value < 0.01 else f"{value:.2f}"


def parameter_count(parameters: int) -> str:
    for size, letter in ((10**12, "T"), (10**9, "B"), (10**6, "M")):
        if parameters >= size:
            return f"{parameters / size:.4g}{letter}"
    return f"{parameters:,}"


def listed(items: Sequence[str], most: int) -> str:
    shown = ", ".join(items[:most])
    return shown if len(items) <= most else f"{shown} and {len(items) - most:,} more"


def ranges(numbers: Iterable[int], most: int = 3) -> str:
    """Such as "0-3,8". Past `most` runs, the first ones and the last."""
    runs: list[list[int]] = []
    for number in sorted(set(numbers)):
        if runs and runs[-1][1] == number - 1:
            runs[-1][1] = number
        else:
            runs.append([number, number])
    if len(runs) > most:
        runs[most - 1 : -1] = [[]]
    return ",".join("-".join(map(str, dict.fromkeys(run))) or "…" for run in runs)


def hostlist(names: Sequence[str], width: int) -> str:
    """As many of the names as fit in `width` as a hostlist, and a count of the rest."""
    if len(names) <= 1024 and len(whole := compress(names)) <= width:
        return whole
    for shown in range(min(len(names) - 1, width), 0, -1):
        text = f"{compress(names[:shown])} +{len(names) - shown:,}"
        if len(text) <= width:
            return text
    return clip(names[0], width) if len(names) == 1 else count(len(names), "node")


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
