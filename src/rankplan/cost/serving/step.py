"""The time of one engine step, which takes some requests' next token and some prompts' tokens."""

import numpy as np

from rankplan.cost import constants
from rankplan.cost.collectives import Num, Protocol, pattern_s, rate_on
from rankplan.cost.serving.floor import ACTIVATION_BYTES
from rankplan.cost.serving.memory import held_tokens
from rankplan.cost.serving.replica import Replica
from rankplan.cost.serving.weights import kv_heads_per_rank, mlp_ranks
from rankplan.spec.precision import BYTES_PER_VALUE
from rankplan.spec.value import Value
from rankplan.units import GB, TERA, US


class Batch(Value, frozen=True, kw_only=True):
    decoding: Num  # requests
    prompts: Num = 0  # requests


def _rates(replica: Replica) -> tuple[Num, Num]:
    """Memory bandwidth and 16-bit compute, as sustained."""
    gpu, tuned = replica.gpu, replica.constants
    if gpu.hbm_gb_s is None or gpu.bf16_tflops is None:
        raise ValueError("serving latency needs the GPU's rates")
    tflops = gpu.bf16_tflops / (2 if replica.serving.precision == "fp32" else 1)
    bytes_s = gpu.hbm_gb_s * GB * tuned["bandwidth_efficiency"]
    return bytes_s, tflops * TERA * tuned["matmul_efficiency"]


def _matmul_s(replica: Replica, tokens: Num, weights: Num, *, quantized: bool) -> Num:
    """Reading the weights and multiplying by them overlap in part."""
    (bytes_s, flops_s), precision = _rates(replica), replica.serving.precision
    weight_bytes = BYTES_PER_VALUE[precision]
    # Four-bit weights are widened before they are multiplied.
    if quantized and (precision == "int8" or (precision == "fp8" and replica.gpu.fp8_tflops)):
        flops_s = flops_s * replica.constants["fp8_speedup"]
    read_s = weights * (weight_bytes if quantized else max(weight_bytes, 2)) / bytes_s
    norm = replica.constants["roofline_norm"]
    return (read_s**norm + (2 * tokens * weights / flops_s) ** norm) ** (1 / norm)


def mean_context_tokens(replica: Replica, output_share: Num) -> Num:
    """The cache that a running request holds. A long answer is running for longer."""
    inputs, outputs = replica.serving.input_tokens, replica.serving.output_tokens
    return sum(
        in_share
        * out_share
        * answer
        / outputs.mean
        * held_tokens(replica.shape, prompt + output_share * answer)
        for prompt, in_share in inputs.shares
        for answer, out_share in outputs.shares
    )


def _attention_s(replica: Replica, batch: Batch) -> Num:
    shape, layout, tuned = replica.shape, replica.layout, replica.constants
    bytes_s, flops_s = _rates(replica)
    value_bytes = BYTES_PER_VALUE[replica.serving.kv_precision]
    token_bytes = 2 * kv_heads_per_rank(shape, layout.tp) * shape.head_size * value_bytes
    cache_s = batch.decoding * mean_context_tokens(replica, 0.5) * token_bytes / bytes_s
    cache_s = (
        cache_s / tuned["cache_efficiency"] * (tuned["narrow_cache_cost"] if value_bytes < 2 else 1)
    )
    # A prompt's token attends to the half of the prompt before it, or to its window.
    pairs = sum(
        share * n * held_tokens(shape, n / 2) for n, share in replica.serving.input_tokens.shares
    )
    attention_flops_s = flops_s / tuned["matmul_efficiency"] * tuned["attention_efficiency"]
    prompts_s = batch.prompts * 4 * pairs * shape.query_size / layout.tp / attention_flops_s
    copied = replica.serving.engine == "sglang"  # its CP ranks each keep every token
    return cache_s / (1 if copied else layout.cp) + prompts_s / layout.cp


def _nccl() -> Protocol:
    tuned = constants.values("training", {"generation": None, "framework": None})
    return Protocol(tuned["collective_start_us"] * US, tuned["collective_ramp"])


def _traffic_s(replica: Replica, stream_bytes: Num) -> Num:
    """One layer's two all-reduces, and with CP its two exchanges."""
    layout, links, tuned, nccl = replica.layout, replica.links, replica.constants, _nccl()
    protocol = Protocol(
        np.where(links.tp_on_nvlink, tuned["all_reduce_start_us"] * US, nccl.start_s),
        np.where(links.tp_on_nvlink, tuned["all_reduce_ramp"], nccl.ramp),
    )
    ranks = mlp_ranks(replica.serving, layout)
    link = links.cp if np.any(ranks > layout.tp) else links.tp
    reduce_s = pattern_s("all_reduce", "ring", stream_bytes, rate_on(link, ranks), protocol)
    exchange_s = pattern_s(
        "all_to_all", "all_to_all", stream_bytes / ranks, rate_on(links.cp, layout.cp), nccl
    )
    return 2 * (reduce_s * tuned["all_reduce_wait"] * (ranks > 1) + exchange_s * (layout.cp > 1))


def _layer_s(replica: Replica, batch: Batch, tokens: Num) -> Num:
    shape, tuned = replica.shape, replica.constants
    tp = mlp_ranks(replica.serving, replica.layout)
    kv = 2 * shape.hidden_size * shape.head_size
    weights = (shape.layer_matrix_parameters - kv * shape.kv_heads) / tp + kv * kv_heads_per_rank(
        shape, tp
    )
    # Two fused sums and norms each read and write the stream twice.
    touched = (
        8 * shape.hidden_size + (2 * shape.query_size + shape.mlp_matrices * shape.ffn_size) / tp
    )
    quantized = BYTES_PER_VALUE[replica.serving.precision] < 2
    return (
        _matmul_s(replica, tokens, weights, quantized=True)
        + _attention_s(replica, batch)
        + tokens * touched * ACTIVATION_BYTES * tuned["elementwise_factor"] / _rates(replica)[0]
        + _traffic_s(replica, tokens * shape.hidden_size * ACTIVATION_BYTES)
        + (tuned["layer_us"] + quantized * tuned["quantized_layer_us"]) * US
    )


def step_s(replica: Replica, batch: Batch) -> Num:
    """Through all stages. CP ranks share out either the weights or a prompt's tokens."""
    shape, layout, tuned = replica.shape, replica.layout, replica.constants
    token_shards = layout.tp * layout.cp / mlp_ranks(replica.serving, layout)
    tokens = batch.decoding + batch.prompts * replica.serving.input_tokens.mean / token_shards
    layer_s = _layer_s(replica, batch, tokens)
    # A step with a prompt in it runs outside the CUDA graphs, so the host may be the slower.
    eager_s = (batch.prompts > 0) * tuned["eager_layer_us"] * US
    layer_s = (layer_s**4 + eager_s**4) ** (1 / 4)
    sampled = batch.decoding + batch.prompts
    head_s = _matmul_s(replica, sampled, shape.embedding_parameters / layout.tp, quantized=False)
    sent_bytes = tokens * shape.hidden_size * ACTIVATION_BYTES / layout.tp
    send_s = pattern_s("send", "chain", sent_bytes, rate_on(replica.links.pp, layout.pp), _nccl())
    host_s = (tuned["step_us"] * layout.pp + sampled * tuned["token_us"]) * US
    return shape.layers * layer_s + head_s + (layout.pp - 1) * send_s + host_s
