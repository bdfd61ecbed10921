"""The inputs of the training formulas."""

import numpy as np

from rankplan.cost import constants
from rankplan.cost.collectives import Num
from rankplan.spec.frameworks import FRAMEWORKS, Framework
from rankplan.spec.hardware import Gpu
from rankplan.spec.job import Job, Training
from rankplan.spec.layout import DEGREES, RECOMPUTES, Layout
from rankplan.spec.model import Shape
from rankplan.spec.placement import Bools, Ints
from rankplan.spec.value import Value

NONE, SELECTIVE, FULL = range(len(RECOMPUTES))


class Constants(Value, frozen=True, kw_only=True):
    """See data/training.toml."""

    matmul_efficiency: Num
    fp8_speedup: Num
    matmul_ramp: Num
    wave_quantization: Num
    attention_efficiency: Num
    attention_kernel: Num
    score_passes: Num
    unaligned_slowdown: Num
    elementwise_factor: Num
    weight_bytes_moved: Num
    optimizer_bytes_moved: Num
    layer_launch_us: Num
    collective_launch_us: Num
    collective_start_us: Num
    collective_ramp: Num
    collective_ranks_exponent: Num
    tp_hidden_share: Num
    tp_backward_share: Num
    overlap_slowdown: Num
    pipeline_jitter: Num
    straggler_share: Num
    grouped_efficiency: Num
    grouped_fp8_speedup: Num
    routing_passes: Num
    expert_launch_us: Num
    ep_hidden_share: Num


class Layouts(Value, frozen=True, kw_only=True, eq=False):
    """Many layouts, as one column a setting."""

    tp: Ints
    cp: Ints
    pp: Ints
    dp: Ints
    routed: Bools  # whether the model has experts; without, the next two are 1
    ep: Ints
    expert_tp: Ints
    virtual_stages: Ints
    micro_batch: Ints
    zero: Ints
    recompute: Ints  # NONE, SELECTIVE or FULL
    sequence_parallel: Bools
    hybrid_sharding: Bools

    def __len__(self) -> int:
        return len(self.tp)

    @property
    def gpus(self) -> Ints:
        return self.tp * self.cp * self.pp * self.dp

    @classmethod
    def of(cls, layout: Layout) -> "Layouts":
        """One training layout, with all of its settings."""
        values = layout.stated | {"recompute": RECOMPUTES.index(layout.recompute or "none")}
        values |= {axis: layout.degree(axis) for axis in DEGREES}
        values |= {"hybrid_sharding": bool(layout.hybrid_sharding), "routed": bool(layout.ep)}
        return cls(**{key: np.array([value]) for key, value in values.items()})

    def take(self, rows: Ints | Bools) -> "Layouts":
        return Layouts(**{key: getattr(self, key)[rows] for key in self.__struct_fields__})

    def at(self, row: int) -> Layout:
        values = {key: getattr(self, key)[row].item() for key in self.__struct_fields__}
        if not values.pop("routed"):
            del values["ep"], values["expert_tp"]
        return Layout(**values | {"recompute": RECOMPUTES[values["recompute"]]})


class Case(Value, frozen=True, kw_only=True):
    """All that a prediction depends on, but for the layout and the network."""

    shape: Shape
    training: Training
    framework: Framework
    gpu: Gpu
    gpus_per_node: int
    constants: Constants

    def shard_ranks(self, layouts: Layouts) -> Num:
        """As `Layout.shard_ranks`."""
        peers, hybrid = layouts.dp * layouts.cp, np.flatnonzero(layouts.hybrid_sharding)
        in_node = np.broadcast_to(self.gpus_per_node, peers.shape)[hybrid] // layouts.tp[hybrid]
        peers[hybrid] = np.gcd(peers[hybrid], np.maximum(in_node, 1))
        return peers

    def micro_batches(self, layouts: Layouts) -> Num:
        return np.ceil(self.training.global_batch / (layouts.dp * layouts.micro_batch))

    def rank_tokens(self, layouts: Layouts) -> Num:
        """The tokens of one micro-batch on one CP rank."""
        return layouts.micro_batch * self.training.sequence_length / layouts.cp

    @property
    def value_bytes(self) -> int:
        """Of a weight or an activation. FP8 training keeps 16-bit copies of both."""
        return 4 if self.training.precision == "fp32" else 2


def _kinds(gpu: Gpu, training: Training) -> dict[str, str | None]:
    return {"generation": gpu.generation, "framework": training.framework}


def kinds_of(case: Case) -> dict[str, str | None]:
    """What the constants may differ by."""
    return _kinds(case.gpu, case.training)


def case_of(job: Job, training: Training) -> Case:
    if job.model.shape is None:
        raise ValueError("a training job needs its model's shape")
    return Case(
        shape=job.model.shape,
        training=training,
        framework=FRAMEWORKS[training.framework],
        gpu=job.hardware.gpu,
        gpus_per_node=job.hardware.gpus_per_node,
        constants=Constants(**constants.values("training", _kinds(job.hardware.gpu, training))),
    )
