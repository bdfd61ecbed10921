"""Kueue's rules for topology annotations, which no schema checks."""

import difflib
from collections.abc import Iterator, Sequence
from itertools import pairwise

import msgspec

from rankplan.spec.findings import Finding, Severity
from rankplan.spec.hardware import Hardware
from rankplan.spec.value import Value
from rankplan.verify.manifests import Part, PodSet, Workload
from rankplan.verify.scripts import levels
from rankplan.verify.scripts.experts import Span, slice_findings
from rankplan.verify.scripts.levels import Demand, Level

_PREFIX = "kueue.x-k8s.io/podset-"
_MODES = ("required-topology", "preferred-topology", "unconstrained-topology")
_LEVEL, _SIZE = "slice-required-topology", "slice-size"
_LAYERS, _GROUP = "slice-required-topology-constraints", "group-name"
_KNOWN = (*_MODES, _LEVEL, _SIZE, _LAYERS, _GROUP, "index-offset")
_MAX_LAYERS = 3


class _Layer(Value, frozen=True):
    topology: str
    size: int


def _said(where: Part, message: str, fix: str, severity: Severity = "fault") -> Finding:
    return Finding(
        code="kueue_annotation", severity=severity, message=message, line=where.line, fix=fix
    )


def _asked(part: Part) -> dict[str, Part]:
    given = part.at("metadata", "annotations").children()
    return {e.path[-1].removeprefix(_PREFIX): e for e in given if e.path[-1].startswith(_PREFIX)}


def findings(workload: Workload, hardware: Hardware, span: Span | None) -> Iterator[Finding]:
    root, kind = workload.root, workload.kind
    for each in workload.sets:
        template, owners = each.template, each.owners
        asked, pods = _asked(template), _pods(workload, each)
        for misplaced in (one for owner in owners for one in _asked(owner).values()):
            message = "Kueue reads topology annotations only on the pod template."
            yield _said(misplaced, message, "Move it to the metadata beside the pod's spec.")
        yield from _rules(asked, kind)
        slices = _layers(asked, owners)
        sizes = [layer.size for layer in slices]
        if each.pods is None:
            continue
        yield from _slices(asked, sizes, pods)
        if asked:
            wanted = _levels(asked, slices, pods if _GROUP in asked else each.pods)
            demand = Demand(levels=wanted, pods=pods, copies=workload.copies, pod_gpus=each.gpus)
            yield from levels.findings(demand, hardware)
        if span and asked:
            runs = [*sizes, *[pods] * (_MODES[0] in asked)]
            line = (asked.get(_LAYERS) or asked.get(_SIZE) or next(iter(asked.values()))).line
            grouped = _GROUP in asked or kind == "LeaderWorkerSet"
            yield from slice_findings(span, runs, pods, line, grouped=grouped)
        if asked:
            yield from _ranks(root, asked, pods)
        elif pods > 1 and owners and not _placed_otherwise(root, template):
            yield Finding(
                code="topology_not_requested",
                severity="caution",
                message=(
                    f"Nothing asks for these {pods:,} pods to be near each other, or in rank order."
                ),
                line=template.line,
                fix=f"Annotate the pod template with {_PREFIX}{_MODES[1]} and a level's label.",
            )
    if kind == "LeaderWorkerSet" and len(workload.sets) > 1:
        yield from _leader_apart([each.template for each in workload.sets])


def _leader_apart(templates: list[Part]) -> Iterator[Finding]:
    asked = list(map(_asked, templates))
    groups = {each[_GROUP].text if _GROUP in each else "" for each in asked}
    if any(asked) and (len(groups) > 1 or "" in groups):
        message = "Kueue places the leader apart from its workers unless they share a group name."
        fix = f"Give both templates the same level and {_PREFIX}{_GROUP}."
        yield _said(templates[0], message, fix, "caution")


def _pods(workload: Workload, own: PodSet) -> int:
    """Those placed as one. The replicas of a server are not meant to be near each other."""
    if workload.kind == "LeaderWorkerSet":
        return workload.pods or 1
    if group := _asked(own.template).get(_GROUP):
        names = ((each, _asked(each.template).get(_GROUP)) for each in workload.sets)
        return sum(each.pods or 1 for each, name in names if name and name.text == group.text)
    return own.pods or 1


def _levels(asked: dict[str, Part], slices: list[_Layer], pods: int) -> tuple[Level, ...]:
    runs = {_MODES[0]: pods, _MODES[1]: None}
    found = [Level(asked[key].text, asked[key].line, runs[key]) for key in runs if key in asked]
    if where := asked.get(_LAYERS) or asked.get(_LEVEL):
        found += [Level(each.topology, where.line, max(each.size, 0)) for each in slices]
    return tuple(found)


