"""What the expert grid gives each rank: tokens, experts and peers."""

import numpy as np

from rankplan.cost.collectives import Num
from rankplan.cost.training.case import FULL, Case, Layouts


def expert_share(case: Case) -> Num:
    """Of the layers. The formulas price a mean layer."""
    return case.shape.expert_layers / case.shape.layers


def dispatched_tokens(case: Case, layouts: Layouts) -> Num:
    """The copies of one micro-batch's tokens that the busiest rank receives from its EP group."""
    per_token = case.shape.experts.per_token if case.shape.experts else 0
    imbalance = np.minimum(case.training.expert_imbalance, layouts.ep)
    return case.rank_tokens(layouts) / layouts.tp * per_token * imbalance


def expert_tokens(case: Case, layouts: Layouts) -> Num:
    """Those that it multiplies: the ranks that slice an expert gather each other's."""
    return dispatched_tokens(case, layouts) * layouts.expert_tp


def expert_dp(layouts: Layouts) -> Num:
    stage_ranks = layouts.tp * layouts.cp * layouts.dp
    return np.maximum(stage_ranks // (layouts.expert_tp * layouts.ep), 1)


def on_own_grid(layouts: Layouts) -> Num:
    """Whether the experts have other gradient peers than the rest of the weights."""
    return layouts.routed & ((layouts.ep > 1) | (layouts.expert_tp != layouts.tp))


def expert_shard_ranks(case: Case, layouts: Layouts) -> Num:
    """As `Case.shard_ranks`. Hybrid sharding keeps equally many copies on both grids."""
    copies = layouts.dp * layouts.cp // case.shard_ranks(layouts)
    return np.maximum(expert_dp(layouts) // copies, 1)


def overlaps_experts(case: Case, layouts: Layouts) -> Num:
    """Whether Megatron runs one micro-batch's all-to-alls behind another's compute."""
    training = case.training
    able = training.overlap and training.framework == "megatron" and training.precision != "fp32"
    alone = (layouts.pp == 1) & (case.micro_batches(layouts) > 1)
    scheduled = alone | (layouts.virtual_stages > 1)
    return able & (layouts.ep > 1) & scheduled & (layouts.recompute != FULL) & (layouts.zero <= 1)
