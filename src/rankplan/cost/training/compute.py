"""The time that a rank's own kernels take."""

import numpy as np

from rankplan.cost.collectives import Num
from rankplan.cost.training.case import FULL, SELECTIVE, Case, Layouts
from rankplan.spec.value import Value
from rankplan.units import GB, TERA, US

PASSES = 3  # the backward pass costs twice the forward pass


class LayerTime(Value, frozen=True):
    """One layer, one micro-batch, one rank."""

    forward_s: Num
    attention_s: Num  # the part of forward_s in the attention kernel
    recompute_s: Num


def peak_flops(case: Case, *, eight_bit: bool = False) -> float:
    gpu = case.gpu
    if gpu.bf16_tflops is None:
        raise ValueError("a training job needs its GPU's rates")
    if case.training.precision == "fp32":
        return gpu.bf16_tflops * TERA / 2  # TF32
    use_fp8 = eight_bit and case.training.precision == "fp8"
    return (gpu.fp8_tflops if use_fp8 and gpu.fp8_tflops else gpu.bf16_tflops) * TERA


def hbm_s(case: Case, moved_bytes: Num) -> Num:
    if case.gpu.hbm_gb_s is None:
        raise ValueError("a training job needs its GPU's rates")
    return moved_bytes / (case.gpu.hbm_gb_s * GB * case.constants.hbm_efficiency)


def _matmul_s(case: Case, tokens: Num, weights: Num, *, eight_bit: bool) -> Num:
    rate = peak_flops(case, eight_bit=eight_bit) * case.constants.matmul_efficiency
    return 2 * tokens * weights / rate + hbm_s(case, weights * case.value_bytes)


def _attention_s(case: Case, layouts: Layouts) -> Num:
    shape = case.shape
    scores = case.rank_tokens(layouts) * case.training.sequence_length * shape.heads / layouts.tp
    flops = 4 * scores * shape.head_size
    rate = peak_flops(case) * case.constants.attention_efficiency
    if case.training.flash_attention:
        return flops / 2 / rate  # the causal mask's empty half is skipped
    # The scores are written, then read and written by softmax and by dropout, then read.
    return flops / rate + hbm_s(case, 6 * scores * case.value_bytes)


def layer_time(case: Case, layouts: Layouts) -> LayerTime:
    shape, tokens = case.shape, case.rank_tokens(layouts)
    matmuls_s = _matmul_s(case, tokens, shape.layer_matrix_parameters / layouts.tp, eight_bit=True)
    attention_s = _attention_s(case, layouts)
    stream = shape.hidden_size / np.where(layouts.sequence_parallel, layouts.tp, 1)
    # Two norms read and write the stream, and two residual sums read it twice and write it.
    touched = 10 * stream + shape.mlp_matrices * shape.ffn_size / layouts.tp
    kernels_s = matmuls_s + attention_s + hbm_s(case, tokens * touched * case.value_bytes)
    forward_s = np.maximum(kernels_s, case.constants.layer_launch_us * US)
    again = [layouts.recompute == FULL, layouts.recompute == SELECTIVE]
    return LayerTime(forward_s, attention_s, np.select(again, [forward_s, attention_s]))


def head_forward_s(case: Case, layouts: Layouts) -> Num:
    """The output projection and the loss."""
    shape, tokens = case.shape, case.rank_tokens(layouts)
    weights = shape.embedding_parameters / layouts.tp
    loss_s = hbm_s(case, tokens * shape.vocab_size / layouts.tp * 8)
    return _matmul_s(case, tokens, weights, eight_bit=False) + loss_s


def optimizer_s(case: Case, parameters: Num) -> Num:
    """Adam reads the gradient, reads and writes three fp32 states, and writes the weight."""
    return hbm_s(case, parameters * (case.framework.gradient_bytes + 24 + case.value_bytes))


def model_flops(case: Case) -> float:
    """A step's useful work as Megatron-LM counts it: causal attention, and no recomputation."""
    shape, training = case.shape, case.training
    weights = shape.layers * shape.layer_matrix_parameters + shape.embedding_parameters
    attention = shape.layers * training.sequence_length * shape.query_size
    return PASSES * 2.0 * (weights + attention) * training.global_batch * training.sequence_length
