"""Pack each serving replica into the fastest domain that holds it, and spread the replicas."""

import numpy as np

from rankplan.place.blocks import anywhere, join, single_nodes
from rankplan.place.pool import DOMAIN, LEAF, Pool, runs
from rankplan.spec.hardware import Hardware
from rankplan.spec.layout import Layout, RankOrder
from rankplan.spec.placement import Ints, Placement
from rankplan.spec.value import Value

Seat = tuple[int, ...]  # the GPUs that one replica takes on one node


class Sites(Value, frozen=True, kw_only=True, eq=False):
    """Where replicas of one shape can go: on teams of nodes, each of which holds a few."""

    teams: Ints  # a row of positions in the pool for each team
    replicas: Ints  # that each team holds
    seats: tuple[tuple[Seat, ...], ...]  # for each of the pool's gpu_sets
    width: int  # a replica's GPUs on each of its nodes; engines need them equal
    tp_in_domain: bool  # a TP group stays in one node, or in an NVLink domain of several
    cp_in_domain: bool

    @property
    def room(self) -> int:
        return int(self.replicas.sum())


def _cut(gpus: list[int], size: int) -> list[Seat]:
    return [tuple(gpus[at : at + size]) for at in range(0, len(gpus) - size + 1, size)]


def _seats(free: Seat, islands: tuple[Seat, ...], tp: int, width: int) -> tuple[Seat, ...]:
    """Whole seats inside each island first; then seats made of whole TP groups."""
    seats, spare = [], []
    group = tp if tp <= max(map(len, islands)) and width % tp == 0 else 1
    for island in islands:
        gpus = [gpu for gpu in free if gpu in island]
        seats += _cut(gpus, width)
        left = gpus[len(gpus) - len(gpus) % width :]
        spare += left[: len(left) - len(left) % group]
    return tuple(sorted(seats + _cut(spare, width)))


def _sites_of_width(hardware: Hardware, pool: Pool, layout: Layout, width: int) -> Sites:
    seats = tuple(_seats(free, hardware.islands, layout.tp, width) for free in pool.gpu_sets)
    held = np.array([len(each) for each in seats])[pool.gpus]
    blocks = single_nodes(pool)[held > 0]
    in_domain: list[bool] = []
    nodes = 1
    for ranks in (layout.tp, layout.tp * layout.cp, layout.replica_gpus):
        count = max(ranks // width // nodes, 1)
        inside, _ = join(blocks, count, [pool.levels[DOMAIN]])
        # Where NVLink can hold such groups, a few more replicas are not worth leaving it.
        on_nvlink = (
            len(inside) > 0 and all(in_domain) and (width % ranks == 0 or ranks % width == 0)
        )
        keep_inside = on_nvlink and nodes * count * width <= max(layout.tp * layout.cp, width)
        blocks = inside if keep_inside else join(blocks, count, anywhere(pool))[0]
        in_domain.append(on_nvlink)
        nodes *= count
    return Sites(
        teams=blocks,
        replicas=held[blocks].min(axis=1),
        seats=seats,
        width=width,
        tp_in_domain=in_domain[0],
        cp_in_domain=in_domain[1],
    )


def replica_sites(hardware: Hardware, pool: Pool, layout: Layout) -> Sites | None:
    """Sites on as few nodes a replica as hold `layout.dp` of them; None if there are none."""
    inner = (layout.tp, layout.tp * layout.cp)
    for width in range(min(layout.replica_gpus, hardware.gpus_per_node), 0, -1):
        lines_up = all(width % ranks == 0 or ranks % width == 0 for ranks in inner)
        if layout.replica_gpus % width == 0 and lines_up:
            sites = _sites_of_width(hardware, pool, layout, width)
            if sites.room >= layout.dp:
                return sites
    return None


def _spread(sites: Sites, pool: Pool, replicas: int) -> tuple[Ints, Ints]:
    """Each replica's team and seat: no node gets a second before all have one, leaf by leaf."""
    team = np.repeat(np.arange(len(sites.teams)), sites.replicas)
    seat = runs(team)[0]
    turn_in_leaf = runs(pool.levels[LEAF][sites.teams[:, 0]])[0]
    chosen = np.sort(np.lexsort((turn_in_leaf[team], seat))[:replicas])
    return team[chosen], seat[chosen]


def place_serving(sites: Sites, pool: Pool, layout: Layout, order: RankOrder) -> Placement:
    team, seat = _spread(sites, pool, layout.dp)
    positions = sites.teams[team]
    table = np.zeros((len(sites.seats), max(map(len, sites.seats)), sites.width), dtype=np.int64)
    for row, seats in enumerate(sites.seats):
        table[row, : len(seats)] = np.reshape(seats, (-1, sites.width))
    used, first, host = np.unique(positions.ravel(), return_index=True, return_inverse=True)
    by_first_rank = np.argsort(first)
    return Placement(
        layout=layout,
        order=order,
        hosts=pool.nodes[used[by_first_rank]],
        host_of_rank=np.repeat(np.argsort(by_first_rank)[host], sites.width),
        gpu_of_rank=table[pool.gpus[positions], seat[:, None]].ravel(),
    )
