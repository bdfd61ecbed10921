"""What one rank of a serving replica holds."""

import math

from rankplan.spec.job import EngineName, Serving
from rankplan.spec.layout import Layout
from rankplan.spec.model import Model, Shape
from rankplan.spec.precision import BYTES_PER_VALUE


def stage_layers(layers: int, pp: int, engine: EngineName) -> list[int]:
    """vLLM gives spare layers to the stages before the last; SGLang gives them to the last."""
    each, spare = divmod(layers, pp)
    end = pp if engine == "sglang" else pp - 1
    return [each + (end - spare <= stage < end) for stage in range(pp)]


def kv_heads_per_rank(shape: Shape, tp: int) -> int:
    """Past one head a rank, the heads are copied."""
    return math.ceil(shape.kv_heads / tp)


def _stage_weight_bytes(model: Model, shape: Shape, serving: Serving, layout: Layout) -> float:
    matrix_bytes = BYTES_PER_VALUE[serving.precision]
    plain_bytes = max(matrix_bytes, 2)  # quantisation leaves embeddings and norms alone
    if model.quantization and model.quantization.precision == serving.precision:
        matrix_bytes += model.quantization.unquantized_share * (plain_bytes - matrix_bytes)

    kv = 2 * shape.hidden_size * shape.head_size
    sharded = (shape.layer_matrix_parameters - kv * shape.kv_heads) / layout.tp
    matrices = sharded + kv * kv_heads_per_rank(shape, layout.tp)
    layer_bytes = matrices * matrix_bytes + shape.layer_vector_parameters * plain_bytes
    table_bytes = shape.embedding_parameters / layout.tp * plain_bytes

    stages = [n * layer_bytes for n in stage_layers(shape.layers, layout.pp, serving.engine)]
    stages[0] += table_bytes + shape.outer_parameters * plain_bytes
    if layout.pp > 1 or not shape.tied_embeddings:
        stages[-1] += table_bytes
    return max(stages)


def weight_bytes(model: Model, serving: Serving, layout: Layout) -> float:
    """The weights on the rank that holds most."""
    if model.shape is None:
        return model.parameters * BYTES_PER_VALUE[serving.precision] / layout.tp / layout.pp
    stated_over_counted = model.parameters / model.shape.parameters
    return stated_over_counted * _stage_weight_bytes(model, model.shape, serving, layout)


def kv_bytes_per_token(shape: Shape, serving: Serving, layout: Layout) -> float:
    """The cache that one token of a replica's context takes on the rank with most layers."""
    layers = math.ceil(shape.layers / layout.pp)
    values = 2 * layers * kv_heads_per_rank(shape, layout.tp) * shape.head_size
    return values * BYTES_PER_VALUE[serving.kv_precision] / layout.cp
