"""The load that flows put on each link, and the rate that the most loaded link allows.

`nodes` holds one placement a row: the cluster node at each position of the host order.
"""

import numpy as np

from rankplan.cost.collectives import Rate
from rankplan.cost.fabric import Fabric
from rankplan.cost.flows import SENDS, Flows
from rankplan.spec.hardware import Link
from rankplan.spec.placement import Bools, Floats, Ints
from rankplan.units import GB, US


def sum_by(ids: Ints, weights: Floats | Ints, count: int) -> Floats:
    """Row by row, the sum of `weights` for each of `count` ids."""
    rows = len(ids)
    flat = (ids + count * np.arange(rows)[:, None]).ravel()
    summed = np.bincount(flat, np.broadcast_to(weights, ids.shape).ravel(), rows * count)
    return summed.reshape(rows, count).astype(np.float64, copy=False)


def leaves_domain(flows: Flows, fabric: Fabric, nodes: Ints) -> Bools:
    """Which flows take the network. The others stay on NVLink."""
    if not fabric.nvlink_spans_nodes:
        return np.ones((len(nodes), len(flows.source)), dtype=bool)
    domain = fabric.domain_of_node[nodes]
    return np.not_equal(domain[:, flows.source], domain[:, flows.target])


def crossing_load(flows: Flows, unit: Ints, on_network: Bools, count: int) -> Floats:
    """For each of `count` units (switches, say), the larger of what leaves and what enters."""
    source, target = unit[:, flows.source], unit[:, flows.target]
    crossing = flows.share * ((source != target) & on_network)
    return np.maximum(sum_by(source, crossing, count), sum_by(target, crossing, count))


def nic_load(flows: Flows, fabric: Fabric, nodes: Ints, host_gpus: Ints) -> Floats:
    """The load on the busiest GPU's share of the network.

    A send has its own GPU's NIC alone. A collective runs a channel through the NIC of every
    GPU that the job has in the NVLink domain or node.
    """
    on_network = leaves_domain(flows, fabric, nodes)
    if flows.pattern in SENDS:
        return np.asarray(on_network.any(axis=1), dtype=np.float64)
    if fabric.nvlink_spans_nodes:
        unit, count = fabric.domain_of_node[nodes], int(fabric.domain_of_node.max()) + 1
    else:  # every placement is alike
        unit, count, on_network = np.arange(len(host_gpus))[None], len(host_gpus), on_network[:1]
    gpus = np.maximum(sum_by(unit, host_gpus, count), 1)
    busiest = (crossing_load(flows, unit, on_network, count) / gpus).max(axis=1)
    return np.broadcast_to(busiest, len(nodes))


def uplink_loads(flows: Flows, fabric: Fabric, nodes: Ints) -> list[Floats]:
    """Per tier, each switch's load on its way up."""
    on_network = leaves_domain(flows, fabric, nodes)
    return [
        crossing_load(flows, tier.switch_of_node[nodes], on_network, len(tier.names))
        if len(tier.names) > 1
        else np.zeros((len(nodes), 1))
        for tier in fabric.tiers
    ]


def local_s_per_byte(flows: Flows, link: Link) -> float:
    """A tree passes the tensor up and down each link inside a node; the others pass it once."""
    return (2 if flows.pattern == "tree" else 1) / (link.bandwidth_gb_s * GB)


def rate_of(flows: Flows, fabric: Fabric, nodes: Ints, host_gpus: Ints) -> Rate:
    """The rate of a route under each placement. All groups send at once, and share the links."""
    hardware = fabric.hardware
    s_per_byte, step_us = np.zeros(len(nodes)), np.zeros(len(nodes))
    if flows.local:
        s_per_byte += local_s_per_byte(flows, flows.local)
        step_us += flows.local.latency_us
    if len(flows.source):
        on_network = leaves_domain(flows, fabric, nodes)
        on_nvlink = ~on_network.all(axis=1)
        nvlink, network = hardware.intra_node, hardware.inter_node
        limits = [
            s_per_byte,
            on_nvlink * local_s_per_byte(flows, nvlink),
            nic_load(flows, fabric, nodes, host_gpus) / (network.bandwidth_gb_s * GB),
        ]
        if fabric.blocking:
            loads = zip(uplink_loads(flows, fabric, nodes), fabric.tiers, strict=True)
            limits += [(load / tier.uplink_bytes_s).max(axis=1) for load, tier in loads]
        s_per_byte = np.max(limits, axis=0)
        latencies = [on_nvlink * nvlink.latency_us, on_network.any(axis=1) * network.latency_us]
        step_us = np.max([step_us, *latencies], axis=0)
    return Rate(flows.ranks, flows.hosts, s_per_byte, step_us * US)
