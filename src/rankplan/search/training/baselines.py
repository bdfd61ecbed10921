"""What the placement is worth: the selected layout under the orders that others would give it."""

import numpy as np
from msgspec.structs import replace

from rankplan.cost.links import Wiring, busiest, carried
from rankplan.cost.training.case import Case, Layouts
from rankplan.cost.training.step import Work, mfu, time_breakdown_s, work_of
from rankplan.place import plain
from rankplan.place.scores import Traffic, rates_of, split_groups, traffic_of
from rankplan.place.seating import dealt, free_seats, seated
from rankplan.place.training import Placed
from rankplan.search.common import Site
from rankplan.spec.layout import Layout
from rankplan.spec.placement import Ints
from rankplan.spec.plan import Baseline, Bottleneck

NIL_GAIN = 0.001


def _baseline(case: Case, work: Work, traffic: Traffic, hosts: Ints, site: Site) -> Baseline:
    fabric, rates = site.fabric, rates_of(traffic, site.fabric, hosts[None])
    parts_s = {key: float(np.max(part)) for key, part in time_breakdown_s(work, rates).items()}
    wiring = Wiring(fabric, hosts, traffic.host_gpus, traffic.flows, rates)
    bottleneck = None
    if talking := [axis for axis, transfers in work.transfers.items() if transfers]:
        axis = max(talking, key=parts_s.__getitem__)
        loads = [busiest(links, wiring) for links in carried(work.transfers[axis], wiring)]
        worst = max(loads, key=lambda load: round(load.busy_s, 12))
        bottleneck = Bottleneck(
            axis=axis, kind=worst.kind, link=worst.link, exposed_s=parts_s[axis]
        )
    transfers = [each for listed in work.transfers.values() for each in listed]
    step_s = sum(parts_s.values())
    return Baseline(
        step_time_s=step_s,
        mfu=mfu(case, traffic.seating.layout.gpus, step_s),
        split_groups=int(split_groups(traffic, fabric, hosts[None]).sum()),
        leaves=len(np.unique(fabric.leaf_of_node[hosts[fabric.known[hosts]]])),
        bottleneck=bottleneck,
        links=tuple(busiest(links, wiring) for links in carried(transfers, wiring)),
    )


def baselines(case: Case, layout: Layout, placed: Placed, site: Site) -> dict[str, Baseline]:
    work, own = work_of(case, Layouts.of(layout)), placed.traffic
    seats = free_seats(site.fabric.hardware, site.pool, layout)

    def in_order(nodes: Ints) -> tuple[Traffic, Ints]:
        seating, hosts = seated(layout, placed.placement.order, seats, nodes)
        alike = np.array_equal(seating.gpu_of_rank, own.seating.gpu_of_rank) and np.array_equal(
            seating.host_of_rank, own.seating.host_of_rank
        )
        return (own if alike else traffic_of(seating, work.routes, site.fabric)), hosts

    named, named_hosts = in_order(plain.by_host_name(seats.pool))
    orders = {
        "host_name": (named, named_hosts),
        "topology_sort": in_order(plain.by_topology(seats.pool, site.fabric)),
        "round_robin": (traffic_of(dealt(named.seating), work.routes, site.fabric), named_hosts),
        "plan": (own, placed.placement.hosts),
    }
    return {name: _baseline(case, work, *order, site) for name, order in orders.items()}


def anchored(compared: dict[str, Baseline], step_s: float) -> dict[str, Baseline]:
    """With every time scaled alike, so that the plan's own step takes `step_s`."""
    own_s = compared["plan"].step_time_s
    scale = step_s / own_s

    def scaled(each: Baseline) -> Baseline:
        worst = each.bottleneck
        return replace(
            each,
            step_time_s=step_s * (each.step_time_s / own_s),
            mfu=each.mfu / scale,
            bottleneck=replace(worst, exposed_s=worst.exposed_s * scale) if worst else None,
            links=tuple(replace(link, busy_s=link.busy_s * scale) for link in each.links),
        )

    return {name: scaled(each) for name, each in compared.items()}


def gain_note(compared: dict[str, Baseline]) -> str:
    plan, sort = compared["plan"], compared["topology_sort"]
    gain = sort.step_time_s / plan.step_time_s - 1
    if gain >= NIL_GAIN:
        return f"A plain topology sort would be an estimated {gain:.1%} slower."
    kept = f"{plan.split_groups:,} groups beyond their boundary against {sort.split_groups:,}"
    if gain <= -NIL_GAIN:
        return (
            f"A plain topology sort would be an estimated {-gain:.1%} faster. This plan has {kept}."
        )
    fewer = f", with {kept}" if plan.split_groups < sort.split_groups else ""
    return f"The gain in step time over a plain topology sort is nil{fewer}."
