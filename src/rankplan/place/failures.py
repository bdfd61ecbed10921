"""What stops together when something breaks."""

from collections.abc import Iterable

from rankplan.spec.cluster import Cluster
from rankplan.spec.placement import Binding, Placement
from rankplan.spec.plan import FailureDomain


def _domain(
    replica: int, held: Iterable[tuple[int, tuple[int, ...]]], cluster: Cluster
) -> FailureDomain:
    nodes = [(cluster.nodes[node], gpus) for node, gpus in held]
    leaves = dict.fromkeys(node.switches[0] for node, _ in nodes if node.switches)
    gpus = {node.name: gpus for node, gpus in nodes}
    return FailureDomain(replica=replica, gpus=gpus, leaves=tuple(leaves))


def whole_job(
    placement: Placement, bindings: tuple[tuple[Binding, ...], ...], cluster: Cluster
) -> tuple[FailureDomain, ...]:
    """Training ranks step together, so the loss of any one stops them all."""
    kinds = {id(each): each for each in bindings}
    gpus = {key: tuple(binding.gpu for binding in each) for key, each in kinds.items()}
    held = zip(placement.hosts.tolist(), (gpus[id(each)] for each in bindings), strict=True)
    return (_domain(0, held, cluster),)


def replicas(placement: Placement, cluster: Cluster) -> tuple[FailureDomain, ...]:
    """Serving replicas are independent. Each has equally many GPUs on each of its nodes."""
    hosts = placement.host_of_rank.reshape(placement.layout.dp, -1)
    width = int((hosts[0] == hosts[0, 0]).sum())
    nodes = placement.hosts[hosts[:, ::width]].tolist()
    gpus = placement.gpu_of_rank.reshape(placement.layout.dp, -1, width).tolist()
    return tuple(
        _domain(replica, zip(nodes[replica], map(tuple, gpus[replica]), strict=True), cluster)
        for replica in range(placement.layout.dp)
    )
