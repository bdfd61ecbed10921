"""Everything that the busiest rank sends in one training step, by the axis that causes it."""

import numpy as np

from rankplan.cost.collectives import Kind, Num, Transfer
from rankplan.cost.training.case import FULL, Case, Layouts
from rankplan.cost.training.compute import PASSES, LayerTime
from rankplan.spec.layout import Axis

# CP ranks hold the same weights, so they share out gradients as DP ranks do.
GRADIENT_AXES: tuple[Axis, ...] = ("cp", "dp")


def tp_transfers(case: Case, layouts: Layouts, layer_runs: Num) -> list[Transfer]:
    """Two all-reduces a layer each way, or with sequence parallelism their two halves."""
    size = case.rank_tokens(layouts) * case.shape.hidden_size * case.value_bytes
    count = layer_runs * (4 + 2 * (layouts.recompute == FULL)) * (layouts.tp > 1)
    halved = layouts.sequence_parallel
    return [
        Transfer(kind="all_reduce", axes=("tp",), bytes=size, count=count * ~halved),
        Transfer(kind="all_gather", axes=("tp",), bytes=size, count=count * halved),
        Transfer(kind="reduce_scatter", axes=("tp",), bytes=size, count=count * halved),
    ]


def cp_transfers(case: Case, layouts: Layouts, layer_runs: Num, layer: LayerTime) -> list[Transfer]:
    shape, again = case.shape, layouts.recompute == FULL
    token_bytes = case.rank_tokens(layouts) * case.value_bytes / layouts.tp
    if case.framework.context_exchange == "all_to_all":
        # Q, K and V go out and the result comes back: two exchanges of this mean size.
        size = token_bytes * (shape.query_size + shape.kv_size)
        count = layer_runs * 2 * (2 + again) * (layouts.cp > 1)
        return [Transfer(kind="all_to_all", axes=("cp",), bytes=size, count=count)]
    # K and V go round the ring once forward; backward they go round with their gradients.
    laps = layer_runs * (3 + again)
    return [
        Transfer(
            kind="send_round",
            axes=("cp",),
            bytes=token_bytes * 2 * shape.kv_size,
            count=laps * (layouts.cp - 1),
            hidden_s=laps * layer.attention_s * (1 - 1 / layouts.cp),
        )
    ]


def pp_transfers(case: Case, layouts: Layouts, busy_s: Num) -> list[Transfer]:
    """An activation forward and a gradient back, for every chunk of every micro-batch."""
    size = case.rank_tokens(layouts) * case.shape.hidden_size * case.value_bytes / layouts.tp
    count = 2 * layouts.virtual_stages * case.micro_batches(layouts) * (layouts.pp > 1)
    interleaved = layouts.virtual_stages > 1
    return [
        Transfer(kind="send", axes=("pp",), bytes=size, count=count * ~interleaved, both_ways=True),
        # Only an interleaved schedule has another chunk to work on while it waits.
        Transfer(
            kind="send_round",
            axes=("pp",),
            bytes=size,
            count=count * interleaved,
            both_ways=True,
            hidden_s=busy_s / 2 * case.training.overlap,
        ),
    ]


def dp_transfers(
    case: Case, layouts: Layouts, parameters: Num, layers: Num, forward_s: Num
) -> list[Transfer]:
    """Gradients and weights, a layer at a time. `forward_s` is one micro-batch on the stage."""
    zero, micro_batches = layouts.zero, case.micro_batches(layouts)
    buckets = np.maximum(layers, 1)
    beside_s = forward_s * case.training.overlap * (1 - 1 / buckets)  # all but one bucket hide

    def each_layer(kind: Kind, value_bytes: Num, times: Num, passes_beside: Num) -> Transfer:
        return Transfer(
            kind=kind,
            axes=GRADIENT_AXES,
            bytes=parameters * value_bytes / buckets,
            count=buckets * times * (layouts.dp * layouts.cp > 1),
            hidden_s=times * passes_beside * beside_s,
        )

    gradient_bytes, backward = case.framework.gradient_bytes, PASSES - 1
    scatters = np.where(zero >= 2, micro_batches, zero == 1)
    gathers = np.where(zero == 3, 2 * micro_batches, zero > 0)
    # Under ZeRO 3 the second gather of each micro-batch shares the backward pass.
    return [
        each_layer("all_reduce", gradient_bytes, zero == 0, backward),
        each_layer("reduce_scatter", gradient_bytes, scatters, backward - (zero == 3) * 0.7),
        each_layer("all_gather", case.value_bytes, gathers, 1 - (zero == 3) * 0.15),
    ]
