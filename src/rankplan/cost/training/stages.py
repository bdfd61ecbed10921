"""How layers and parameters fall on the pipeline's stages."""

import math

import numpy as np

from rankplan.cost.collectives import Num
from rankplan.cost.training.case import Case, Layouts
from rankplan.cost.training.experts import expert_shard_ranks, on_own_grid
from rankplan.spec.layout import Layout
from rankplan.spec.model import Shape
from rankplan.spec.value import Value


class Stage(Value, frozen=True):
    """One of the three stages that can be the slowest or the fullest."""

    layers: Num
    position: Num  # 0 is the first
    has_embedding: Num
    has_head: Num


def _nanotron_split(shape: Shape, pp: int) -> tuple[list[int], int]:
    """As nanotron's `build_model`: a stage ends with the block that takes it past its share.

    A large head can land before the last stage, which leaves the rest empty.
    """
    layer_cost = 4 * shape.hidden_size + 3 * shape.ffn_size
    total = shape.layers * layer_cost + shape.vocab_size
    split, stage = [0] * pp, 0
    for count in range(1, shape.layers + 1):
        split[stage] += 1
        stage += count * layer_cost * pp > total * (stage + 1)
    return split, stage


def _balanced_split(layers: int, pp: int, head_layers: float, least_last: int) -> list[int]:
    """The slowest stage is as quick as it can be, when the head takes as long as `head_layers`."""
    level = (layers + head_layers) / pp - head_layers
    near = (max(math.ceil(level) - step, least_last) for step in range(2))
    # Of two that tie, the fuller last stage wins: it holds the fewest micro-batches.
    last = min(near, key=lambda count: max(count + head_layers, -((count - layers) // (pp - 1))))
    each, spare = divmod(layers - last, pp - 1)
    return [each + (0 < stage <= spare) for stage in range(pp - 1)] + [last]


def _split(case: Case, pp: int, virtual_stages: int) -> tuple[list[int], int]:
    """Each stage's layers, and the stage that holds the head."""
    shape = case.shape
    each, spare = divmod(shape.layers, pp)
    if case.training.framework == "nanotron":
        return _nanotron_split(shape, pp)
    if spare == 0 or each == 0:
        return [each + (stage < spare) for stage in range(pp)], pp - 1
    if virtual_stages > 1 and (shape.layers + 2) % (pp * virtual_stages) == 0:
        return [each, *[each + 1] * (pp - 2), each], pp - 1
    attention = case.training.sequence_length * shape.query_size
    head_layers = shape.embedding_parameters / (shape.active_layer_parameters + attention)
    # Of the last stage's chunks, only the head's may go without a layer.
    least_last = min(max(virtual_stages - 1, 1), each)
    return _balanced_split(shape.layers, pp, head_layers, least_last), pp - 1


def stage_layers(case: Case, layout: Layout) -> tuple[int, ...]:
    return tuple(_split(case, layout.pp, layout.virtual_stages or 1)[0])


def _telling(case: Case, pp: int, virtual_stages: int) -> tuple[int, ...]:
    split, head_at = _split(case, pp, virtual_stages)
    middle_at = max(range(1, head_at), key=split.__getitem__, default=0)
    return split[0], split[middle_at], split[head_at], middle_at, head_at


def telling_stages(case: Case, layouts: Layouts) -> tuple[Stage, Stage, Stage]:
    """The first stage, the earliest longest middle one, and the head's. They may be the same."""
    base = int(layouts.virtual_stages.max(initial=0)) + 1
    keys, rows = np.unique(layouts.pp * base + layouts.virtual_stages, return_inverse=True)
    table = np.array([_telling(case, *divmod(int(key), base)) for key in keys], dtype=np.int64)
    first, middle, last, middle_at, head_at = (column[rows] for column in table.reshape(-1, 5).T)
    alone = head_at == 0
    return (
        Stage(first, 0, True, alone),
        Stage(middle, middle_at, middle_at == 0, alone),
        Stage(last, head_at, alone, True),
    )


class Held(Value, frozen=True):
    """Parameters on one rank, before any sharding over DP."""

    plain: Num
    routed: Num  # the experts', where those are on a grid of their own

    @property
    def total(self) -> Num:
        return self.plain + self.routed

    def sharded(self, case: Case, layouts: Layouts) -> Num:
        """The rank's own part, under ZeRO."""
        plain = self.plain / case.shard_ranks(layouts)
        if not case.shape.experts:
            return plain
        return plain + self.routed / expert_shard_ranks(case, layouts)


def plain_layer_parameters(shape: Shape, layouts: Layouts) -> Num:
    """The mean layer's on one rank, without the routed experts."""
    whole = shape.latent_parameters + shape.router_parameters + shape.layer_vector_parameters
    return (shape.layer_matrix_parameters - shape.latent_parameters) / layouts.tp + whole


def routed_layer_parameters(shape: Shape, layouts: Layouts) -> Num:
    """The experts of one layer on one rank."""
    if not shape.experts:
        return 0
    return np.ceil(shape.experts.count / layouts.ep) * shape.expert_parameters / layouts.expert_tp


def outer_parameters(shape: Shape, layouts: Layouts, stage: Stage) -> Num:
    """What a rank of the stage holds beside its layers."""
    shared = shape.tied_embeddings & (layouts.pp == 1)
    tables = stage.has_embedding * 1 + stage.has_head * ~shared
    sliced = tables * shape.embedding_parameters / layouts.tp
    return sliced + stage.has_embedding * shape.outer_parameters


def stage_parameters(shape: Shape, layouts: Layouts, stage: Stage) -> Held:
    plain = stage.layers * plain_layer_parameters(shape, layouts)
    plain = plain + outer_parameters(shape, layouts, stage)
    if not shape.experts:
        return Held(plain, 0)
    # Only the dense layers that are sure to be on this stage count as such: the first chunk's.
    first_chunk = stage.has_embedding * (stage.layers // layouts.virtual_stages)
    dense = np.minimum(first_chunk, shape.experts.dense_layers)
    routed, apart = (
        (stage.layers - dense) * routed_layer_parameters(shape, layouts),
        on_own_grid(layouts),
    )
    return Held(plain + routed * ~apart, routed * apart)
