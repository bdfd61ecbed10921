"""The weights on one rank of each stage of a serving replica."""

import math
from itertools import accumulate, pairwise

from rankplan.cost.serving.engines import VOCAB_MULTIPLE, activation_bytes
from rankplan.spec.job import EngineName, Serving
from rankplan.spec.layout import Layout
from rankplan.spec.model import Experts, Model, Quantization, Shape
from rankplan.spec.precision import BYTES_PER_VALUE, FP32_BYTES, Precision

_USUAL_GROUP: dict[Precision, int] = {"int4": 128, "mxfp4": 32}
_MXFP4_TILE = 128  # the kernels pad a rank's slice of an expert to this


def engine_stage_layers(layers: int, pp: int, engine: EngineName) -> list[int]:
    """Spare layers go before the last stage in vLLM, last in SGLang and first in TensorRT-LLM."""
    each, spare = divmod(layers, pp)
    end = {"vllm": pp - 1, "sglang": pp, "trtllm": spare}[engine]
    return [each + (end - spare <= stage < end) for stage in range(pp)]


def kv_heads_per_rank(shape: Shape, tp: int) -> int:
    """Past one head a rank, the heads are copied."""
    return -(-shape.kv_heads // tp)


def cached_values(shape: Shape, tp: int) -> int:
    """What one layer caches for a token on one rank."""
    if shape.latent:
        return shape.latent.cached_size
    return 2 * kv_heads_per_rank(shape, tp) * shape.head_size


def attention_weights(shape: Shape, tp: int, head_ranks: int) -> float:
    """One layer's on one rank. KV heads are split over `tp` ranks, and the latents over none."""
    if shape.latent:
        whole = shape.latent_parameters
        return whole + (shape.attention_parameters - whole) / head_ranks
    return shape.hidden_size * (2 * shape.query_size / head_ranks + cached_values(shape, tp))


def expert_width(experts: Experts, layout: Layout, precision: Precision) -> float:
    """One rank's slice of an expert's intermediate size."""
    width = experts.ffn_size / layout.degree("expert_tp")
    return math.ceil(width / _MXFP4_TILE) * _MXFP4_TILE if precision == "mxfp4" else width


def mlp_ranks(serving: Serving, layout: Layout) -> int:
    """The ranks that share an MLP or a vocabulary. vLLM and SGLang carve CP out of these."""
    return layout.tp * (1 if serving.engine == "trtllm" else layout.cp)


def query_ranks(serving: Serving, layout: Layout) -> int:
    """The ranks that share out the query heads."""
    return layout.tp * (layout.cp if serving.engine == "vllm" else 1)


def engine_padded_vocab(shape: Shape, engine: EngineName, ranks: int) -> int:
    """vLLM alone does not pad further where the ranks need it."""
    multiple = ranks if engine == "trtllm" else VOCAB_MULTIPLE
    if engine == "sglang" and engine_padded_vocab(shape, "vllm", ranks) % ranks:
        multiple *= ranks
    return math.ceil(shape.vocab_size / multiple) * multiple


def stored_as(model: Model, precision: Precision) -> Quantization:
    """The checkpoint's own format if it has this precision, and otherwise the usual one."""
    if model.quantization and model.quantization.precision == precision:
        return model.quantization
    return Quantization(precision=precision, method="", group_size=_USUAL_GROUP.get(precision))


def _scale_bytes(stored: Quantization, weights: float, rows: float) -> float:
    if BYTES_PER_VALUE[stored.precision] >= 2:
        return 0
    if stored.block_size:
        return FP32_BYTES * weights / stored.block_size**2
    if not stored.group_size:
        return FP32_BYTES * rows
    if stored.precision in ("fp8", "mxfp4"):
        return weights / stored.group_size  # an 8-bit scale
    # A 16-bit scale, and a zero point as wide as a weight.
    return (2 + BYTES_PER_VALUE[stored.precision]) * weights / stored.group_size


def _matrix_bytes(stored: Quantization, weights: float, rows: float, plain_bytes: float) -> float:
    converted = weights * BYTES_PER_VALUE[stored.precision] + _scale_bytes(stored, weights, rows)
    plain = 0 if stored.experts_only else stored.unquantized_share
    return (1 - plain) * converted + plain * weights * plain_bytes


def _layer_bytes(
    stored: Quantization, shape: Shape, serving: Serving, layout: Layout, ffn_size: int
) -> float:
    """Attention and a plain MLP of `ffn_size`, which attention DP copies."""
    head_ranks, ffn = query_ranks(serving, layout), ffn_size / mlp_ranks(serving, layout)
    weights = attention_weights(shape, layout.tp, head_ranks)
    weights += shape.mlp_matrices * shape.hidden_size * ffn
    rows = shape.query_size / head_ranks + cached_values(shape, layout.tp)
    rows += (shape.mlp_matrices - 1) * ffn + 2 * shape.hidden_size
    plain, plain_bytes = float(shape.layer_vector_parameters), activation_bytes(serving)
    if latent := shape.latent:  # decode keeps its own copy of the projections up to K and V
        up_size = shape.head_size - latent.rope_size + latent.value_size
        plain += latent.kv_rank * up_size * shape.heads / head_ranks
    if stored.experts_only:
        return (weights + plain) * plain_bytes
    return _matrix_bytes(stored, weights, rows, plain_bytes) + plain * plain_bytes


def _bytes_by_layer(model: Model, shape: Shape, serving: Serving, layout: Layout) -> list[float]:
    stored, plain_bytes = stored_as(model, serving.precision), activation_bytes(serving)
    dense = _layer_bytes(stored, shape, serving, layout, shape.ffn_size)
    if not (experts := shape.experts):
        return [dense] * shape.layers
    width = expert_width(experts, layout, serving.precision)
    weights = shape.mlp_matrices * shape.hidden_size * width
    rows = (shape.mlp_matrices - 1) * width + shape.hidden_size
    each = _matrix_bytes(stored, weights, rows, plain_bytes)
    each += experts.vector_parameters * plain_bytes
    routed = math.ceil(experts.count / layout.degree("ep")) * each
    rest = _layer_bytes(stored, shape, serving, layout, experts.shared_ffn_size)
    rest += shape.router_parameters * plain_bytes
    return [dense] * experts.dense_layers + [rest + routed] * shape.expert_layers


def _position_parameters(shape: Shape) -> int:
    """What lies outside the layers and is too large to be the final norm."""
    return max(shape.outer_parameters - 2 * shape.hidden_size, 0)


def _rotary_bytes(model: Model, shape: Shape, serving: Serving) -> float:
    """One table of sines and cosines a rank, for every position that the model states."""
    if _position_parameters(shape):
        return 0
    value_bytes = activation_bytes(serving) if serving.engine == "vllm" else FP32_BYTES
    rotated = shape.latent.rope_size if shape.latent else shape.head_size
    return (model.max_context or 0) * rotated * value_bytes


def stage_weight_bytes(model: Model, shape: Shape, serving: Serving, layout: Layout) -> list[float]:
    layer_bytes = _bytes_by_layer(model, shape, serving, layout)
    ranks, plain_bytes = mlp_ranks(serving, layout), activation_bytes(serving)
    rows = engine_padded_vocab(shape, serving.engine, ranks) / ranks
    table_bytes = rows * shape.hidden_size * plain_bytes

    cuts = accumulate(engine_stage_layers(shape.layers, layout.pp, serving.engine), initial=0)
    stages = [sum(layer_bytes[start:end]) for start, end in pairwise(cuts)]
    stages[0] += table_bytes + _position_parameters(shape) * plain_bytes
    stages[-1] += (shape.outer_parameters - _position_parameters(shape)) * plain_bytes
    if layout.pp > 1 or not shape.tied_embeddings:
        stages[-1] += table_bytes
    stated_over_counted = model.parameters / shape.parameters
    rotary_bytes = _rotary_bytes(model, shape, serving)
    return [stated_over_counted * each + rotary_bytes for each in stages]


def weight_bytes(model: Model, serving: Serving, layout: Layout) -> float:
    """The weights on the rank that holds most."""
    if model.shape is None:
        return model.parameters * BYTES_PER_VALUE[serving.precision] / layout.tp / layout.pp
    return max(stage_weight_bytes(model, model.shape, serving, layout))
