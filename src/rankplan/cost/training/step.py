"""The time of one training step: the ranks' own work, then the transfers at given rates."""

import numpy as np

from rankplan.cost.collectives import Num, Rates, Route, Transfer, transfer_s
from rankplan.cost.training.case import Case, Layouts
from rankplan.cost.training.compute import (
    PASSES,
    head_forward_s,
    layer_time,
    model_flops,
    optimizer_s,
    peak_flops,
)
from rankplan.cost.training.stages import stage_parameters, telling_stages
from rankplan.cost.training.transfers import cp_transfers, dp_transfers, pp_transfers, tp_transfers
from rankplan.spec.layout import Axis
from rankplan.spec.value import Value
from rankplan.units import US


class Work(Value, frozen=True, kw_only=True, eq=False):
    """All of a step that does not depend on where the ranks are."""

    own_s: dict[str, Num]  # on the slowest stage
    transfers: dict[Axis, list[Transfer]]
    exposed_share: dict[Axis, Num]  # of what `Transfer.hidden_s` does not cover
    bubble_share: Num  # idle time, over the slowest stage's busy time
    launch_s: float

    @property
    def routes(self) -> tuple[Route, ...]:
        listed = (each for transfers in self.transfers.values() for each in transfers)
        return tuple(dict.fromkeys(route for each in listed for route in each.routes))


def work_of(case: Case, layouts: Layouts) -> Work:
    shape, micro_batches = case.shape, case.micro_batches(layouts)
    layer, head_s = layer_time(case, layouts), head_forward_s(case, layouts)
    stages = telling_stages(case, layouts)
    forwards_s = [stage.layers * layer.forward_s + stage.has_head * head_s for stage in stages]
    layers = np.choose(np.argmax(forwards_s, axis=0), [stage.layers for stage in stages])
    forward_s = np.max(forwards_s, axis=0)
    parameters = np.max([stage_parameters(shape, layouts, stage) for stage in stages], axis=0)
    updated = parameters / np.where(layouts.zero >= 1, layouts.dp * layouts.cp, 1)

    compute_s = micro_batches * PASSES * forward_s
    # While the pipeline fills and drains, the slowest stage waits for each of the others once.
    others = (shape.layers * layer.forward_s + head_s) / forward_s - 1
    layer_runs = micro_batches * layers
    transfers: dict[Axis, list[Transfer]] = {
        "tp": tp_transfers(case, layouts, layer_runs),
        "cp": cp_transfers(case, layouts, layer_runs, layer),
        "pp": pp_transfers(case, layouts, compute_s),
        "dp": dp_transfers(case, layouts, parameters, layers, forward_s),
    }
    tp_overlaps = layouts.sequence_parallel & case.training.overlap
    return Work(
        own_s={
            "compute": compute_s,
            "recompute": layer_runs * layer.recompute_s,
            "optimizer": optimizer_s(case, updated),
        },
        transfers={
            axis: [each for each in listed if np.any(each.count)]
            for axis, listed in transfers.items()
        },
        exposed_share={"tp": 1 - case.constants.tp_hidden_share * tp_overlaps},
        bubble_share=others / (layouts.virtual_stages * micro_batches),
        launch_s=case.constants.collective_launch_us * US,
    )


def exposed_s(work: Work, axis: Axis, transfer: Transfer, rates: Rates) -> Num:
    """The part of a transfer's time that the step waits for."""
    total_s = transfer.count * (transfer_s(transfer, rates) + work.launch_s)
    return np.maximum(total_s - transfer.hidden_s, 0) * work.exposed_share.get(axis, 1)


def time_breakdown_s(work: Work, rates: Rates) -> dict[str, Num]:
    """The parts of a step, which add up to its time."""
    parts = dict(work.own_s)
    for axis, transfers in work.transfers.items():
        parts[axis] = sum(exposed_s(work, axis, each, rates) for each in transfers)
    in_pipeline_s = sum(parts[key] for key in ("compute", "recompute", "tp", "cp", "pp"))
    return parts | {"bubble": work.bubble_share * in_pipeline_s}


def step_time_s(work: Work, rates: Rates) -> Num:
    return sum(time_breakdown_s(work, rates).values())


def mfu(case: Case, gpus: int, step_s: float) -> float:
    """Against the peak of the job's own precision."""
    return model_flops(case) / (step_s * gpus * peak_flops(case, eight_bit=True))
