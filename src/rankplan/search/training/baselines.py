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
from rankplan.plural import counted
from rankplan.search.common import Site
from rankplan.spec.job import Policy
from rankplan.spec.layout import Layout
from rankplan.spec.numbering import distinct
from rankplan.spec.placement import Ints
from rankplan.spec.plan import Baseline, Bottleneck

NIL_GAIN = 0.001
_ORDERS = {
    "topology_sort": "a plain topology sort",
    "host_name": "host-name order",
    "round_robin": "round robin",
}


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
        leaves=len(distinct(fabric.leaf_of_node[hosts[fabric.known[hosts]]])),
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


def _why_slower(name: str, compared: dict[str, Baseline], policy: Policy) -> str:
    own, other = compared["plan"].split_groups, compared[name].split_groups
    splits = f"{counted(own, 'group')} against {other:,}"
    if policy == "boundaries" and own < other:
        return f"The boundaries policy puts whole groups before time, and splits {splits}."
    if name == "round_robin":
        return "It deals ranks out one by one, and a plan only orders whole hosts."
    if policy == "boundaries":
        return f"The boundaries policy keeps inner groups whole first, and splits {splits}."
    return "The hosts were ordered for other settings of these degrees."


def gain_notes(compared: dict[str, Baseline], policy: Policy, *, mended: bool) -> tuple[str, ...]:
    """The gain over a topology sort, and every order that beats the plan."""
    plan, sort = compared["plan"], compared["topology_sort"]
    gains = {name: compared[name].step_time_s / plan.step_time_s - 1 for name in _ORDERS}
    notes = []
    if (gain := gains["topology_sort"]) >= NIL_GAIN:
        notes.append(f"A plain topology sort would be an estimated {gain:.1%} slower.")
    elif gain > -NIL_GAIN:
        kept = f"{plan.split_groups:,} groups beyond their boundary against {sort.split_groups:,}"
        fewer = f", with {kept}" if plan.split_groups < sort.split_groups else ""
        notes.append(f"The gain in step time over a plain topology sort is nil{fewer}.")
    if faster := sorted((n for n in gains if gains[n] <= -NIL_GAIN), key=gains.__getitem__):
        first, *rest = faster
        words = f"{_ORDERS[first].capitalize()} would be an estimated {-gains[first]:.1%} faster"
        words += "".join(f", {_ORDERS[name]} {-gains[name]:.1%}" for name in rest)
        why = "A repair moves few ranks." if mended else _why_slower(first, compared, policy)
        notes.append(f"{words}. {why}")
    return tuple(notes)
