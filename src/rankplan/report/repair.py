"""What a repair moved, and what it costs."""

from collections.abc import Callable
from typing import Any

from rankplan.report.lines import Line, Tone, wrapped
from rankplan.report.words import aligned, figure
from rankplan.spec.layout import axis_name
from rankplan.spec.repair import Repair, Standing

_MOVES_SHOWN = 12
_TONES: dict[str, Tone] = {
    "unchanged": "good",
    "repaired": "good",
    "smaller": "warning",
    "impossible": "bad",
}
_ROWS: tuple[tuple[str, str, Callable[[Any], str]], ...] = (
    ("Layout", "layout", lambda layout: layout.label),
    ("Estimated step time, s", "step_time_s", "{:,.3f}".format),
    ("Estimated tokens/s", "tokens_per_s", figure),
    ("Global batch", "global_batch", "{:,}".format),
    ("Replicas", "replicas", "{:,}".format),
    ("Spare nodes", "spare_nodes", "{:,}".format),
)


def _table(rows: list[tuple[str, str, str]]) -> list[str]:
    return ["  " + "  ".join(row).rstrip() for row in aligned([("", "before", "after"), *rows])]


def _split_rows(before: Standing, after: Standing) -> list[tuple[str, str, str]]:
    """A sum would hide one split expert group, which costs more than many split pipelines."""
    old, new = before.split_by_axis, after.split_by_axis
    return [
        (f"Split {axis_name(axis)} groups", f"{old.get(axis, 0):,}", f"{new.get(axis, 0):,}")
        for axis in old | new
    ] or [("Split groups", "0", "0")]


def _cost(before: Standing, after: Standing, width: int) -> list[str]:
    rows = [
        (title, show(getattr(before, key)), show(getattr(after, key)))
        for title, key, show in _ROWS
        if getattr(before, key) is not None and getattr(after, key) is not None
    ] + _split_rows(before, after)
    if max(map(len, table := _table(rows))) <= width:
        return table
    (_, old, new), *rest = rows  # long labels stand above the table
    return [f"  Layout before: {old}", f"  Layout after:  {new}", *_table(rest)]


def repair_lines(repair: Repair, width: int) -> list[Line]:
    lines = []
    for move in repair.moves[:_MOVES_SHOWN]:
        first, last = move.first_rank, move.last_rank
        ranks = f"rank {first}" if first == last else f"ranks {first}-{last}"
        lines.append(f"  {ranks}: from {move.source} to {move.target}")
    if len(repair.moves) > _MOVES_SHOWN:
        lines.append(f"  and {len(repair.moves) - _MOVES_SHOWN:,} more, which --json lists")
    if repair.after:
        lines += ["", *_cost(repair.before, repair.after, width), ""]
    tone = "warning" if repair.after and repair.remedies else _TONES[repair.status]
    shown = [*wrapped(repair.message, width, tone), *map(Line, lines)]
    shown += [Line("")] * bool(repair.remedies and not repair.after)
    for remedy in repair.remedies:
        shown += [*wrapped(remedy.message, width, "plain"), Line("")]
    return shown
