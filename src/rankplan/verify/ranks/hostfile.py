"""Hostfiles: a host a line, with or without slots, or a line for each task."""

import re
from collections import Counter
from collections.abc import Iterator

import numpy as np

from rankplan.errors import InputError
from rankplan.hostlist import MAX_NAMES, expand, some_hosts
from rankplan.plural import counted
from rankplan.spec.findings import Finding
from rankplan.spec.layout import AXES
from rankplan.spec.placement import Placement
from rankplan.spec.value import Value
from rankplan.verify.ranks.seen import Rank, Seen

_LINE = (
    r"(?:[\w.-]++@)?(\w[\w.,\[\]-]*+)"
    r"(?::(\d{1,6})|\s++(?:slots|cpu|count)\s*=\s*(\d{1,6}))?(?:\s++max[_-]slots\s*=\s*\d+)?"
)


class Entry(Value, frozen=True, gc=False):
    host: str
    slots: int | None
    line: int


def statements(text: str) -> Iterator[tuple[int, str]]:
    """Numbered lines, without comments and blanks."""
    for number, line in enumerate(text.split("\n"), start=1):
        if said := line.partition("#")[0].strip():
            yield number, said


def is_hostfile(text: str) -> bool:
    if text.lstrip().startswith("#!"):
        return False
    lines, counts = 0, False
    for _, said in statements(text):
        match = re.fullmatch(_LINE, said, re.ASCII)
        if not match or (match[2] and match[1] in AXES):
            return False
        lines, counts = lines + 1, counts or bool(re.search(r"[\d=]", said))
    return lines > 1 or counts  # a lone word could be anything


def _entries(text: str) -> list[Entry]:
    entries: list[Entry] = []
    for number, said in statements(text):
        if match := re.fullmatch(_LINE, said, re.ASCII):
            slots = match[2] or match[3]
            try:
                hosts = expand(match[1])
            except InputError as error:
                raise error.within(place=f"line {number}") from None
            entries += [Entry(host, int(slots) if slots else None, number) for host in hosts]
        if len(entries) > MAX_NAMES:
            raise InputError(f"has more than {MAX_NAMES:,} hosts", remedy="Give one job's hosts.")
    return entries


def read_hostfile(text: str, plan: Placement, gpus_per_node: int) -> Seen:
    entries, planned = _entries(text), np.bincount(plan.host_of_rank).tolist()
    lines_of = Counter(each.host for each in entries)
    bare = all(each.slots is None for each in entries)
    if bare and len(entries) >= min(1.5 * len(lines_of), max(plan.layout.gpus, len(lines_of) + 1)):
        return Seen(ranks=[Rank(rank=at, host=e.host, line=e.line) for at, e in enumerate(entries)])
    if repeated := [host for host, lines in lines_of.items() if lines > 1 and bare]:
        return Seen(ranks=(), findings=(_repeated(repeated, entries),))
    findings = _too_many_slots(entries, gpus_per_node)
    fits = all(e.slots in (None, count) for e, count in zip(entries, planned, strict=False))
    if fits and len(entries) >= len(planned):  # each position keeps the plan's ranks
        dealt = [entries[at] for at in plan.host_of_rank.tolist()]
    else:
        dealt = _filled(entries, plan.layout.gpus, gpus_per_node)
    used = {each.host for each in dealt}
    if idle := [host for host in lines_of if host not in used]:
        message = f"The plan has no rank for {counted(len(idle), 'host')}: {some_hosts(idle)}."
        findings += (Finding(code="hosts_unused", severity="info", message=message),)
    ranks = [Rank(rank=at, host=each.host, line=each.line) for at, each in enumerate(dealt)]
    return Seen(ranks=ranks, findings=findings)


def _filled(entries: list[Entry], ranks: int, gpus_per_node: int) -> list[Entry]:
    dealt: list[Entry] = []
    for each in entries:
        slots = gpus_per_node if each.slots is None else min(each.slots, gpus_per_node)
        dealt += [each] * min(slots, ranks - len(dealt))
    return dealt


def _repeated(hosts: list[str], entries: list[Entry]) -> Finding:
    return Finding(
        code="host_repeated",
        severity="fault",
        message=f"Listed more than once, among hosts that are listed once: {some_hosts(hosts)}.",
        line=[each.line for each in entries if each.host == hosts[0]][1],
        fix="List each host once, or once for each of its ranks.",
    )


def _too_many_slots(entries: list[Entry], gpus: int) -> tuple[Finding, ...]:
    over = next((each for each in entries if (each.slots or 0) > gpus), None)
    if over is None:
        return ()
    finding = Finding(
        code="slots_exceed_gpus",
        severity="caution",
        message=f"{over.host} has {over.slots} slots and {counted(gpus, 'GPU')}. This check "
        "takes it that the launcher starts one rank for each GPU.",
        line=over.line,
        fix=f"Write slots={gpus}.",
    )
    return (finding,)
