"""How layers and parameters fall on the pipeline's stages."""

import numpy as np

from rankplan.cost.collectives import Num
from rankplan.cost.training.case import Case, Layouts
from rankplan.spec.layout import Layout
from rankplan.spec.model import Shape
from rankplan.spec.value import Value


class Stage(Value, frozen=True):
    """One of the three stages that can be the slowest or the fullest."""

    layers: Num
    position: Num  # 0 is the first
    has_embedding: Num
    has_head: Num


def stage_layers(case: Case, layout: Layout) -> tuple[int, ...]:
    """Spare layers go to the middle stages first: the ends hold the embedding and the head."""
    pp = layout.pp
    each, spare = divmod(case.shape.layers, pp)
    longer = [*range(1, pp - 1), 0][:spare]
    return tuple(each + (stage in longer) for stage in range(pp))


def telling_stages(case: Case, layouts: Layouts) -> tuple[Stage, Stage, Stage]:
    """The first, second and last stage, as `stage_layers` fills them. They may be the same."""
    pp = layouts.pp
    each, spare = np.divmod(case.shape.layers, pp)
    second = np.minimum(1, pp - 1)
    return (
        Stage(each + ((spare == pp - 1) & (pp > 1)), 0, True, pp == 1),
        Stage(each + ((spare > 0) & (pp > 2)), second, pp == 1, pp <= 2),
        Stage(each, pp - 1, pp == 1, True),
    )


def layer_parameters(shape: Shape, layouts: Layouts) -> Num:
    """One layer's parameters on one TP rank."""
    return shape.layer_matrix_parameters / layouts.tp + shape.layer_vector_parameters


def stage_parameters(shape: Shape, layouts: Layouts, stage: Stage) -> Num:
    """A stage's parameters on one TP rank, before any sharding over DP."""
    shared = shape.tied_embeddings & (layouts.pp == 1)
    tables = stage.has_embedding * 1 + stage.has_head * ~shared
    outer = tables * shape.embedding_parameters / layouts.tp
    return (
        stage.layers * layer_parameters(shape, layouts)
        + outer
        + stage.has_embedding * shape.outer_parameters
    )
