"""A training placement in Kueue's terms: runs of consecutive pods that each stay in one domain.

Kueue chooses the nodes and fills them in pod order. So pods are numbered to make each group a
run, and a run is required only at a level where the plan itself holds it on the free nodes.
"""

from collections.abc import Iterator

import numpy as np

from rankplan.launch.hosts import placement_of
from rankplan.launch.launchers.kubernetes.levels import NO_FABRIC, Levels, levels_of, setup_notes
from rankplan.place.boundaries import bounded_axes, group_ranks, spanned
from rankplan.spec.layout import GroupAxis, Layout
from rankplan.spec.placement import Ints, Placement, rank_groups
from rankplan.spec.plan import Outcome
from rankplan.spec.value import Value

_GROUP = {"tp": "TP group", "ep": "expert group", "cp": "CP group", "pp": "pipeline"}

_SPLIT_EXPERTS = (
    "The free NVLink domains hold too few whole expert groups for a slice to require it, so Kueue "
    "may split more of them than the plan does."
)


class Slice(Value, frozen=True):
    axis: GroupAxis
    label: str
    pods: int


class PodOrder(Value, frozen=True, kw_only=True):
    node_ranks: tuple[int, ...]  # of each pod
    preferred: str | None  # the label of the level that the whole job should fit
    slices: tuple[Slice, ...]  # coarsest first
    notes: tuple[str, ...]  # what is lost, and what the cluster must have

    @property
    def renumbered(self) -> bool:
        return self.node_ranks != tuple(range(len(self.node_ranks)))


def pod_order(outcome: Outcome) -> PodOrder:
    job, names = outcome.job, outcome.record.placement.hosts
    levels, in_order = levels_of(job.hardware.cluster), tuple(range(len(names)))
    if len(names) == 1 or not levels.keys:
        lost = () if len(names) == 1 else (NO_FABRIC,)
        return PodOrder(node_ranks=in_order, preferred=None, slices=(), notes=lost)
    alike = len(set(map(len, outcome.bindings))) == 1
    slices: list[Slice] = []
    notes, sort_keys = [], [np.arange(len(names))]
    for axis, first_host in _joined_hosts(placement_of(outcome)):
        groups = _members(first_host, names)
        among = [levels.nvlink] if axis == "tp" else [levels.nvlink, levels.leaf]
        level = levels.holding(groups, among)
        if level is None and job.policy == "fastest":
            continue  # the plan lets these groups go, and keeps DP together instead
        sort_keys.append(first_host)
        if level is not None and alike and len(set(map(len, groups))) == 1:
            slices = _within(Slice(axis, levels.keys[level], len(groups[0])), slices, levels)
        else:
            notes.append(_lost(axis, kept=level is not None))
    if any(
        each.axis == "ep" and each.boundary == "nvlink_domain"
        for each in outcome.record.placement.violations
    ):
        notes.append(_SPLIT_EXPERTS)
    if len(slices) > 1:
        notes.append("The manifest nests its slices, which needs Kueue 0.19 or later.")
    preferred = slices[0].label if slices else levels.keys[-1]
    queued = bool(job.launch and job.launch.queue)
    notes += setup_notes([preferred, *(each.label for each in slices)], wants_queue=not queued)
    return PodOrder(
        node_ranks=tuple(np.lexsort(sort_keys).tolist()) if alike else in_order,
        preferred=preferred,
        slices=tuple(slices),
        notes=tuple(notes),
    )


def slice_words(each: Slice) -> str:
    return (
        f"Each run of {each.pods} pods holds whole {_GROUP[each.axis]}s, and must stay in one "
        f"{each.label}."
    )


def _innermost_first(layout: Layout) -> list[GroupAxis]:
    """An expert group may lie inside a TP or CP group, or around them."""
    reach = {"cp": layout.tp * layout.cp, "pp": layout.gpus}
    return sorted(bounded_axes(layout), key=lambda axis: reach.get(axis, group_ranks(layout, axis)))


def _joined_hosts(placement: Placement) -> Iterator[tuple[GroupAxis, Ints]]:
    """For each axis that joins more hosts than those inside it, the lowest host joined to each."""
    first_host = np.arange(len(placement.hosts))
    for axis in _innermost_first(placement.layout):
        hosts = placement.host_of_rank[
            rank_groups(placement.layout, placement.order, spanned(axis))
        ]
        rows, before = np.unique(hosts, axis=0), first_host
        while True:
            lowest = first_host.copy()
            np.minimum.at(lowest, first_host[rows], first_host[rows].min(axis=1, keepdims=True))
            lowest = lowest[lowest]
            if np.array_equal(lowest, first_host):
                break
            first_host = lowest
        if not np.array_equal(before, first_host):
            yield axis, first_host


def _members(first_host: Ints, names: tuple[str, ...]) -> list[list[str]]:
    groups: dict[int, list[str]] = {}
    for first, name in zip(first_host.tolist(), names, strict=True):
        groups.setdefault(first, []).append(name)
    return list(groups.values())


def _within(outer: Slice, inner: list[Slice], levels: Levels) -> list[Slice]:
    """Kueue wants each layer strictly finer than the last. The outer one implies any other."""
    level = levels.keys.index
    return [outer, *(each for each in inner if level(each.label) > level(outer.label))]


def _lost(axis: GroupAxis, *, kept: bool) -> str:
    boundary = {"tp": "NVLink domain", "ep": "NVLink domain or leaf"}.get(axis, "leaf")
    why = (
        "its pods do not fall into equal runs"
        if kept
        else "the plan does not keep them all so on labelled nodes"
    )
    return f"Kueue is not told to keep each {_GROUP[axis]} in one {boundary}, because {why}."
