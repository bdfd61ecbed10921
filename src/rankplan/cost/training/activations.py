"""What a layer saves for its backward pass, after Korthikanti et al., arXiv:2205.05198."""

import numpy as np

from rankplan.cost.collectives import Num
from rankplan.cost.training.case import FULL, SELECTIVE, Case, Layouts
from rankplan.cost.training.experts import expert_share, expert_tokens
from rankplan.cost.training.memory_facts import habits_of, keeps_fp8_copies
from rankplan.spec.precision import FP32_BYTES
from rankplan.spec.value import Value


class Activations(Value, frozen=True, kw_only=True, eq=False):
    """Of one layer and one micro-batch, on one rank."""

    kept_bytes: Num  # from the forward pass to the backward pass
    working_bytes: Num  # more, during the layer's own backward pass
    stream_bytes: Num  # the layer's input


def _has_dropout(case: Case) -> bool:
    return habits_of(case).dropout and not case.shape.gated_mlp


def _mlp_copies(case: Case) -> int:
    return habits_of(case).gated_mlp_copies if case.shape.gated_mlp else 2


def _routed_bytes(case: Case, layouts: Layouts) -> tuple[Num, Num]:
    """What a layer's experts save, and the gradients that their backward pass holds beside it."""
    shape, value_bytes = case.shape, case.value_bytes
    if not shape.experts:
        return 0, 0
    tokens, ffn_size = expert_tokens(case, layouts), shape.experts.ffn_size / layouts.expert_tp
    token_bytes = value_bytes * (shape.hidden_size + _mlp_copies(case) * ffn_size)
    if keeps_fp8_copies(case):
        token_bytes = token_bytes - shape.hidden_size - ffn_size
    # The router's logits and probabilities.
    scores = case.rank_tokens(layouts) / layouts.tp * shape.experts.count * 2 * FP32_BYTES
    # A token's gradient is held on both sides of the exchange.
    gradients = tokens * value_bytes * (2 * shape.hidden_size + (shape.mlp_matrices - 1) * ffn_size)
    return expert_share(case) * (tokens * token_bytes + scores), gradients


def _saved_token_bytes(case: Case) -> tuple[float, float]:
    """All but the attention scores: what only sequence parallelism splits, and what TP splits."""
    shape, ffn_size = case.shape, case.shape.plain_ffn_size
    # Plain attention repeats K and V for each head that shares them.
    repeats = 1 if case.training.flash_attention else shape.heads / shape.kv_heads
    keys_and_values = shape.keys_and_values_size * repeats
    # Each norm's input and output, and a one-byte mask for each dropout.
    outside = shape.hidden_size * (4 * case.value_bytes + 2 * _has_dropout(case))
    if shape.latent:  # each latent, before and after its norm
        outside += 2 * case.value_bytes * (shape.latent.query_rank + shape.latent.kv_rank)
    attention = shape.query_size + shape.output_size + keys_and_values
    if habits_of(case).copies_attention:
        # Without GQA, Q is a view that also keeps the first K and V alive.
        attention += shape.query_size + keys_and_values * (shape.kv_heads == shape.heads)
    inside = case.value_bytes * (attention + _mlp_copies(case) * ffn_size)
    if keeps_fp8_copies(case):
        # Each multiply saves its input in one byte. Attention still saves its own output.
        return outside - 2 * shape.hidden_size, inside - ffn_size + shape.output_size
    return outside, inside


def _selective_bytes(case: Case, stream: Num, column: Num, linear: Num, scores: Num) -> Num:
    """`column` is the bytes of one unit of a width that TP splits."""
    shape, selective = case.shape, habits_of(case).selective
    if selective == "attention":  # latent attention makes Q, K and V again from its latents
        return linear - bool(shape.latent) * column * (
            shape.query_size + shape.keys_and_values_size
        )
    if selective == "alternate_layers":
        return (stream + linear + scores) / 2
    # The input; the outputs of attention, and of the Q, V, gate and down projections.
    values_size = shape.keys_and_values_size - shape.kv_size
    widths = shape.query_size + shape.output_size + values_size + shape.plain_ffn_size
    return 2 * stream + column * widths


def layer_activations(case: Case, layouts: Layouts) -> Activations:
    shape, tokens = case.shape, case.rank_tokens(layouts)
    inside_tokens = tokens / layouts.tp
    outside_tokens = np.where(layouts.sequence_parallel, inside_tokens, tokens)
    stream = outside_tokens * (shape.hidden_size * case.value_bytes)
    column = inside_tokens * case.value_bytes
    outside, inside = _saved_token_bytes(case)
    routed, routed_gradients = _routed_bytes(case, layouts)
    linear = outside_tokens * outside + inside_tokens * inside + routed
    # The gradients in the MLP, less the tensor that the down projection has released by then.
    gradients = column * (shape.mlp_matrices - 1) * shape.plain_ffn_size + stream
    gradients = gradients + routed_gradients
    scores: Num = 0
    if not case.training.flash_attention:
        square = inside_tokens * (case.training.sequence_length * shape.heads)
        # The softmax; with dropout, also its mask and the masked copy.
        scores = square * (case.value_bytes + _has_dropout(case) * (case.value_bytes + 1))
        # The gradients on both sides of the softmax, when the MLP's tensors have gone.
        released = column * shape.mlp_matrices * shape.plain_ffn_size
        gradients = np.maximum(gradients, 2 * case.value_bytes * square - released)
    whole = linear + scores
    selective = _selective_bytes(case, stream, column, linear, scores)
    kept = np.select(
        [layouts.recompute == FULL, layouts.recompute == SELECTIVE], [stream, selective], whole
    )
    return Activations(kept_bytes=kept, working_bytes=whole - kept + gradients, stream_bytes=stream)