def _placed_otherwise(root: Part, template: Part) -> bool:
    keys = [
        e.path[-1] for p in (root, template) for e in p.at("metadata", "annotations").children()
    ]
    others = template.at("spec", "affinity").value or root.at("spec", "networkTopology").value
    return bool(others) or any("topology" in key for key in keys)


def _rules(asked: dict[str, Part], kind: str) -> Iterator[Finding]:
    for name, part in asked.items():
        if name not in _KNOWN:
            nearest = difflib.get_close_matches(name[:80], _KNOWN, 1, 0)[0]
            message = "Kueue 0.19 has no such annotation, and ignores it."
            yield _said(part, message, f"The nearest is {_PREFIX}{nearest}.", "caution")
        elif not isinstance(part.value, str):
            yield _said(part, "An annotation's value must be a string.", "Put it in quotes.")
    modes = [name for name in _MODES if name in asked]
    if len(modes) > 1:
        yield _said(asked[modes[1]], f"{modes[0]} and {modes[1]} exclude each other.", "Keep one.")
    if _LAYERS in asked and asked.keys() & {_LEVEL, _SIZE}:
        yield _said(asked[_LAYERS], f"{_LAYERS} excludes {_LEVEL} and {_SIZE}.", "Keep one form.")
    elif _SIZE in asked and _LEVEL not in asked:
        yield _said(asked[_SIZE], "A slice size needs a level.", f"Add {_PREFIX}{_LEVEL}.")
    elif _LEVEL in asked and _SIZE not in asked and kind != "JobSet":
        yield _said(asked[_LEVEL], "A slice's level needs a size.", f"Add {_PREFIX}{_SIZE}.")
    if _GROUP in asked and asked.keys() & {_LEVEL, _SIZE, _LAYERS}:
        yield _said(asked[_GROUP], "A group name cannot be combined with slices.", "Keep one.")
    elif _GROUP in asked and not asked.keys() & _MODES[:2]:
        message = "A group name needs a required or preferred level."
        yield _said(asked[_GROUP], message, f"Add {_PREFIX}{_MODES[0]}.")


def _layers(asked: dict[str, Part], owners: Sequence[Part]) -> list[_Layer]:
    """In a JobSet, a slice with no size is one Job."""
    if _LAYERS in asked:
        try:
            return msgspec.json.decode(asked[_LAYERS].text, type=list[_Layer])
        except (msgspec.DecodeError, UnicodeError, RecursionError):
            return []
    label = asked[_LEVEL].text if _LEVEL in asked else ""
    if _SIZE in asked:
        return [_Layer(label, asked[_SIZE].count or 0)]
    return [_Layer(label, owners[0].at("parallelism").count or 1)] if label and owners else []


def _slices(asked: dict[str, Part], sizes: list[int], pods: int) -> Iterator[Finding]:
    part = asked.get(_LAYERS) or asked.get(_SIZE)
    if part is None:
        return
    if not 1 <= len(sizes) <= _MAX_LAYERS:
        fix = 'Write a JSON list of {"topology": LABEL, "size": PODS}, coarsest first.'
        yield _said(part, f"This is not a list of 1 to {_MAX_LAYERS} layers.", fix)
    elif not all(1 <= size <= pods for size in sizes):
        yield _said(
            part, f"A slice must hold from 1 to the set's {pods:,} pods.", "Count pods, not GPUs."
        )
    elif any(outer % inner for outer, inner in pairwise(sizes)):
        yield _said(
            part, "Each layer's size must divide the one before.", "List the coarsest first."
        )
    elif pods % sizes[0]:
        message = f"Slices of {sizes[0]} do not divide {pods:,} pods."
        yield _said(part, message, "Use a size that divides them.", "caution")


def _ranks(root: Part, asked: dict[str, Part], pods: int) -> Iterator[Finding]:
    kind, first = root.at("kind").text, next(iter(asked.values()))
    if not root.at("metadata", "labels", "kueue.x-k8s.io/queue-name").value:
        message = "No queue is named. Unless the namespace has a default one, Kueue ignores this."
        yield _said(first, message, "Add the label kueue.x-k8s.io/queue-name.", "caution")
    if kind == "Job" and pods > 1 and root.at("spec", "completionMode").text != "Indexed":
        message = "These pods have no index, so Kueue cannot place them in rank order."
        yield _said(first, message, "Set completionMode: Indexed.", "caution")
    if (
        kind == "PyTorchJob"
        and _SIZE in asked
        and root.at("spec", "pytorchReplicaSpecs", "Master").value
    ):
        message = (
            "The Master is node 0 in a pod set of its own, so Worker slices are off by one node."
        )
        yield _said(
            asked[_SIZE], message, "Use one indexed set of pods, as in a JobSet.", "caution"
        )
