"""The resolved job as a plan stores it, so that the plan needs no other file."""

from itertools import groupby

from msgspec.structs import asdict, replace

from rankplan.spec.cluster import Node
from rankplan.spec.hardware import FreeNode
from rankplan.spec.job import Job
from rankplan.spec.value import Value


class NodeRun(Value, frozen=True, omit_defaults=True):
    """Consecutive nodes that differ only in name."""

    names: tuple[str, ...]
    free_gpus: tuple[int, ...] = ()  # on each; none where the job may not use the node
    type: int | None = None
    switches: tuple[str, ...] = ()
    nvlink_domain: str | None = None
    available: bool = True


class StoredJob(Job, frozen=True, kw_only=True):
    """`nodes` stands for hardware.cluster.nodes and hardware.free, which are left empty."""

    nodes: tuple[NodeRun, ...]


def fold(job: Job) -> StoredJob:
    hardware = job.hardware
    nodes, free = hardware.cluster.nodes, {each.node: each.gpus for each in hardware.free}
    kinds = [
        (free.get(at, ()), node.type, node.switches, node.nvlink_domain, node.available)
        for at, node in enumerate(nodes)
    ]
    runs = tuple(
        NodeRun(tuple([nodes[at].name for at in run]), *kind)
        for kind, run in groupby(range(len(nodes)), kinds.__getitem__)
    )
    cluster = replace(hardware.cluster, nodes=(), warnings=())  # the job's warnings repeat them
    emptied = replace(job, hardware=replace(hardware, cluster=cluster, free=()))
    return StoredJob(**asdict(emptied), nodes=runs)


def unfold(stored: StoredJob) -> Job:
    named = [(name, run) for run in stored.nodes for name in run.names]
    nodes = [Node(n, run.type, run.switches, run.nvlink_domain, run.available) for n, run in named]
    free = [FreeNode(at, run.free_gpus) for at, (_, run) in enumerate(named) if run.free_gpus]
    cluster = replace(stored.hardware.cluster, nodes=tuple(nodes))
    job = Job(**{key: getattr(stored, key) for key in Job.__struct_fields__})
    return replace(job, hardware=replace(job.hardware, cluster=cluster, free=tuple(free)))
