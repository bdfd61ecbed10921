"""How a training job's ranks fill its hosts: consecutive ranks on ascending GPUs."""

import numpy as np

from rankplan.cost.flows import Seating
from rankplan.place.blocks import join, single_nodes
from rankplan.place.pool import DOMAIN, Pool
from rankplan.spec.hardware import Hardware
from rankplan.spec.layout import Layout, RankOrder


def ranks_per_host(hardware: Hardware, pool: Pool, layout: Layout) -> int:
    """A whole node, less any GPUs that would cut a TP group in two and can be spared."""
    whole = hardware.gpus_per_node
    even = whole - whole % layout.tp if layout.tp < whole else whole
    enough = even * len(pool) >= layout.gpus
    return min(even if enough else whole, layout.gpus)


def consecutive(layout: Layout, order: RankOrder, width: int) -> Seating:
    host_of_rank, gpu_of_rank = np.divmod(np.arange(layout.gpus), width)
    return Seating(layout, order, host_of_rank, gpu_of_rank)


def host_extents(layout: Layout, order: RankOrder, width: int) -> Layout | None:
    """How many hosts each axis spans; None when groups and hosts do not line up."""
    extents, room = {}, width
    for axis in order:
        degree = layout.degree(axis)
        outermost = layout.stride(axis, order) * degree == layout.gpus
        if degree % room and room % degree and not outermost:
            return None
        extents[axis], room = -(-degree // room), max(room // degree, 1)
    return Layout(tp=extents["tp"], cp=extents["cp"], pp=extents["pp"], dp=extents["dp"])


def tp_stays_on_nvlink(hardware: Hardware, pool: Pool, layout: Layout) -> bool:
    """Whether the free nodes can keep every TP group inside one NVLink domain."""
    tp, width = layout.tp, ranks_per_host(hardware, pool, layout)
    if tp <= width:
        island_of = {gpu: island for island in hardware.islands for gpu in island}
        first_of_group = all(island_of[gpu] is island_of[gpu - gpu % tp] for gpu in range(width))
        return width % tp == 0 and first_of_group
    if tp % width or len(hardware.islands) > 1:
        return False
    groups, _ = join(single_nodes(pool), tp // width, [pool.levels[DOMAIN]])
    return len(groups) * tp >= layout.gpus
