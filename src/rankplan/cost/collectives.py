"""Transfers as data, and the time that each takes at a given rate."""

from collections.abc import Mapping
from typing import Any, Literal

import numpy as np

from rankplan.spec.hardware import Link
from rankplan.spec.layout import GroupAxis
from rankplan.spec.value import Value
from rankplan.units import GB, US

# A number, or an array with one entry a layout. Formulas are written once and broadcast.
Num = Any

Kind = Literal["all_reduce", "all_gather", "reduce_scatter", "all_to_all", "send", "send_round"]
# A chain sends from each rank to the next; a loop also sends from the last to the first.
Pattern = Literal["ring", "tree", "all_to_all", "chain", "loop"]

# With hybrid sharding a group is cut into runs of shards, and the replicas of each shard.
Part = Literal["all", "shards", "replicas"]

# The ways that each kind can travel. As in NCCL, the quicker one is taken.
PATTERNS: dict[Kind, tuple[Pattern, ...]] = {
    "all_reduce": ("ring", "tree"),
    "all_gather": ("ring",),
    "reduce_scatter": ("ring",),
    "all_to_all": ("all_to_all",),
    "send": ("chain",),
    "send_round": ("loop",),
}


class Route(Value, frozen=True):
    """One pattern, run at once by every group along `axes`."""

    pattern: Pattern
    axes: tuple[GroupAxis, ...]
    part: Part = "all"


class Protocol(Value, frozen=True):
    """What a collective library adds to the links' own time."""

    start_s: Num = 0.0
    ramp: Num = 0.0  # messages of middle size are too small to fill its pipelines
    ranks_exponent: Num = 0.0  # inside a node, small groups run on fewer channels


BARE_LINKS = Protocol()


class Rate(Value, frozen=True):
    """How fast a route is for its slowest group."""

    ranks: Num
    hosts: Num  # NVLink domains or nodes that a group spans
    s_per_byte: Num  # per byte that one rank puts on the wire, at the most loaded link
    step_s: Num  # the latency of one step on the slowest link


Rates = Mapping[Route, Rate]


class Transfer(Value, frozen=True, kw_only=True):
    kind: Kind
    axes: tuple[GroupAxis, ...]
    bytes: Num  # the whole tensor, as nccl-tests counts it
    count: Num  # per step, on one rank
    part: Part = "all"
    behind: str | None = None  # the compute that it may run behind
    both_ways: bool = False  # half of these sends go back the way that the others came

    @property
    def routes(self) -> tuple[Route, ...]:
        return tuple(Route(pattern, self.axes, self.part) for pattern in PATTERNS[self.kind])


def wire_bytes(kind: Kind, pattern: Pattern, size_bytes: Num, ranks: Num) -> Num:
    """What one rank sends. On a tree it is the tensor; the route says how often it is sent."""
    if pattern in ("chain", "loop", "tree"):
        return size_bytes * (ranks > 1)
    passes = 2 if kind == "all_reduce" else 1
    return passes * (ranks - 1) / ranks * size_bytes


def _steps(kind: Kind, pattern: Pattern, rate: Rate) -> Num:
    if pattern == "ring":
        return (2 if kind == "all_reduce" else 1) * (rate.ranks - 1)
    if pattern == "tree":  # up and down: a chain inside each host, a binary tree between them
        return 2 * (rate.ranks / rate.hosts - 1 + np.ceil(np.log2(rate.hosts)))
    return rate.ranks > 1


def pattern_s(
    kind: Kind, pattern: Pattern, size_bytes: Num, rate: Rate, protocol: Protocol = BARE_LINKS
) -> Num:
    """The latency-bandwidth model (Thakur, Rabenseifner and Gropp, 2005)."""
    wire_s = wire_bytes(kind, pattern, size_bytes, rate.ranks) * rate.s_per_byte
    if pattern not in ("chain", "loop"):
        wire_s = wire_s * np.where(rate.hosts == 1, 4 / rate.ranks, 1) ** protocol.ranks_exponent
    latency_s = protocol.start_s + _steps(kind, pattern, rate) * rate.step_s
    return wire_s + latency_s + protocol.ramp * np.sqrt(wire_s * latency_s)


def transfer_s(transfer: Transfer, rates: Rates, protocol: Protocol) -> Num:
    """The time of one of the `count` transfers."""
    quickest: Num = np.inf
    for route in transfer.routes:
        took_s = pattern_s(transfer.kind, route.pattern, transfer.bytes, rates[route], protocol)
        quickest = np.minimum(quickest, took_s)
    return quickest


def rate_on(link: Link, ranks: int) -> Rate:
    """A group whose every step crosses `link`."""
    return Rate(ranks, 1, 1 / (link.bandwidth_gb_s * GB), link.latency_us * US)
