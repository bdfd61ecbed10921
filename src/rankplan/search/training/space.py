"""Every layout that the search looks at."""

import itertools
from collections.abc import Iterator

import numpy as np

from rankplan.cost.training.case import Case, Layouts
from rankplan.search.common import divisors, gpu_budget, options
from rankplan.spec.job import Job
from rankplan.spec.layout import RECOMPUTES, Axis, Layout, Pins
from rankplan.spec.placement import Ints
from rankplan.spec.value import Value

MOST_TP = 64
MOST_CP = 128
LEAST_TOKENS_A_CP_RANK = 1024
MOST_MICRO_BATCH = 64
MOST_VIRTUAL_STAGES = 16
# A layout that leaves more GPUs idle than this is searched only when none uses more of them.
MOST_IDLE_SHARE = 0.5


class Space(Value, frozen=True, eq=False):
    degrees: list[Layout]
    degrees_of_row: Ints  # ascending
    layouts: Layouts


def _replica_shapes(job: Job, case: Case) -> Iterator[tuple[int, int, int]]:
    def searched(axis: Axis, degrees: list[int]) -> list[int]:
        return options(getattr(job.pins, axis), degrees if axis in case.framework.axes else [1])

    shape, training = case.shape, case.training
    most_cp = min(max(training.sequence_length // LEAST_TOKENS_A_CP_RANK, 1), MOST_CP)
    if training.gpus:
        depths = divisors(training.gpus, shape.layers)
    else:  # depths that split the layers evenly, perhaps counting the embedding and the head
        even = {*divisors(shape.layers), *divisors(shape.layers + 2), *divisors(2**16)}
        depths = sorted(pp for pp in even if pp <= shape.layers)
    return itertools.product(
        searched("tp", divisors(shape.heads, MOST_TP)),
        searched("cp", divisors(training.sequence_length, most_cp)),
        searched("pp", depths),
    )


def degree_sets(job: Job, case: Case) -> list[Layout]:
    """With `gpus` given, the layouts that use them all; otherwise as many as the batch allows."""
    budget, exact, spare = gpu_budget(job), [], []
    batch_splits = divisors(case.training.global_batch)
    for tp, cp, pp in _replica_shapes(job, case):
        most = budget // (tp * cp * pp)
        if 0 < (job.pins.dp or 1) <= most:
            dp = job.pins.dp or max(split for split in batch_splits if split <= most)
            spare.append(Layout(tp=tp, cp=cp, pp=pp, dp=dp))
            if tp * cp * pp * (job.pins.dp or most) == case.training.gpus:
                exact.append(Layout(tp=tp, cp=cp, pp=pp, dp=job.pins.dp or most))
    enough = (1 - MOST_IDLE_SHARE) * max(layout.gpus for layout in spare)
    return exact or [layout for layout in spare if layout.gpus > enough]


def _virtual_stages(case: Case, pp: int) -> list[int]:
    """Those that give every chunk the same work, perhaps counting the embedding and the head."""
    if pp == 1 or not case.framework.interleaves:
        return [1]
    layers = case.shape.layers
    counts = range(2, min(MOST_VIRTUAL_STAGES, layers // pp) + 1)
    return [1, *(v for v in counts if layers % (pp * v) == 0)]


def _schedules(case: Case, pins: Pins, layout: Layout) -> Iterator[tuple[int, int]]:
    replica_batch = max(case.training.global_batch // layout.dp, 1)
    return itertools.product(
        options(pins.virtual_stages, _virtual_stages(case, layout.pp)),
        options(pins.micro_batch, divisors(replica_batch, MOST_MICRO_BATCH)),
    )


def space_of(job: Job, case: Case) -> Space:
    pins, degrees = job.pins, degree_sets(job, case)
    outer = np.array(
        [
            (index, layout.tp, layout.cp, layout.pp, layout.dp, *schedule)
            for index, layout in enumerate(degrees)
            for schedule in _schedules(case, pins, layout)
        ]
    )
    recompute_pin = RECOMPUTES.index(pins.recompute) if pins.recompute else None
    inner = np.array(
        [
            (zero, recompute)
            for zero in options(pins.zero, case.framework.zero_stages)
            for recompute in options(recompute_pin, range(len(RECOMPUTES)))
        ]
    )
    index, tp, cp, pp, dp, virtual_stages, micro_batch = np.repeat(
        outer, len(inner), axis=0
    ).T.copy()
    zero, recompute = np.tile(inner, (len(outer), 1)).T.copy()
    # Sequence parallelism saves memory and sends no more, so it is on wherever it can be.
    can_split = (tp > 1) & (case.training.sequence_length % (tp * cp) == 0)
    sequence_parallel = can_split & case.framework.sequence_parallel
    if pins.sequence_parallel is not None:
        sequence_parallel = np.full(len(tp), pins.sequence_parallel)
    layouts = Layouts(
        tp=tp,
        cp=cp,
        pp=pp,
        dp=dp,
        virtual_stages=virtual_stages,
        micro_batch=micro_batch,
        zero=zero,
        recompute=recompute,
        sequence_parallel=sequence_parallel,
        hybrid_sharding=np.zeros(len(tp), dtype=bool),
    )
    return Space(degrees, index, layouts)
