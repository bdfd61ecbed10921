"""Peak memory of the fullest rank. Activations follow Korthikanti et al., arXiv:2205.05198."""

import numpy as np

from rankplan.cost.collectives import Num
from rankplan.cost.training.case import FULL, NONE, Case, Layouts
from rankplan.cost.training.stages import Stage, layer_parameters, stage_parameters, telling_stages
from rankplan.units import GIB

FP32_BYTES = 4


def _state_bytes(case: Case, layouts: Layouts, stage: Stage) -> dict[str, Num]:
    """ZeRO 1 shards the optimizer over the DP and CP ranks, 2 the gradients too, 3 the weights."""
    parameters = stage_parameters(case.shape, layouts, stage)
    shards = layouts.dp * layouts.cp

    def held(from_zero: int) -> Num:
        return parameters / np.where(layouts.zero >= from_zero, shards, 1)

    # Adam's two moments, and a master copy unless the weights are fp32 already.
    optimizer_bytes = FP32_BYTES * (2 if case.value_bytes == FP32_BYTES else 3)
    # The layer at work and the one being fetched are whole.
    gathered = 2 * layer_parameters(case.shape, layouts) * (shards > 1)
    return {
        "weights": case.value_bytes * (held(3) + gathered * (layouts.zero == 3)),
        "gradients": case.framework.gradient_bytes * (held(2) + gathered * (layouts.zero >= 2)),
        "optimizer": optimizer_bytes * held(1),
    }


def _layer_activation_bytes(case: Case, layouts: Layouts) -> tuple[Num, Num]:
    """What one layer keeps of one micro-batch, and what it needs more while it is recomputed."""
    shape, tokens = case.shape, case.rank_tokens(layouts)
    stream = shape.hidden_size / np.where(layouts.sequence_parallel, layouts.tp, 1)
    attention = 2 * (shape.query_size + shape.kv_size)
    mlp = shape.mlp_matrices * shape.ffn_size
    # The inputs and outputs of two norms; Q, K, V and attention's output; the MLP's insides.
    linear = tokens * (4 * stream + (attention + mlp) / layouts.tp) * case.value_bytes
    scores = tokens * case.training.sequence_length * shape.heads / layouts.tp
    # Without flash attention: the softmax, its dropout mask and the masked copy.
    quadratic = 0 if case.training.flash_attention else scores * (2 * case.value_bytes + 1)
    kept = np.where(
        layouts.recompute == FULL,
        tokens * stream * case.value_bytes,
        linear + quadratic * (layouts.recompute == NONE),
    )
    return kept, linear + quadratic - kept


def _in_flight(case: Case, layouts: Layouts, stage: Stage) -> Num:
    """Micro-batches whose activations a stage holds at once under (interleaved) 1F1B."""
    pp, chunks = layouts.pp, layouts.virtual_stages
    behind = pp - 1 - stage.position
    interleaved = (2 * behind + (chunks - 1) * pp + 1) / chunks
    return np.minimum(np.where(chunks > 1, interleaved, behind + 1), case.micro_batches(layouts))


def _stage_bytes(case: Case, layouts: Layouts, stage: Stage) -> dict[str, Num]:
    kept, redone = _layer_activation_bytes(case, layouts)
    logits = case.rank_tokens(layouts) * case.shape.vocab_size / layouts.tp
    return _state_bytes(case, layouts, stage) | {
        "activations": stage.layers * kept * _in_flight(case, layouts, stage) + redone,
        "logits": stage.has_head * logits * (case.value_bytes + FP32_BYTES),
    }


def memory_gib(case: Case, layouts: Layouts) -> dict[str, Num]:
    """The parts of the peak on the stage whose peak is highest."""
    stages = [_stage_bytes(case, layouts, stage) for stage in telling_stages(case, layouts)]
    fullest = np.argmax([sum(parts.values()) for parts in stages], axis=0)
    return {key: np.choose(fullest, [parts[key] for parts in stages]) / GIB for key in stages[0]}


def usable_gib(case: Case) -> float:
    """The highest peak of allocated memory that the GPU can carry."""
    constants = case.constants
    for_allocator_gib = case.gpu.memory_gib - constants.outside_allocator_gib
    return for_allocator_gib / (1 + constants.allocator_headroom)


def gpu_gib_needed(case: Case, peak_gib: float) -> float:
    """The inverse of `usable_gib`."""
    return peak_gib * (1 + case.constants.allocator_headroom) + case.constants.outside_allocator_gib
