"""Everything that the busiest rank sends in one training step, by the axis that causes it."""

import numpy as np

from rankplan.cost.collectives import Kind, Num, Part, Transfer
from rankplan.cost.training.case import FULL, Case, Layouts
from rankplan.cost.training.experts import (
    dispatched_tokens,
    expert_dp,
    expert_share,
    expert_tokens,
    on_own_grid,
    overlaps_experts,
)
from rankplan.cost.training.stages import Held
from rankplan.spec.layout import GroupAxis
from rankplan.spec.value import Value

# CP ranks hold the same weights, so they share out gradients as DP ranks do.
GRADIENT_AXES: tuple[GroupAxis, ...] = ("cp", "dp")
# FSDP's usual mixed-precision policy, and DeepSpeed, reduce gradients at 16 bits.
REDUCES_IN_FP32 = ("megatron", "torchtitan", "nanotron")


def _stream_bytes(case: Case, layouts: Layouts) -> Num:
    return case.rank_tokens(layouts) * case.shape.hidden_size * case.value_bytes


def tp_transfers(case: Case, layouts: Layouts, layer_runs: Num) -> list[Transfer]:
    """Two all-reduces a layer each way, or with sequence parallelism their two halves."""
    size, halved = _stream_bytes(case, layouts), layouts.sequence_parallel
    if experts := case.shape.experts:  # routed experts take their tokens as TP has split them
        layer_runs = layer_runs * (1 - expert_share(case) * (experts.shared_ffn_size == 0) / 2)
    count = layer_runs * (4 + 2 * (layouts.recompute == FULL)) * (layouts.tp > 1)
    # The inputs that were kept in pieces are gathered again for their weights' gradients.
    gathers = count + 2 * layer_runs * (layouts.tp > 1)
    kinds: dict[Kind, Num] = {
        "all_reduce": count * ~halved,
        "all_gather": gathers * halved,
        "reduce_scatter": count * halved,
    }
    return [
        Transfer(kind=kind, axes=("tp",), bytes=size, count=times, behind="matmuls")
        for kind, times in kinds.items()
    ]


def cp_transfers(case: Case, layouts: Layouts, layer_runs: Num) -> list[Transfer]:
    shape, again = case.shape, layouts.recompute == FULL
    token_bytes = case.rank_tokens(layouts) * case.value_bytes / layouts.tp
    if case.framework.context_exchange == "all_to_all":
        # Q, K and V go out and the result comes back: two exchanges of this mean size.
        size = token_bytes * (shape.query_size + shape.output_size + shape.keys_and_values_size) / 2
        count = layer_runs * 2 * (2 + again) * (layouts.cp > 1)
        return [Transfer(kind="all_to_all", axes=("cp",), bytes=size, count=count)]
    # K and V go round the ring once forward; backward they go round with their gradients.
    size, count = (
        token_bytes * shape.keys_and_values_size,
        layer_runs * (3 + again) * (layouts.cp - 1),
    )
    return [Transfer(kind="send_round", axes=("cp",), bytes=size, count=count, behind="attention")]


def ep_transfers(case: Case, layouts: Layouts, layer_runs: Num) -> list[Transfer]:
    """Dispatch and combine in each pass, and between them the exchange of expert TP."""
    token_bytes = case.shape.hidden_size * case.value_bytes
    passes = layer_runs * expert_share(case) * (2 + (layouts.recompute == FULL))
    sent, count = dispatched_tokens(case, layouts) * token_bytes, 2 * passes * (layouts.ep > 1)
    hidden = overlaps_experts(case, layouts)
    gathered, sliced = expert_tokens(case, layouts) * token_bytes, passes * (layouts.expert_tp > 1)
    return [
        Transfer(kind="all_to_all", axes=("ep",), bytes=sent, count=count * ~hidden),
        Transfer(
            kind="all_to_all", axes=("ep",), bytes=sent, count=count * hidden, behind="layers"
        ),
        Transfer(kind="all_gather", axes=("expert_tp",), bytes=gathered, count=sliced),
        Transfer(kind="reduce_scatter", axes=("expert_tp",), bytes=gathered, count=sliced),
    ]


def pp_transfers(case: Case, layouts: Layouts) -> list[Transfer]:
    """An activation forward and a gradient back, for every chunk of every micro-batch."""
    size, interleaved = _stream_bytes(case, layouts) / layouts.tp, layouts.virtual_stages > 1
    count = 2 * layouts.virtual_stages * case.micro_batches(layouts) * (layouts.pp > 1)
    return [
        Transfer(kind="send", axes=("pp",), bytes=size, count=count * ~interleaved, both_ways=True),
        # Only an interleaved schedule has another chunk to work on while it waits.
        Transfer(
            kind="send_round",
            axes=("pp",),
            bytes=size,
            count=count * interleaved,
            behind="chunks",
            both_ways=True,
        ),
    ]


def gradient_rounds(case: Case, layouts: Layouts) -> Num:
    """Sharded gradients are reduced after every micro-batch, but a pipeline keeps them whole."""
    return np.where((layouts.zero >= 2) & (layouts.pp == 1), case.micro_batches(layouts), 1)


class Peers(Value, frozen=True):
    """The ranks that hold the same weights."""

    axes: tuple[GroupAxis, ...]
    ranks: Num
    shards: Num  # those of them that share out one copy of the state
    hybrid: Num


def dp_transfers(case: Case, layouts: Layouts, held: Held, buckets: Num) -> list[Transfer]:
    """Gradients and weights, on each grid."""
    ranks, shards = layouts.dp * layouts.cp, case.shard_ranks(layouts)
    peers = Peers(GRADIENT_AXES, ranks, shards, layouts.hybrid_sharding)
    found = _state_transfers(case, layouts, peers, held.plain, buckets)
    if case.shape.experts:  # priced as plain sharding, which sends no less than hybrid
        ranks = np.where(on_own_grid(layouts), expert_dp(layouts), 1)
        peers = Peers(("expert_dp",), ranks, ranks, np.False_)
        found += _state_transfers(case, layouts, peers, held.routed, buckets)
    return found


def _state_transfers(
    case: Case, layouts: Layouts, peers: Peers, parameters: Num, buckets: Num
) -> list[Transfer]:
    """A bucket at a time."""
    zero, shards, micro_batches = layouts.zero, peers.shards, case.micro_batches(layouts)
    wide = case.training.framework in REDUCES_IN_FP32 and case.training.precision != "fp16"
    weights = parameters * case.value_bytes / buckets
    gradients = parameters * (4 if wide else case.value_bytes) / buckets

    def each_bucket(kind: Kind, part: Part, size: Num, times: Num, behind: str) -> Transfer:
        count = buckets * times
        return Transfer(
            kind=kind, axes=peers.axes, part=part, bytes=size, count=count, behind=behind
        )

    copied = (zero > 0) & (peers.ranks > shards)
    found = [
        each_bucket("all_reduce", "all", gradients, (zero == 0) & (peers.ranks > 1), "backward"),
        each_bucket("all_reduce", "replicas", gradients / shards, copied, "backward"),
    ]
    parts: dict[Part, Num] = {"all": ~peers.hybrid, "shards": peers.hybrid}
    for part, chosen in parts.items():
        on = chosen & (zero > 0) & (shards > 1)
        found += [
            each_bucket(
                "reduce_scatter", part, gradients, on * gradient_rounds(case, layouts), "backward"
            ),
            each_bucket(
                "all_gather", part, weights, on * np.where(zero == 3, micro_batches, 1), "forward"
            ),
            each_bucket("all_gather", part, weights, on * (zero == 3) * micro_batches, "backward"),
        ]
    return found
