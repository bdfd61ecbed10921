"""The time that a rank's own kernels take."""

import numpy as np

from rankplan.cost.collectives import Num
from rankplan.cost.training.case import FULL, SELECTIVE, Case, Layouts
from rankplan.cost.training.experts import expert_share, expert_tokens
from rankplan.cost.training.memory_facts import habits_of
from rankplan.spec.frameworks import padded_vocab
from rankplan.spec.value import Value
from rankplan.units import GB, TERA

PASSES = 3  # the backward pass costs twice the forward pass
TILE = 256 * 128  # outputs that one SM works on at a time
SMS = {"volta": 80, "ampere": 108, "ada": 142, "hopper": 132, "blackwell": 148, "cdna3": 304}
USUAL_SMS = 132
FLASH_BACKWARD = 2.5  # it computes the scores again (Dao, 2023)
FLASH_BLOCK = 128  # the blocks on the causal diagonal are computed whole
TILE_ROWS = 128  # an expert's tokens are padded to this
LOSS_BYTES = 8  # a logit is read and written at 16 bits, forward and backward
# PyTorch's non-reentrant checkpoint stops once it has what the backward pass needs, which is
# before the layer's last multiply.
STOPS_EARLY = ("fsdp", "torchtitan")


Size = tuple[Num, Num]  # the inputs and outputs of a linear layer


class Pass(Value, frozen=True):
    """One micro-batch through some kernels, on one rank."""

    forward_s: Num
    backward_s: Num

    def __add__(self, other: "Pass") -> "Pass":
        return Pass(self.forward_s + other.forward_s, self.backward_s + other.backward_s)

    def times(self, factor: Num) -> "Pass":
        return Pass(self.forward_s * factor, self.backward_s * factor)

    @property
    def total_s(self) -> Num:
        return self.forward_s + self.backward_s


class LayerTime(Value, frozen=True):
    whole: Pass
    attention: Pass  # the part of it in the attention kernel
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
    return moved_bytes / (case.gpu.hbm_gb_s * GB)


def _elementwise_s(case: Case, moved_bytes: Num) -> Num:
    return hbm_s(case, moved_bytes) * case.constants.elementwise_factor


def _matmul_s(case: Case, outputs: Num, inner: Num, flops_s: Num) -> Num:
    """Tiles run in waves, one an SM, and each pays for its start and its store."""
    wave = TILE * SMS.get(case.gpu.generation or "", USUAL_SMS)
    idle = np.ceil(outputs / wave) * wave - outputs
    worked = outputs + case.constants.wave_quantization * idle
    return 2 * worked * (inner + case.constants.matmul_ramp) / flops_s


def _matmul_flops_s(case: Case, fp8_speedup: Num = 1) -> Num:
    in_fp8 = peak_flops(case, eight_bit=True) > peak_flops(case)
    return peak_flops(case) * case.constants.matmul_efficiency * (fp8_speedup if in_fp8 else 1)


def _linear_time(case: Case, tokens: Num, size: Size, flops_s: Num, matrices: Num = 1) -> Pass:
    """Forward; then the gradient of the input, and that of the weight, added to its buffer.

    The matrices of a grouped multiply share out the tokens, and their tiles share the waves.
    """
    inputs, outputs = size
    weights = matrices * inputs * outputs
    read_s = hbm_s(case, weights * case.value_bytes)
    forward_s = np.maximum(_matmul_s(case, tokens * outputs, inputs, flops_s), read_s)
    input_gradient_s = np.maximum(_matmul_s(case, tokens * inputs, outputs, flops_s), read_s)
    weight_gradient_s = _matmul_s(case, weights, tokens / matrices, flops_s)
    summed_s = hbm_s(case, weights * case.constants.weight_bytes_moved)
    return Pass(forward_s, input_gradient_s + weight_gradient_s + summed_s)


def _attended_tokens(case: Case) -> Num:
    """The keys before the mean query, over the layers with and without a window."""
    shape, length = case.shape, case.training.sequence_length
    if not shape.sliding_window:
        return length / 2
    window = min(shape.sliding_window, length)
    unseen = (length - window) ** 2 / (2 * length)
    return length / 2 - unseen * shape.sliding_layers / shape.layers


def _attention_time(case: Case, layouts: Layouts) -> Pass:
    shape, constants, length = case.shape, case.constants, case.training.sequence_length
    queries = case.rank_tokens(layouts) * shape.heads / layouts.tp
    head_size = (shape.query_size + shape.output_size) / (2 * shape.heads)  # of Q and of V
    if case.training.flash_attention:
        width = np.ceil(head_size / 32) * 32  # the kernels pad to this
        # A ring visits the diagonal of each of its 2 × CP chunks in a call of its own.
        keys = _attended_tokens(case) + FLASH_BLOCK * layouts.cp
        flops_s = peak_flops(case) * constants.attention_efficiency * constants.attention_kernel
        forward_s = 4 * queries * keys * width / flops_s
        return Pass(forward_s, FLASH_BACKWARD * forward_s)
    slowdown = np.where(shape.head_size % 8, constants.unaligned_slowdown, 1)
    flops_s = peak_flops(case) * constants.matmul_efficiency / slowdown
    scores_s = hbm_s(case, queries * length * case.value_bytes * constants.score_passes)
    forward_s = 4 * queries * length * head_size / flops_s
    return Pass(forward_s + scores_s, 2 * forward_s + 1.5 * scores_s)


