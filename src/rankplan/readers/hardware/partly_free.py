"""`cluster.free_gpus`: the nodes that have only some of their GPUs free."""

from collections.abc import Iterable, Mapping, Sequence

from rankplan.errors import InputError
from rankplan.hostlist import count, expand, format_cpu_list, parse_cpu_list, some_hosts
from rankplan.readers.hardware.section import MAX_NODES, ClusterSection
from rankplan.readers.topology.interior import MAX_GPUS_PER_NODE
from rankplan.readers.wording import show
from rankplan.spec.cluster import Cluster
from rankplan.spec.hardware import FreeNode

_PLACE = "cluster.free_gpus"

Gpus = tuple[int, ...]


def listed_gpus(section: ClusterSection) -> dict[str, Gpus]:
    """The free GPUs of each node that the key names."""
    _check_count(section.free_gpus or ())
    found: dict[str, Gpus] = {}
    for hosts, given in (section.free_gpus or {}).items():
        place = f"{_PLACE}.{hosts}"
        gpus = _indices(given, place)
        try:
            names = expand(hosts)
        except InputError as error:
            raise error.within(place=place) from None
        if repeated := [name for name in names if name in found]:
            problem = f"{some_hosts(repeated)}: listed twice"
            raise InputError(problem, place=place, remedy="Give each node's GPUs in one entry.")
        found |= dict.fromkeys(names, gpus)
    return found


def _check_count(hostlists: Iterable[str]) -> None:
    """Counting refuses too many names before any is built."""
    total = 0
    for hosts in hostlists:
        place = f"{_PLACE}.{hosts}"
        try:
            named = count(hosts)
        except InputError as error:
            raise error.within(place=place) from None
        total += named
        if not named or total > MAX_NODES:
            problem = "too many nodes are named" if named else "no node is named"
            remedy = f"Name from 1 to {MAX_NODES:,} nodes in all."
            raise InputError(problem, place=place, remedy=remedy)


def _indices(given: str | Gpus, place: str) -> Gpus:
    if not isinstance(given, str):
        return tuple(sorted(set(given)))
    try:
        gpus = parse_cpu_list(given)
    except InputError:
        gpus = []
    if not gpus or gpus[-1] >= MAX_GPUS_PER_NODE:
        raise InputError(
            f"{show(given)} is not a list of GPU indices",
            place=place,
            remedy=f"Write it as 4-7, 0,2-3 or [4, 5], with indices below {MAX_GPUS_PER_NODE:,}.",
        )
    return tuple(gpus)


def free_nodes(
    cluster: Cluster, free: Sequence[int], whole: Gpus, listed: Mapping[str, Gpus]
) -> tuple[FreeNode, ...]:
    """A node that is not listed has the `whole` of its GPUs free."""
    if not listed:
        return tuple([FreeNode(at, whole) for at in free])
    known = {node.name for node in cluster.nodes}
    if strangers := [name for name in listed if name not in known]:
        raise InputError(
            f"{some_hosts(strangers)}: not in the cluster",
            place=_PLACE,
            remedy="Correct the names, or list the job's nodes in cluster.available.",
        )
    for gpus, name in {gpus: name for name, gpus in listed.items()}.items():
        if beyond := set(gpus).difference(whole):
            raise InputError(
                f"{name} has no GPU {format_cpu_list(beyond)} for this job",
                place=_PLACE,
                remedy=f"Choose from {format_cpu_list(whole)}, or raise cluster.gpus_per_node.",
            )
    nodes = (FreeNode(at, listed.get(cluster.nodes[at].name, whole)) for at in free)
    if not (left := tuple(node for node in nodes if node.gpus)):
        raise InputError("no GPU is free", place=_PLACE, remedy="List at least one free GPU.")
    return left
