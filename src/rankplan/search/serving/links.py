"""What one decode step of every replica puts on the links, under each order of the hosts."""

import numpy as np

from rankplan.cost.flows import seating_of
from rankplan.cost.links import Wiring, busiest, carried
from rankplan.cost.serving.floor import decode_transfers
from rankplan.place import plain
from rankplan.place.scores import rates_of, traffic_of
from rankplan.search.common import Site
from rankplan.spec.job import Job, Serving
from rankplan.spec.placement import Ints, Placement
from rankplan.spec.plan import LinkLoad


def decode_links(
    job: Job, serving: Serving, placement: Placement, site: Site
) -> dict[str, tuple[LinkLoad, ...]]:
    """Each position keeps its ranks, and other orders take the first nodes with room for any."""
    transfers = decode_transfers(job.model, serving, placement.layout)
    if not transfers:
        return {}
    routes = dict.fromkeys(route for each in transfers for route in each.routes)
    traffic = traffic_of(seating_of(placement), routes, site.fabric)
    roomy = site.pool.free_gpus >= traffic.host_gpus.max()
    pool = site.pool.take(roomy | np.isin(site.pool.nodes, placement.hosts))

    def loads(nodes: Ints) -> tuple[LinkLoad, ...]:
        hosts = nodes[: len(placement.hosts)]
        rates = rates_of(traffic, site.fabric, hosts[None])
        wiring = Wiring(site.fabric, hosts, traffic.host_gpus, traffic.flows, rates)
        return tuple(busiest(links, wiring) for links in carried(transfers, wiring))

    return {
        "host_name": loads(plain.by_host_name(pool)),
        "topology_sort": loads(plain.by_topology(pool, site.fabric)),
        "plan": loads(placement.hosts),
    }
