"""What a layer saves for its backward pass, after Korthikanti et al., arXiv:2205.05198."""

import numpy as np

from rankplan.cost.collectives import Num
from rankplan.cost.training.case import FULL, SELECTIVE, Case, Layouts
from rankplan.cost.training.memory_facts import habits_of, keeps_fp8_copies
from rankplan.spec.value import Value


class Activations(Value, frozen=True, kw_only=True, eq=False):
    """Of one layer and one micro-batch, on one rank."""

    kept_bytes: Num  # from the forward pass to the backward pass
    working_bytes: Num  # more, during the layer's own backward pass
    stream_bytes: Num  # the layer's input


def _has_dropout(case: Case) -> bool:
    return habits_of(case).dropout and not case.shape.gated_mlp


def _saved_token_bytes(case: Case) -> tuple[int, int]:
    """All but the attention scores: what only sequence parallelism splits, and what TP splits."""
    shape = case.shape
    # Plain attention repeats K and V for each head that shares them.
    kv_size = shape.kv_size if case.training.flash_attention else shape.query_size
    mlp_copies = habits_of(case).gated_mlp_copies if shape.gated_mlp else 2
    # Each norm's input and output, and a one-byte mask for each dropout.
    outside = shape.hidden_size * (4 * case.value_bytes + 2 * _has_dropout(case))
    attention = 2 * shape.query_size + 2 * kv_size
    if habits_of(case).copies_attention:
        # Without GQA, Q is a view that also keeps the first K and V alive.
        attention += shape.query_size + 2 * kv_size * (shape.kv_heads == shape.heads)
    inside = case.value_bytes * (attention + mlp_copies * shape.ffn_size)
    if keeps_fp8_copies(case):
        # Each multiply saves its input in one byte. Attention still saves its own output.
        return outside - 2 * shape.hidden_size, inside - shape.ffn_size + shape.query_size
    return outside, inside


def _selective_bytes(case: Case, stream: Num, column: Num, linear: Num, scores: Num) -> Num:
    """`column` is the bytes of one unit of a width that TP splits."""
    shape, selective = case.shape, habits_of(case).selective
    if selective == "attention":
        return linear
    if selective == "alternate_layers":
        return (stream + linear + scores) / 2
    # The input; the outputs of attention, and of the Q, V, gate and down projections.
    return 2 * stream + column * (2 * shape.query_size + shape.kv_size + shape.ffn_size)


def layer_activations(case: Case, layouts: Layouts) -> Activations:
    shape, tokens = case.shape, case.rank_tokens(layouts)
    inside_tokens = tokens / layouts.tp
    outside_tokens = np.where(layouts.sequence_parallel, inside_tokens, tokens)
    stream = outside_tokens * (shape.hidden_size * case.value_bytes)
    column = inside_tokens * case.value_bytes
    outside, inside = _saved_token_bytes(case)
    linear = outside_tokens * outside + inside_tokens * inside
    # The gradients in the MLP, less the tensor that the down projection has released by then.
    gradients = column * (shape.mlp_matrices - 1) * shape.ffn_size + stream
    scores: Num = 0
    if not case.training.flash_attention:
        square = inside_tokens * (case.training.sequence_length * shape.heads)
        # The softmax; with dropout, also its mask and the masked copy.
        scores = square * (case.value_bytes + _has_dropout(case) * (case.value_bytes + 1))
        # The gradients on both sides of the softmax, when the MLP's tensors have gone.
        released = column * shape.mlp_matrices * shape.ffn_size
        gradients = np.maximum(gradients, 2 * case.value_bytes * square - released)
    whole = linear + scores
    selective = _selective_bytes(case, stream, column, linear, scores)
    kept = np.select(
        [layouts.recompute == FULL, layouts.recompute == SELECTIVE], [stream, selective], whole
    )
    return Activations(kept_bytes=kept, working_bytes=whole - kept + gradients, stream_bytes=stream)
