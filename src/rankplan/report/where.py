"""Where one rank runs, and with whom."""

from typing import Any

import numpy as np

from rankplan.errors import InputError
from rankplan.plural import counted
from rankplan.report.words import hostlist, printable, ranges
from rankplan.spec.layout import AXES
from rankplan.spec.placement import Placement
from rankplan.spec.plan import Outcome

_HOSTS_WIDTH = 44


def locate(outcome: Outcome, placement: Placement, rank: int) -> dict[str, Any]:
    """What `rankplan where --json` prints."""
    layout, nodes = placement.layout, outcome.job.hardware.cluster.nodes
    if not 0 <= rank < layout.gpus:
        raise InputError(
            f"the plan has {counted(layout.gpus, 'rank')}",
            place="RANK",
            remedy=f"Give a rank from 0 to {layout.gpus - 1}.",
        )
    host, gpu = int(placement.host_of_rank[rank]), int(placement.gpu_of_rank[rank])
    binding = next(each for each in outcome.bindings[host] if each.gpu == gpu)
    node = nodes[placement.hosts[host]]
    at = {axis: int(placement.coordinate(axis)[rank]) for axis in AXES}
    groups = {}
    for axis in AXES:
        steps = np.arange(layout.degree(axis)) - at[axis]
        ranks = rank + steps * layout.stride(axis, placement.order)
        hosts = dict.fromkeys(placement.hosts[placement.host_of_rank[ranks]].tolist())
        groups[axis] = {"ranks": ranks.tolist(), "nodes": [nodes[each].name for each in hosts]}
    return {
        "rank": rank,
        "node": node.name,
        "gpu": gpu,
        "numa": binding.numa,
        "cpus": binding.cpus,
        "nic": binding.nic,
        "switches": list(node.switches),
        "nvlink_domain": node.nvlink_domain,
        "coordinates": at,
        "groups": groups,
    }


def where_lines(found: dict[str, Any]) -> list[str]:
    rows = {
        "Host": found["node"],
        "GPU": found["gpu"],
        "NUMA node": found["numa"],
        "Cores": found["cpus"],
        "NIC": found["nic"],
        "Switches": ", ".join(found["switches"]) or None,
    }
    if found["nvlink_domain"]:
        rows["NVLink"] = found["nvlink_domain"]
    rows["Position"] = ", ".join(f"{a.upper()} {at}" for a, at in found["coordinates"].items())
    for axis, group in found["groups"].items():
        if len(ranks := group["ranks"]) > 1:
            hosts = hostlist(group["nodes"], _HOSTS_WIDTH)
            rows[f"{axis.upper()} group"] = f"{len(ranks):,} ranks ({ranges(ranks)}) on {hosts}"
    shown = (f"  {key:<10} {'unknown' if value is None else value}" for key, value in rows.items())
    return [f"Rank {found['rank']}", *map(printable, shown)]
