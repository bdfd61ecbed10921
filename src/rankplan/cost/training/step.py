"""The time of one training step: the ranks' own work, then the transfers at given rates."""

import functools
from collections.abc import Sequence

import numpy as np
from msgspec.structs import astuple

from rankplan.cost.collectives import Num, Protocol, Rates, Route, Transfer, transfer_s
from rankplan.cost.training import compute
from rankplan.cost.training.case import FULL, Case, Layouts
from rankplan.cost.training.compute import PASSES, LayerTime, Pass
from rankplan.cost.training.experts import expert_share
from rankplan.cost.training.stages import Held, Stage, stage_parameters, telling_stages
from rankplan.cost.training.transfers import (
    cp_transfers,
    dp_transfers,
    ep_transfers,
    gradient_rounds,
    pp_transfers,
    tp_transfers,
)
from rankplan.spec.layout import GroupAxis
from rankplan.spec.value import Value
from rankplan.units import US

IN_LAYERS = ("compute", "recompute", "tp", "cp", "ep")
# Host and GPU run side by side, so a pass takes the longer of their times. This norm rounds
# that corner off, as the two are never in step for every kernel.
LAUNCH_NORM = 4


class Window(Value, frozen=True):
    """Compute that transfers can run behind."""

    seconds: Num  # in one step
    share: Num  # of those transfers, the most that can hide


class Work(Value, frozen=True, kw_only=True, eq=False):
    """All of a step that does not depend on where the ranks are."""

    own_s: dict[str, Num]  # on the slowest stage
    host_s: Num  # to launch all of that
    transfers: dict[GroupAxis, list[Transfer]]
    windows: dict[str, Window]
    bubble_share: Num  # idle time, over the slowest stage's busy time
    straggler_share: Num
    protocol: Protocol
    overlap_slowdown: Num

    @property
    def routes(self) -> tuple[Route, ...]:
        listed = (each for transfers in self.transfers.values() for each in transfers)
        return tuple(dict.fromkeys(route for each in listed for route in each.routes))


class _Slowest(Value, frozen=True):
    """The stage that sets the pipeline's pace, and its time for one micro-batch."""

    layers: Num
    own: Pass
    others: Num  # the time of all other stages, over this one's


def _slowest(case: Case, stages: Sequence[Stage], layer: LayerTime, head: Pass) -> _Slowest:
    layer_s = layer.whole.total_s + layer.recompute_s
    layers: Num = 0
    heads: Num = 0
    most_s: Num = 0.0
    for stage in stages:
        stage_s = stage.layers * layer_s + stage.has_head * head.total_s
        slower = stage_s > most_s
        layers, heads = (
            np.where(slower, stage.layers, layers),
            np.where(slower, stage.has_head, heads),
        )
        most_s = np.maximum(most_s, stage_s)
    own = Pass(
        layers * layer.whole.forward_s + heads * head.forward_s,
        layers * layer.whole.backward_s + heads * head.backward_s,
    )
    return _Slowest(layers, own, (case.shape.layers * layer_s + head.total_s) / most_s - 1)


def _windows(
    case: Case, layouts: Layouts, layer: LayerTime, slowest: _Slowest
) -> dict[str, Window]:
    micro_batches, overlap, own = case.micro_batches(layouts), case.training.overlap, slowest.own
    attention_s = micro_batches * slowest.layers * layer.attention.total_s
    backward_s = own.backward_s + slowest.layers * layer.recompute_s
    later_buckets = overlap * (1 - 1 / np.maximum(slowest.layers, 1))  # the first cannot hide
    tp_share = overlap * layouts.sequence_parallel * case.constants.tp_hidden_share
    tp_share = tp_share * (not case.shape.latent)  # Megatron has no TP overlap for it
    tp_share = np.maximum(tp_share, case.constants.tp_backward_share)
    return {
        "matmuls": Window(micro_batches * own.total_s - attention_s, tp_share),
        "attention": Window(attention_s * (1 - 1 / layouts.cp), 1),
        "layers": Window(micro_batches * own.total_s, case.constants.ep_hidden_share),
        "chunks": Window(micro_batches * own.forward_s, overlap),
        "forward": Window(
            np.where(layouts.zero == 3, micro_batches, 1) * own.forward_s, later_buckets
        ),
        "backward": Window(gradient_rounds(case, layouts) * backward_s, later_buckets),
    }