def _attention_linears(case: Case, layouts: Layouts) -> tuple[Pass, Pass]:
    """The projections before attention, and the one after it."""
    shape, tokens, tp = case.shape, case.rank_tokens(layouts), layouts.tp
    hidden, flops_s = shape.hidden_size, _matmul_flops_s(case, case.constants.fp8_speedup)
    after = _linear_time(case, tokens, (shape.output_size / tp, hidden), flops_s)
    if not (latent := shape.latent):
        size = hidden, (shape.query_size + shape.keys_and_values_size) / tp
        return _linear_time(case, tokens, size, flops_s), after
    down = hidden, latent.query_rank + latent.cached_size
    queries = latent.query_rank or hidden, shape.query_size / tp
    up = latent.kv_rank, (shape.keys_and_values_size - shape.heads * latent.rope_size) / tp
    before = _linear_time(case, tokens / tp, down, flops_s)
    return sum((_linear_time(case, tokens, size, flops_s) for size in (queries, up)), before), after


def _mlp_sizes(case: Case, ffn_size: Num) -> tuple[Size, Size]:
    hidden = case.shape.hidden_size
    return (hidden, (case.shape.mlp_matrices - 1) * ffn_size), (ffn_size, hidden)


def _plain_mlp_linears(case: Case, layouts: Layouts) -> list[Pass]:
    """Up and down: a dense layer's MLP, or the shared experts."""
    ffn_size, tokens = case.shape.plain_ffn_size, case.rank_tokens(layouts)
    flops_s = _matmul_flops_s(case, case.constants.fp8_speedup)
    sizes = _mlp_sizes(case, ffn_size / layouts.tp)
    return [_linear_time(case, tokens, size, flops_s).times(ffn_size > 0) for size in sizes]


def _routed_time(case: Case, layouts: Layouts) -> Pass:
    """The router, the sorting of tokens by expert and back, and the grouped multiplies."""
    shape, constants = case.shape, case.constants
    if not (experts := shape.experts):
        return Pass(0, 0)
    tokens, held = expert_tokens(case, layouts), np.ceil(experts.count / layouts.ep)
    ffn_size = experts.ffn_size / layouts.expert_tp
    touched = constants.routing_passes * shape.hidden_size + shape.mlp_matrices * ffn_size
    touched_s = _elementwise_s(case, tokens * touched * case.value_bytes)
    router = _linear_time(
        case,
        case.rank_tokens(layouts) / layouts.tp,
        (shape.hidden_size, experts.count),
        _matmul_flops_s(case),
    )
    flops_s = _matmul_flops_s(case, constants.grouped_fp8_speedup) * constants.grouped_efficiency
    padded = tokens + held * TILE_ROWS / 2
    linears = (_linear_time(case, padded, n, flops_s, held) for n in _mlp_sizes(case, ffn_size))
    whole: Pass = sum(linears, router + Pass(touched_s, 1.5 * touched_s))
    return whole.times(expert_share(case))


def layer_time(case: Case, layouts: Layouts) -> LayerTime:
    shape, tokens = case.shape, case.rank_tokens(layouts)
    stream = shape.hidden_size / np.where(layouts.sequence_parallel, layouts.tp, 1)
    # Two norms read and write the stream, and two residual sums read it twice and write it.
    # Q and K are rotated or transposed, and the activation reads and writes the MLP's inside.
    inside = 2 * (shape.query_size + shape.kv_size) + shape.mlp_matrices * shape.plain_ffn_size
    touched_s = _elementwise_s(
        case, tokens * (10 * stream + inside / layouts.tp) * case.value_bytes
    )
    attention, routed = _attention_time(case, layouts), _routed_time(case, layouts)
    (before, after), (up, down) = (
        _attention_linears(case, layouts),
        _plain_mlp_linears(case, layouts),
    )
    whole = attention + Pass(touched_s, 1.5 * touched_s) + before + after + up + down + routed
    full_s = whole.forward_s - (case.training.framework in STOPS_EARLY) * down.forward_s
    unsaved_s = touched_s + after.forward_s + up.forward_s / 2 + routed.forward_s
    selective_s = {
        "attention": (not case.training.flash_attention) * attention.forward_s
        + bool(shape.latent) * before.forward_s,
        "alternate_layers": full_s / 2,
    }.get(habits_of(case).selective, unsaved_s)
    again_s = (layouts.recompute == FULL) * full_s + (layouts.recompute == SELECTIVE) * selective_s
    return LayerTime(whole, attention, again_s)


def head_time(case: Case, layouts: Layouts) -> Pass:
    """The output projection and the loss."""
    shape, tokens = case.shape, case.rank_tokens(layouts)
    logits = padded_vocab(case.framework, shape.vocab_size, layouts.tp) / layouts.tp
    loss_s = _elementwise_s(case, tokens * logits * LOSS_BYTES / 2)
    flops_s = _matmul_flops_s(case)
    projection = _linear_time(case, tokens, (shape.hidden_size, logits), flops_s)
    return projection + Pass(loss_s, loss_s)


def optimizer_s(case: Case, parameters: Num) -> Num:
    return hbm_s(case, parameters * case.constants.optimizer_bytes_moved)


def model_flops(case: Case) -> float:
    """A step's useful work as Megatron-LM counts it: causal attention, and no recomputation."""
    shape, training = case.shape, case.training
    weights = shape.layers * shape.active_layer_parameters + shape.embedding_parameters
    attention = shape.layers * _attended_tokens(case) * (shape.query_size + shape.output_size)
    tokens = training.global_batch * training.sequence_length
    return float(PASSES * 2 * (weights + attention) * tokens)
