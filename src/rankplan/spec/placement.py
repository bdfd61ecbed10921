"""Where every rank runs. Ranks are NumPy columns, never objects."""

import numpy as np
from numpy.typing import NDArray

from rankplan.spec.layout import Axis, Layout, RankOrder
from rankplan.spec.value import Value

Ints = NDArray[np.int64]
Floats = NDArray[np.float64]
Bools = NDArray[np.bool_]


class Binding(Value, frozen=True):
    """What the rank on one GPU gets inside its node. None is unknown."""

    gpu: int
    numa: int | None
    cpus: str | None
    nic: str | None


class Placement(Value, frozen=True, kw_only=True, eq=False):
    layout: Layout
    order: RankOrder
    hosts: Ints  # indices into Cluster.nodes, in the order of each node's first rank
    host_of_rank: Ints  # indices into `hosts`
    gpu_of_rank: Ints

    def coordinate(self, axis: Axis) -> Ints:
        """Every rank's position on `axis`."""
        ranks = np.arange(self.layout.gpus)
        return ranks // self.layout.stride(axis, self.order) % self.layout.degree(axis)


def rank_groups(layout: Layout, order: RankOrder, axes: tuple[Axis, ...]) -> Ints:
    """The ranks that differ only along `axes`: one group a row, each ascending."""
    slowest_first = order[::-1]
    grid = np.arange(layout.gpus).reshape([layout.degree(axis) for axis in slowest_first])
    outside = [at for at, axis in enumerate(slowest_first) if axis not in axes]
    inside = [at for at, axis in enumerate(slowest_first) if axis in axes]
    size = int(np.prod([layout.degree(axis) for axis in axes]))
    return grid.transpose(outside + inside).reshape(-1, size)
