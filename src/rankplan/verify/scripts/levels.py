"""Kueue's topology requests, against the domains of the job's cluster."""

from collections import Counter
from collections.abc import Iterator

from rankplan.plural import counted, listed
from rankplan.readers.topology.kubernetes_labels import HOST_LEVELS
from rankplan.readers.wording import show
from rankplan.spec.findings import Finding
from rankplan.spec.hardware import Hardware
from rankplan.spec.node_labels import NodeLabels, node_labels
from rankplan.spec.value import Value

_STANDARD = "topology.kubernetes.io/"  # zones and regions, which a cluster's file does not keep


class Level(Value, frozen=True):
    label: str
    line: int
    run_pods: int | None  # that must share one domain; None for a mere preference


class Demand(Value, frozen=True, kw_only=True):
    levels: tuple[Level, ...]
    pods: int  # that start together
    copies: int
    pod_gpus: int | None


def findings(demand: Demand, hardware: Hardware) -> Iterator[Finding]:
    labels = node_labels(hardware.cluster)
    for level in demand.levels:
        if level.label in (*labels.keys, *HOST_LEVELS):
            yield from _room(level, demand, hardware, labels)
        elif hardware.cluster.switch_labels and not level.label.startswith(_STANDARD):
            # A cluster keeps only the labels that it was read by, so this proves no absence.
            yield Finding(
                code="topology_label_unknown",
                severity="caution",
                message=f"{show(level.label)} is not a level of the job's cluster. Kueue admits "
                "no job that names a level which its Topology lacks.",
                line=level.line,
                fix=f"Use one of {listed(labels.keys)}, or give that Topology with the nodes.",
            )


def _room(
    level: Level, demand: Demand, hardware: Hardware, labels: NodeLabels
) -> Iterator[Finding]:
    if not (level.run_pods and demand.pod_gpus):
        return
    depth = labels.keys.index(level.label) + 1 if level.label in labels.keys else None
    room: Counter[tuple[str, ...]] = Counter()
    for free in hardware.free:
        name = hardware.cluster.nodes[free.node].name
        if domain := labels.paths.get(name, ())[:depth] if depth else (name,):
            room[domain] += len(free.gpus) // demand.pod_gpus
    run, wanted = level.run_pods, demand.pods * demand.copies
    held = sum(pods // run for pods in room.values()) * run
    if held < wanted // run * run <= room.total():  # beyond that, the cluster itself is too small
        most = max(room.values())
        yield Finding(
            code="topology_cannot_be_met",
            severity="fault" if held < demand.pods else "caution",
            message=f"{counted(run, 'pod')} must share one {level.label}, and the largest has room "
            f"for {most:,}. The free nodes hold {held:,} of the {wanted:,} pods in that way, so "
            f"Kueue keeps {'the job' if held < demand.pods else 'some replicas'} waiting.",
            line=level.line,
            fix="Name a coarser level, require smaller slices, or only prefer the level.",
        )
