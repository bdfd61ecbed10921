"""How a model is split."""

import math
from typing import Literal

from rankplan.spec.value import Value

Axis = Literal["tp", "cp", "pp", "dp"]
AXES: tuple[Axis, ...] = ("tp", "cp", "pp", "dp")
RankOrder = tuple[Axis, ...]  # the fastest-varying axis first

Recompute = Literal["none", "selective", "full"]
RECOMPUTES: tuple[Recompute, ...] = ("none", "selective", "full")


class Layout(Value, frozen=True, kw_only=True, omit_defaults=True):
    """The four degrees and, for training, the settings that go with them."""

    tp: int
    cp: int
    pp: int
    dp: int
    virtual_stages: int | None = None
    micro_batch: int | None = None
    zero: int | None = None
    recompute: Recompute | None = None
    sequence_parallel: bool | None = None
    hybrid_sharding: bool | None = None  # ZeRO shards inside each node, and nodes are replicas

    @property
    def gpus(self) -> int:
        return self.tp * self.cp * self.pp * self.dp

    @property
    def replica_gpus(self) -> int:
        return self.tp * self.cp * self.pp

    def degree(self, axis: Axis) -> int:
        return int(getattr(self, axis))

    def stride(self, axis: Axis, order: RankOrder) -> int:
        """How far apart two neighbours on `axis` are, in ranks."""
        stride = 1
        for inner in order[: order.index(axis)]:
            stride *= self.degree(inner)
        return stride

    def shard_ranks(self, gpus_per_node: int) -> int:
        """How many of the DP × CP ranks share out one copy of the state."""
        peers = self.dp * self.cp
        return math.gcd(peers, max(gpus_per_node // self.tp, 1)) if self.hybrid_sharding else peers

    @property
    def label(self) -> str:
        shown = [axis for axis in AXES if axis != "cp" or self.cp > 1]
        return " × ".join(f"{axis.upper()} {self.degree(axis)}" for axis in shown)


class Pins(Value, frozen=True, kw_only=True):
    """The parts of a layout that the user fixed. None is searched."""

    tp: int | None = None
    cp: int | None = None
    pp: int | None = None
    dp: int | None = None
    virtual_stages: int | None = None
    micro_batch: int | None = None
    zero: int | None = None
    recompute: Recompute | None = None
    sequence_parallel: bool | None = None
    hybrid_sharding: bool | None = None
