"""Where one rank runs, and with whom."""

from typing import Any

from rankplan.errors import InputError
from rankplan.plural import counted
from rankplan.report.lines import Line, wrapped
from rankplan.report.words import hostlist, ranges
from rankplan.spec.layout import AXES, EXPERT_AXES, GroupAxis, axis_name
from rankplan.spec.placement import Placement, rank_groups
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
    at: dict[GroupAxis, int] = {}
    groups = {}
    for axis in AXES if layout.ep is None else (*AXES, *EXPERT_AXES):
        every = rank_groups(layout, placement.order, (axis,))
        (row,), (column,) = (every == rank).nonzero()
        ranks, at[axis] = every[row], int(column)
        hosts = dict.fromkeys(placement.hosts[placement.host_of_rank[ranks]].tolist())
        groups[axis] = {"ranks": ranks.tolist(), "nodes": [nodes[each].name for each in hosts]}
    serves = outcome.record.kind == "serve"
    return {
        "rank": rank,
        "replica": at["dp"] // layout.attention_dp if serves else None,
        "node": node.name,
        "gpu": gpu,
        "numa": binding.numa,
        "cpus": binding.cpus,
        "nic": binding.nic,
        "switches": list(node.switches),
        "nvlink_domain": node.nvlink_domain,
        "coordinates": at | {"ep": at.get("ep", 0)},  # as in ranks.csv
        "groups": groups,
    }


def where_lines(found: dict[str, Any], width: int) -> list[Line]:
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
    if found["replica"] is not None:
        rows["Replica"] = found["replica"]
    rows["Position"] = ", ".join(
        f"{axis_name(axis)} {found['coordinates'][axis]}" for axis in found["groups"]
    )
    for axis, group in found["groups"].items():
        if len(ranks := group["ranks"]) > 1:
            hosts = hostlist(group["nodes"], _HOSTS_WIDTH)
            name = axis_name(axis).replace("expert", "Expert")
            rows[f"{name} group"] = f"{len(ranks):,} ranks ({ranges(ranks)}) on {hosts}"
    key_width = max(10, *map(len, rows))
    lines = [Line(f"Rank {found['rank']}")]
    for key, value in rows.items():
        margins = f"  {key:<{key_width}} ", "    "
        lines += wrapped("unknown" if value is None else str(value), width, margins=margins)
    return lines
