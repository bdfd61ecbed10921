"""The host orders that schedulers and cloud scripts give, to compare a plan with."""

import numpy as np

from rankplan.cost.fabric import Fabric
from rankplan.hostlist import natural_key
from rankplan.place.pool import Pool
from rankplan.spec.placement import Ints


def by_host_name(pool: Pool) -> Ints:
    return pool.nodes[np.argsort(pool.name_rank)]


def _ranks(names: tuple[str, ...]) -> Ints:
    rank = {name: at for at, name in enumerate(sorted(set(names), key=natural_key))}
    return np.array([rank[name] for name in names], dtype=np.int64)


def by_topology(pool: Pool, fabric: Fabric) -> Ints:
    """By switch names from the top down, then NVLink domain, then host name; unknown nodes last."""
    switches = [_ranks(tier.names)[tier.switch_of_node[pool.nodes]] for tier in fabric.tiers]
    keys = [pool.name_rank]
    if fabric.nvlink_spans_nodes:
        domains = tuple(node.nvlink_domain or "" for node in fabric.hardware.cluster.nodes)
        keys.append(_ranks(domains)[pool.nodes])
    return pool.nodes[np.lexsort((*keys, *switches, ~fabric.known[pool.nodes]))]
