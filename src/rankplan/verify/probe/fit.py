"""Bandwidth and latency from timings."""

from collections.abc import Sequence

import numpy as np

from rankplan.cost.collectives import wire_bytes
from rankplan.spec.probe import LinkFit, Timing
from rankplan.units import GB, US


def sent_bytes(timing: Timing) -> float:
    """What one rank puts on the wire."""
    if timing.operation == "send":
        return timing.bytes
    return float(wire_bytes(timing.operation, "ring", timing.bytes, timing.ranks))


def bandwidth_gb_s(timings: Sequence[Timing]) -> float:
    """The slope over the large messages, which a start-up cost or a burst does not change."""
    largest = max(timings, key=sent_bytes)
    plain = sent_bytes(largest) / (largest.time_us * US) / GB
    large = [each for each in timings if sent_bytes(each) >= sent_bytes(largest) / 16]
    if len({each.bytes for each in large}) < 2:
        return plain
    s_per_gb = np.polyfit([sent_bytes(t) / GB for t in large], [t.time_us * US for t in large], 1)
    # A slope far from the plain rate comes from noise.
    return float(1 / s_per_gb[0]) if 0.75 < s_per_gb[0] * plain < 1.25 else plain


def fit_link(timings: Sequence[Timing]) -> LinkFit:
    """From the timings of one reach.

    Inside a node, a collective uses more channels than a send, so it gives the bandwidth.
    """
    reduces = [each for each in timings if each.operation == "all_reduce"]
    sends = [each for each in timings if each.operation == "send"]
    gb_s = bandwidth_gb_s(reduces if reduces[0].reach == "intra_node" else sends)
    smallest = min(reduces, key=sent_bytes)
    waited_us = max(smallest.time_us - sent_bytes(smallest) / (gb_s * GB) / US, 0)
    return LinkFit(bandwidth_gb_s=gb_s, latency_us=waited_us / (2 * (smallest.ranks - 1)))


def oversubscription(
    host_gb_s: float, crossing_gb_s: float, flows: int, hosts: int
) -> float | None:
    """Of a leaf with `hosts`, when `flows` of them sent out of it at `crossing_gb_s` each."""
    if crossing_gb_s < 0.85 * host_gb_s:
        return round(hosts * host_gb_s / (flows * crossing_gb_s), 2)
    return 1.0 if flows == hosts else None  # the uplink was not filled
