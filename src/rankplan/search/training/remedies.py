"""The ways out for a training job that nothing passes."""

import itertools
from collections.abc import Iterator

import numpy as np
from msgspec.structs import replace

from rankplan.cost.training.case import Case, case_of
from rankplan.cost.training.memory import gpu_gib_needed
from rankplan.search import remedies
from rankplan.search.common import Site, gpu_budget, site_of
from rankplan.search.remedies import Change, with_workload
from rankplan.search.training.measured import field_of
from rankplan.search.training.ranking import ranked
from rankplan.search.training.rules import precision_fault
from rankplan.search.training.screen import Screened, screen
from rankplan.search.training.space import degree_sets
from rankplan.search.training.timing import timer_of
from rankplan.spec.job import Job, Training
from rankplan.spec.layout import Layout
from rankplan.spec.plan import Remedy

SHORTEST_SEQUENCE = 512
MOST_DOUBLINGS = 8


def _shorter_sequences(job: Job, training: Training) -> Iterator[Change]:
    length = training.sequence_length // 2
    while length >= SHORTEST_SEQUENCE:
        changed = with_workload(job, sequence_length=length)
        advice = f"Shorten the sequences to {length:,} tokens"
        yield Change("workload", {"train.sequence_length": length}, advice, changed)
        length //= 2


def _even_batches(job: Job, training: Training) -> Iterator[Change]:
    """The nearest global batches that the searched DP degrees divide."""
    degrees = degree_sets(job, case_of(job, training))
    units = {each.dp * (job.pins.micro_batch or 1) for each in degrees}
    batches = {max(round(training.global_batch / unit), 1) * unit for unit in units}
    for batch in sorted(
        batches - {training.global_batch}, key=lambda b: abs(b - training.global_batch)
    ):
        changed = with_workload(job, global_batch=batch)
        yield Change(
            "workload", {"train.global_batch": batch}, f"Use a global batch of {batch:,}", changed
        )


def _doubled_gpus(job: Job) -> Iterator[Change]:
    """Doubling keeps what divided before dividing."""
    for doublings in range(1, MOST_DOUBLINGS + 1):
        gpus = gpu_budget(job) * 2**doublings
        if gpus <= remedies.MOST_NODES_ADDED * job.hardware.gpus_per_node:
            yield remedies.with_gpus(job, gpus)


def remedies_for(job: Job, training: Training, site: Site, found: Screened) -> tuple[Remedy, ...]:
    def rescreen(changed: Job) -> tuple[Case, Site, Screened]:
        assert isinstance(changed.workload, Training)
        case = case_of(changed, changed.workload)
        same = changed.hardware.free is job.hardware.free
        changed_site = site if same else site_of(changed.hardware)
        return case, changed_site, screen(changed, case, changed_site)

    def passes(change: Change) -> bool:
        return bool(rescreen(change.job)[2].passes.any())

    def select(changed: Job) -> Layout | None:
        case, changed_site, screened = rescreen(changed)
        if not screened.passes.any():
            return None
        entries, _ = ranked(field_of(timer_of(changed, case, changed_site, screened)).entries)
        return entries[0].layout

    ladders: list[remedies.Ladder] = [remedies.without_pins(job)]
    if (only_too_large := found.starts & ~found.tp_strays).any():
        least_gib = float(np.min(found.memory_gib[only_too_large]))
        ladders.append(remedies.larger_gpus(job, [gpu_gib_needed(least_gib)]))
        ladders.append(_shorter_sequences(job, training))
        if job.pins.dp is None:
            ladders.append(itertools.chain(remedies.more_gpus(job, passes), _doubled_gpus(job)))
    if precision_fault(case_of(job, training)):
        changed = with_workload(job, precision="bf16")
        ladders.append([Change("workload", {"train.precision": "bf16"}, "Train in bf16", changed)])
    elif "will_not_start" in found.rejected:
        ladders.append(_even_batches(job, training))
    if found.tp_strays.any():
        advice = "Let TP leave its NVLink domain with the fastest policy"
        changed = replace(job, policy="fastest")
        ladders.append([Change("policy", {"placement.policy": "fastest"}, advice, changed)])
    return remedies.first_passing(ladders, select)
