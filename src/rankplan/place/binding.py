"""Inside the node: each GPU's own cores, NUMA node and NIC."""

import functools
from collections import Counter, defaultdict

import numpy as np

from rankplan.hostlist import format_cpu_list, parse_cpu_list
from rankplan.place.nics import spread_nics, ties_of
from rankplan.spec.cluster import Cluster, GpuSlot, NodeType
from rankplan.spec.placement import Binding, Placement


def _share_out(cpus: list[int], takers: int) -> list[list[int]]:
    """Linux lists a core's threads in equally long ranges, so each range is cut alike."""
    breaks = [at for at in range(1, len(cpus)) if cpus[at] != cpus[at - 1] + 1]
    ranges = [cpus[a:b] for a, b in zip([0, *breaks], [*breaks, len(cpus)], strict=True)]
    if len({len(each) for each in ranges}) > 1 or len(ranges[0]) < takers:
        ranges = [cpus]
    cut = [(len(ranges[0]) * taker // takers) for taker in range(takers + 1)]
    return [[cpu for each in ranges for cpu in each[cut[n] : cut[n + 1]]] for n in range(takers)]


def _cores(slots: tuple[GpuSlot, ...]) -> dict[int, str]:
    """Disjoint sets. A GPU is left unbound when there are too few cores to go round."""
    sharing = defaultdict(list)
    for slot in slots:
        if slot.cpus:
            sharing[tuple(sorted(parse_cpu_list(slot.cpus)))].append(slot.index)
    cores: dict[int, str] = {}
    taken: set[int] = set()
    for cpus in sorted(sharing, key=len):
        gpus, left = sharing[cpus], [cpu for cpu in cpus if cpu not in taken]
        if len(left) >= len(gpus):
            cores |= dict(zip(gpus, map(format_cpu_list, _share_out(left, len(gpus))), strict=True))
            taken.update(left)
    return cores


def _nics(slots: tuple[GpuSlot, ...], gpus: tuple[int, ...]) -> dict[int, str]:
    """The whole node's assignment, which leaves room for other jobs, unless it crowds this one."""
    used = [slot for slot in slots if slot.index in gpus]
    whole, own = spread_nics(ties_of(slots)), spread_nics(ties_of(used))

    def loads(nic_of: dict[int, str]) -> list[int]:
        return sorted(Counter(nic_of[gpu] for gpu in own).values(), reverse=True)

    return min(whole, own, key=loads)


def bind_node(node_type: NodeType | None, gpus: tuple[int, ...]) -> tuple[Binding, ...]:
    """The node's other GPUs keep their share of the cores, as another job may be using them."""
    slots = node_type.gpus if node_type else ()
    cores, nics = _cores(slots), _nics(slots, gpus)
    numa = {slot.index: slot.numa for slot in slots}
    return tuple(Binding(gpu, numa.get(gpu), cores.get(gpu), nics.get(gpu)) for gpu in gpus)


def bind(placement: Placement, cluster: Cluster) -> tuple[tuple[Binding, ...], ...]:
    """For each host, its GPUs' bindings in ascending order. Hosts that are alike share them."""
    used = np.zeros((len(placement.hosts), int(placement.gpu_of_rank.max()) + 1), dtype=np.uint8)
    used[placement.host_of_rank, placement.gpu_of_rank] = 1
    masks, width = used.tobytes(), used.shape[1]

    @functools.cache
    def bindings(type_index: int | None, mask: bytes) -> tuple[Binding, ...]:
        node_type = None if type_index is None else cluster.node_types[type_index]
        return bind_node(node_type, tuple(gpu for gpu, on in enumerate(mask) if on))

    return tuple(
        bindings(cluster.nodes[node].type, masks[host * width : (host + 1) * width])
        for host, node in enumerate(placement.hosts.tolist())
    )
