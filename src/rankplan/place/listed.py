"""A placement as a list of seats: the GPUs that consecutive ranks take on one node."""

from collections.abc import Sequence
from itertools import chain

import numpy as np

from rankplan.spec.layout import Layout, RankOrder
from rankplan.spec.numbering import numbered
from rankplan.spec.placement import Gpus, Placement

Seat = tuple[int, Gpus]  # an index into Cluster.nodes, and GPUs in rank order


def placement_of(seats: Sequence[Seat], layout: Layout, order: RankOrder) -> Placement:
    hosts, host_of_seat = numbered(node for node, _ in seats)
    return Placement(
        layout=layout,
        order=order,
        hosts=np.array(hosts, dtype=np.int64),
        host_of_rank=np.repeat(host_of_seat, [len(gpus) for _, gpus in seats]),
        gpu_of_rank=np.fromiter(chain.from_iterable(gpus for _, gpus in seats), dtype=np.int64),
    )


def seats_by_team(placement: Placement, team_ranks: int) -> list[list[Seat]]:
    """The seats of each team of consecutive ranks: a serving replica, or a whole training job."""
    nodes, gpus = placement.hosts[placement.host_of_rank], placement.gpu_of_rank.tolist()
    begins = np.r_[True, np.diff(nodes) != 0]
    begins[::team_ranks] = True
    starts = np.flatnonzero(begins).tolist()
    teams: list[list[Seat]] = [[] for _ in range(len(nodes) // team_ranks)]
    for start, end in zip(starts, [*starts[1:], len(nodes)], strict=True):
        teams[start // team_ranks].append((int(nodes[start]), tuple(gpus[start:end])))
    return teams
