"""Which groups reach beyond their boundary: TP its NVLink domain, CP and PP their leaf."""

import numpy as np

from rankplan.cost.fabric import Fabric, island_of_gpu
from rankplan.cost.flows import Groups
from rankplan.spec.layout import AXES, Axis
from rankplan.spec.placement import Bools, Ints, Placement, rank_groups
from rankplan.spec.plan import Violation

BOUNDED_AXES: tuple[Axis, ...] = ("tp", "cp", "pp")  # innermost first; DP may go anywhere


def _differ(ids: Ints) -> Bools:
    return np.asarray((ids != ids[..., :1]).any(axis=-1))


def _beyond(axis: Axis, group_nodes: Ints, fabric: Fabric) -> Bools:
    """The last dimension lists one group's nodes. NVLink never touches the switches."""
    off_nvlink = _differ(fabric.domain_of_node[group_nodes])
    if axis == "tp":
        return off_nvlink
    # With no fabric at all there is no boundary to judge, and the plan says that instead.
    return off_nvlink & _differ(fabric.leaf_of_node[group_nodes]) & fabric.known.any()


def count_split(axis: Axis, groups: Groups, fabric: Fabric, nodes: Ints) -> Ints:
    """For each row of `nodes`, the groups along `axis` that are beyond their boundary."""
    in_node = groups.split_in_node if axis == "tp" else 0
    if not _differ(groups.hosts).any():
        return np.full(len(nodes), np.sum(in_node))
    beyond = _beyond(axis, nodes[:, groups.hosts], fabric)
    return np.asarray(np.where(beyond, groups.copies, in_node).sum(axis=1))


def _reach(axis: Axis, nodes: list[int], fabric: Fabric) -> str:
    if axis == "tp":
        return "leaves its NVLink domain"
    cluster_nodes = fabric.hardware.cluster.nodes
    leaves = dict.fromkeys(next(iter(cluster_nodes[node].switches), "") for node in nodes)
    return "spans " + ", ".join(leaf or "nodes of unknown position" for leaf in leaves)


def _axis_violations(axis: Axis, placement: Placement, fabric: Fabric) -> list[Violation]:
    ranks = rank_groups(placement.layout, placement.order, (axis,))
    nodes = placement.hosts[placement.host_of_rank[ranks]]
    beyond = _beyond(axis, nodes, fabric)
    if axis == "tp":
        beyond |= _differ(island_of_gpu(fabric.hardware)[placement.gpu_of_rank[ranks]])
    if not beyond.any():
        return []
    others = [other for other in AXES if other != axis]
    where = np.stack([placement.coordinate(other)[ranks[beyond, 0]] for other in others], axis=1)
    ranks, nodes = ranks[beyond], nodes[beyond]
    # Neighbouring groups are mostly on the same nodes, and share their names.
    fresh = np.r_[True, (nodes[1:] != nodes[:-1]).any(axis=1)]
    names = [node.name for node in fabric.hardware.cluster.nodes]
    described = [
        (tuple(dict.fromkeys(map(names.__getitem__, on))), _reach(axis, on, fabric))
        for on in nodes[fresh].tolist()
    ]
    rows = zip(ranks.tolist(), (np.cumsum(fresh) - 1).tolist(), where.tolist(), strict=True)
    return [
        Violation(
            axis=axis,
            boundary="nvlink_domain" if axis == "tp" else "leaf",
            group=dict(zip(others, at, strict=True)),
            ranks=tuple(members),
            nodes=described[kind][0],
            message=f"The {axis.upper()} group of rank {members[0]} {described[kind][1]}.",
        )
        for members, kind, at in rows
    ]


def violations(placement: Placement, fabric: Fabric) -> tuple[Violation, ...]:
    split_axes = (axis for axis in BOUNDED_AXES if placement.layout.degree(axis) > 1)
    return tuple(each for axis in split_axes for each in _axis_violations(axis, placement, fabric))
