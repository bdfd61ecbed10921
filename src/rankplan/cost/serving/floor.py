"""The planning figures of a serving layout: its collective floor, pipeline and context traffic."""

from rankplan.cost.collectives import Transfer, pattern_s, rate_on
from rankplan.cost.serving.experts import Leg, exchange_s
from rankplan.spec.hardware import Link
from rankplan.spec.job import Serving
from rankplan.spec.layout import Layout
from rankplan.spec.model import Model, Shape

ACTIVATION_BYTES = 2  # whatever the weights' precision


def decode_all_reduces(layers: int, hidden_size: int, serving: Serving) -> Transfer:
    """One decode step reduces the batch's activations after attention and after the MLP."""
    message_bytes = serving.decode_batch * hidden_size * ACTIVATION_BYTES
    return Transfer(kind="all_reduce", axes=("tp",), bytes=message_bytes, count=2 * layers)


def context_all_to_alls(layers: int, hidden_size: int, serving: Serving, cp: int) -> Transfer:
    """The longest prompt is exchanged before and after each layer's attention."""
    held_bytes = serving.input_tokens.longest / cp * hidden_size * ACTIVATION_BYTES
    return Transfer(kind="all_to_all", axes=("cp",), bytes=held_bytes, count=2 * layers)


def decode_transfers(model: Model, serving: Serving, layout: Layout) -> list[Transfer]:
    """What a rank sends in one decode step. Nothing where the model's sizes are unknown."""
    if model.layers is None or model.hidden_size is None:
        return []
    reduces = decode_all_reduces(-(-model.layers // layout.pp), model.hidden_size, serving)
    own_bytes = reduces.bytes / layout.tp
    found = [reduces, Transfer(kind="send", axes=("pp",), bytes=own_bytes, count=1)]
    if model.shape and layout.attention_dp > 1:
        count, size = model.shape.expert_layers / layout.pp, reduces.bytes * layout.attention_dp
        found += [
            Transfer(kind=kind, axes=("expert_tp", "ep"), bytes=size, count=count)
            for kind in ("all_gather", "reduce_scatter")
        ]
    return [each for each in found if any(layout.degree(axis) > 1 for axis in each.axes)]


def decode_floor_s(transfer: Transfer, tp: int, link: Link) -> float:
    """Ring all-reduces, with every step on the slowest link that the group spans."""
    each_s = pattern_s(transfer.kind, "ring", transfer.bytes, rate_on(link, tp))
    return float(transfer.count * each_s)


def expert_floor_s(shape: Shape, serving: Serving, layout: Layout, legs: tuple[Leg, ...]) -> float:
    """What attention DP adds to a decode step: each of its ranks brings a batch."""
    if not shape.experts:
        return 0.0
    batch_bytes = serving.decode_batch * shape.hidden_size * ACTIVATION_BYTES
    return float(shape.expert_layers * exchange_s(layout, legs, batch_bytes))


def context_exchange_s(transfer: Transfer, cp: int, link: Link) -> float:
    """Bandwidth alone: the messages are large."""
    rate = rate_on(Link(link.bandwidth_gb_s, 0), cp)
    return float(transfer.count * pattern_s(transfer.kind, "all_to_all", transfer.bytes, rate))


def pipeline_utilization(pp: int, micro_batches: int) -> float:
    return micro_batches / (micro_batches + pp - 1)
