"""Host orders worth pricing. Generation only: `scores` decides between them."""

from collections.abc import Iterator

import numpy as np

from rankplan.cost.fabric import Fabric
from rankplan.cost.flows import Seating
from rankplan.place.blocks import Step, arrange, choose
from rankplan.place.pool import DOMAIN, LEAF, Pool, runs
from rankplan.place.seating import host_extents
from rankplan.spec.layout import AXES
from rankplan.spec.placement import Ints
from rankplan.spec.value import Value

MOST_POOLS_OF_A_KIND = 4


class Packing(Value, frozen=True, eq=False):
    """Which positions of the host order belong together, and in which blocks."""

    positions: Ints
    steps: tuple[Step, ...]


def _packings(seating: Seating, width: int) -> Iterator[Packing]:
    """Tiles of some stages by many replicas: from whole pipelines down to single stages."""
    hosts = int(seating.host_of_rank[-1]) + 1
    extents = host_extents(seating.layout, seating.order, width)
    grid, index = (
        (extents, np.arange(hosts)) if extents else (seating.layout, np.arange(hosts) * width)
    )
    tp, cp, pp, dp = (index // grid.stride(a, seating.order) % grid.degree(a) for a in AXES)
    for stages in range(grid.pp, 0, -1):
        if grid.pp % stages == 0 and (stages in (1, grid.pp) or grid.dp > 1):
            positions = np.lexsort((tp, cp, pp % stages, dp, pp // stages))
            steps = (Step(grid.tp, DOMAIN), Step(grid.cp, LEAF), Step(stages, LEAF))
            yield Packing(positions, steps if extents else ())
            if extents and stages == 1 and grid.pp > 1:
                yield Packing(positions, (*steps, Step(grid.dp, LEAF)))


def _fewest_switches(pool: Pool, hosts: int) -> Iterator[Pool]:
    """For each tier above the leaves, the roomiest few switches that hold enough nodes."""
    for ids in pool.levels[LEAF + 1 :]:
        index, total = runs(ids)
        sizes = total[index == 0]
        place = np.argsort(np.argsort(-sizes, kind="stable"))
        fewest = int(np.searchsorted(np.cumsum(np.sort(sizes)[::-1]), hosts)) + 1
        for switches in range(fewest, min(fewest + MOST_POOLS_OF_A_KIND, len(sizes))):
            yield pool.take(np.repeat(place < switches, sizes))


def _widest_uplinks(pool: Pool, fabric: Fabric, hosts: int) -> Iterator[Pool]:
    """The pool without its narrowest leaves, which may slow every ring that passes them."""
    width = fabric.tiers[0].uplink_bytes_s[pool.levels[LEAF]]
    enough = [least for least in np.unique(width)[1:] if (width >= least).sum() >= hosts]
    for least in enough[::-1][: 2 * MOST_POOLS_OF_A_KIND]:
        yield pool.take(width >= least)


def host_orders(seating: Seating, width: int, pool: Pool, fabric: Fabric) -> Ints:
    """One order a row. The first packs whole pipelines into the fewest leaves."""
    hosts = int(seating.host_of_rank[-1]) + 1
    pools = [pool]
    if hosts < len(pool):
        pools += _fewest_switches(pool, hosts)
        pools += _widest_uplinks(pool, fabric, hosts) if fabric.blocking else ()
    orders: dict[bytes, Ints] = {}
    for packing in _packings(seating, width):
        for level in (LEAF, DOMAIN) if fabric.nvlink_spans_nodes else (LEAF,):
            steps = [Step(step.count, min(step.level, level)) for step in packing.steps]
            for part in pools:
                order = np.empty(hosts, dtype=np.int64)
                order[packing.positions] = arrange(choose(part, steps, hosts, level), steps)
                orders.setdefault(order.tobytes(), order)
        if not fabric.known.any() and not fabric.nvlink_spans_nodes:
            return pool.nodes[None, :hosts]  # all orders are alike, so keep the plain one
    return np.array(list(orders.values()))