def work_of(case: Case, layouts: Layouts, stages: Sequence[Stage] | None = None) -> Work:
    constants, micro_batches = case.constants, case.micro_batches(layouts)
    stages, layer = stages or telling_stages(case, layouts), compute.layer_time(case, layouts)
    slowest = _slowest(case, stages, layer, compute.head_time(case, layouts))
    each_holds = (astuple(stage_parameters(case.shape, layouts, stage)) for stage in stages)
    held = Held(*(functools.reduce(np.maximum, kind) for kind in zip(*each_holds, strict=True)))
    layer_runs = micro_batches * slowest.layers
    transfers: dict[GroupAxis, list[Transfer]] = {
        "tp": tp_transfers(case, layouts, layer_runs),
        "cp": cp_transfers(case, layouts, layer_runs),
        "pp": pp_transfers(case, layouts),
        "dp": dp_transfers(case, layouts, held, np.maximum(slowest.layers, 1)),
    }
    if case.shape.experts:
        transfers["ep"] = ep_transfers(case, layouts, layer_runs)
    pass_us = constants.layer_launch_us + expert_share(case) * constants.expert_launch_us
    calls = sum(each.count for each in transfers["tp"]) * np.log2(layouts.tp)
    calls = calls + sum(each.count for each in transfers["cp"])
    passes = layer_runs * (PASSES + (layouts.recompute == FULL))
    blocking = ~(case.training.overlap & (layouts.virtual_stages > 1))
    nodes = np.maximum(layouts.gpus / case.gpus_per_node, 1)
    updated = np.where(layouts.zero >= 1, held.sharded(case, layouts), held.total)
    return Work(
        own_s={
            "compute": micro_batches * slowest.own.total_s,
            "recompute": layer_runs * layer.recompute_s,
            "optimizer": compute.optimizer_s(case, updated),
        },
        host_s=(passes * pass_us + calls * constants.collective_launch_us) * US,
        transfers={
            axis: [t for t in listed if np.any(t.count)] for axis, listed in transfers.items()
        },
        windows=_windows(case, layouts, layer, slowest),
        # While the pipeline fills and drains, the slowest stage waits for each other one once.
        bubble_share=slowest.others / (layouts.virtual_stages * micro_batches),
        straggler_share=constants.straggler_share * np.log2(nodes)
        + constants.pipeline_jitter * np.log2(layouts.pp) * blocking,
        protocol=Protocol(
            constants.collective_start_us * US,
            constants.collective_ramp,
            constants.collective_ranks_exponent,
        ),
        overlap_slowdown=constants.overlap_slowdown,
    )


def _exposed_s(work: Work, transfers: list[Transfer], rates: Rates) -> Num:
    """The part of these transfers' time that the step waits for, or loses to them."""
    behind: dict[str | None, Num] = {}
    for each in transfers:
        took_s = each.count * transfer_s(each, rates, work.protocol)
        behind[each.behind] = behind.get(each.behind, 0) + took_s
    exposed_s = sum(behind.values())
    for name, took_s in behind.items():
        if name:
            hidden_s = np.minimum(took_s * work.windows[name].share, work.windows[name].seconds)
            exposed_s = exposed_s - hidden_s * (1 - work.overlap_slowdown)
    return exposed_s


def time_breakdown_s(work: Work, rates: Rates) -> dict[str, Num]:
    """The parts of a step, which add up to its time."""
    parts = dict(work.own_s)
    for axis, transfers in work.transfers.items():
        parts[axis] = _exposed_s(work, transfers, rates)
    gpu_s = sum(parts.get(key, 0) for key in IN_LAYERS)
    parts["launch"] = (gpu_s**LAUNCH_NORM + work.host_s**LAUNCH_NORM) ** (1 / LAUNCH_NORM) - gpu_s
    in_pipeline_s = gpu_s + parts["launch"] + parts["pp"]
    parts["bubble"] = work.bubble_share * in_pipeline_s
    return parts | {"stragglers": work.straggler_share * in_pipeline_s}


def step_time_s(work: Work, rates: Rates) -> Num:
    return sum(time_breakdown_s(work, rates).values())


def mfu(case: Case, gpus: int, step_s: float) -> float:
    """Against the peak of the job's own precision."""
    return compute.model_flops(case) / (step_s * gpus * compute.peak_flops(case, eight_bit=True))
