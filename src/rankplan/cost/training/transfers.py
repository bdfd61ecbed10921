"""Everything that the busiest rank sends in one training step, by the axis that causes it."""

import numpy as np

from rankplan.cost.collectives import Kind, Num, Part, Transfer
from rankplan.cost.training.case import FULL, Case, Layouts
from rankplan.spec.layout import Axis

# CP ranks hold the same weights, so they share out gradients as DP ranks do.
GRADIENT_AXES: tuple[Axis, ...] = ("cp", "dp")
# FSDP's usual mixed-precision policy, and DeepSpeed, reduce gradients at 16 bits.
REDUCES_IN_FP32 = ("megatron", "torchtitan", "nanotron")


def _stream_bytes(case: Case, layouts: Layouts) -> Num:
    return case.rank_tokens(layouts) * case.shape.hidden_size * case.value_bytes


def tp_transfers(case: Case, layouts: Layouts, layer_runs: Num) -> list[Transfer]:
    """Two all-reduces a layer each way, or with sequence parallelism their two halves."""
    size, halved = _stream_bytes(case, layouts), layouts.sequence_parallel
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
        size = token_bytes * (shape.query_size + shape.kv_size)
        count = layer_runs * 2 * (2 + again) * (layouts.cp > 1)
        return [Transfer(kind="all_to_all", axes=("cp",), bytes=size, count=count)]
    # K and V go round the ring once forward; backward they go round with their gradients.
    size, count = token_bytes * 2 * shape.kv_size, layer_runs * (3 + again) * (layouts.cp - 1)
    return [Transfer(kind="send_round", axes=("cp",), bytes=size, count=count, behind="attention")]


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


def dp_transfers(case: Case, layouts: Layouts, parameters: Num, buckets: Num) -> list[Transfer]:
    """Gradients and weights, a bucket at a time."""
    zero, hybrid, shards = layouts.zero, layouts.hybrid_sharding, case.shard_ranks(layouts)
    peers, micro_batches = layouts.dp * layouts.cp, case.micro_batches(layouts)
    wide = case.training.framework in REDUCES_IN_FP32 and case.training.precision != "fp16"
    weights = parameters * case.value_bytes / buckets
    gradients = parameters * (4 if wide else case.value_bytes) / buckets

    def each_bucket(kind: Kind, part: Part, size: Num, times: Num, behind: str) -> Transfer:
        count = buckets * times
        return Transfer(
            kind=kind, axes=GRADIENT_AXES, part=part, bytes=size, count=count, behind=behind
        )

    found = [
        each_bucket("all_reduce", "all", gradients, (zero == 0) & (peers > 1), "backward"),
        each_bucket(
            "all_reduce", "replicas", gradients / shards, (zero > 0) & (peers > shards), "backward"
        ),
    ]
    parts: dict[Part, Num] = {"all": ~hybrid, "shards": hybrid}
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
