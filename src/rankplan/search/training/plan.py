"""Plan a training job: search, select, place, explain."""

from msgspec.structs import asdict, replace

from rankplan.cost.training.case import Case, case_of
from rankplan.cost.training.stages import stage_layers
from rankplan.cost.training.step import mfu
from rankplan.place import failures
from rankplan.place.binding import bind
from rankplan.place.boundaries import violations
from rankplan.place.training import Placed
from rankplan.search.common import (
    domain_of,
    gpu_budget,
    position_notes,
    shared_assumptions,
    site_of,
)
from rankplan.search.training import explain
from rankplan.search.training.baselines import baselines, gain_note
from rankplan.search.training.remedies import remedies_for
from rankplan.search.training.screen import Screened, reasons_of, screen
from rankplan.search.training.timing import (
    Timed,
    Timer,
    faster_without_boundaries,
    time_degree_sets,
    timer_of,
)
from rankplan.spec.frameworks import rank_order
from rankplan.spec.job import Job, Training
from rankplan.spec.placement import Binding, Placement
from rankplan.spec.plan import OtherPolicy, Outcome, PlacementRecord, PlanRecord, TrainingCandidate


def _candidate(job: Job, case: Case, screened: Screened, timed: Timed) -> TrainingCandidate:
    layout, training = screened.space.layouts.at(timed.row), case.training
    memory = {key: float(part[timed.row]) for key, part in screened.memory_parts_gib.items()}
    reasons = reasons_of(screened, timed.row, case.gpu.memory_gib)
    return TrainingCandidate(
        **asdict(layout),
        unused_gpus=gpu_budget(job) - layout.gpus,
        domain=domain_of(layout, job.hardware.gpus_per_node),
        weight_gib_per_gpu=memory["weights"],
        fits=bool(screened.memory_gib[timed.row] <= screened.usable_gib),
        passes=not reasons,
        reasons=reasons,
        stage_layers=stage_layers(case, layout),
        memory_gib_per_gpu=sum(memory.values()),
        memory_breakdown_gib=memory,
        step_time_s=timed.step_s,
        time_breakdown_s=timed.parts_s,
        mfu=mfu(case, layout.gpus, timed.step_s),
        tokens_per_s=training.global_batch * training.sequence_length / timed.step_s,
        placed=timed.placed is not None,
    )


def _ranked(candidates: list[TrainingCandidate]) -> list[int]:
    """A layout that was never placed cannot go before the best that was."""
    best_s = min((each.step_time_s for each in candidates if each.placed), default=0.0)

    def ranking(at: int) -> tuple[object, ...]:
        each = candidates[at]
        figure = max(each.step_time_s, best_s) if each.fits else each.memory_gib_per_gpu
        return (not each.passes, not each.fits, figure, not each.placed)

    return sorted(range(len(candidates)), key=ranking)


def _other_policy(timer: Timer, timed: list[Timed], top: TrainingCandidate) -> OtherPolicy | None:
    faster = faster_without_boundaries(timer, timed, top.step_time_s)
    if faster is None:
        return None
    layout = timer.screened.space.layouts.at(faster.row)
    message = (
        f"With placement.policy: fastest, {layout.label} would take an estimated "
        f"{faster.step_s:.3g} s a step, {top.step_time_s / faster.step_s - 1:.1%} faster, by "
        "letting groups leave their boundaries."
    )
    return OtherPolicy(policy="fastest", layout=layout, step_time_s=faster.step_s, message=message)


def _placement_record(
    timer: Timer, placed: Placed, bindings: tuple[tuple[Binding, ...], ...]
) -> PlacementRecord:
    job, site, placement = timer.job, timer.site, placed.placement
    hosts, cluster = placement.hosts.tolist(), job.hardware.cluster
    compared = baselines(timer.case, placement.layout, placed, site)
    return PlacementRecord(
        policy=job.policy,
        rank_order=placement.order,
        hosts=tuple(cluster.nodes[node].name for node in hosts),
        violations=violations(placement, site.fabric),
        failure_domains=failures.whole_job(placement, bindings, cluster),
        baselines=compared,
        notes=(gain_note(compared), *position_notes(site, hosts)),
    )


def plan_training(job: Job, training: Training, fixed: Placement | None = None) -> Outcome:
    """With `fixed`, the job pins that placement's layout, and it is priced as it stands."""
    case, site = case_of(job, training), site_of(job.hardware)
    screened = screen(job, case, site)
    timer = timer_of(job, case, site, screened)
    timed = time_degree_sets(timer, fixed)
    unranked = [_candidate(job, case, screened, each) for each in timed]
    ranked = _ranked(unranked)
    candidates, placed = [unranked[at] for at in ranked], timed[ranked[0]].placed
    top = candidates[0]

    placement = None
    bindings: tuple[tuple[Binding, ...], ...] = ()
    where = PlacementRecord(policy=job.policy, rank_order=rank_order(training))
    if placed:
        placement = replace(placed.placement, layout=top.layout)
        bindings = bind(placement, job.hardware.cluster)
        where = _placement_record(timer, replace(placed, placement=placement), bindings)
        if job.policy == "boundaries" and not fixed:
            where = replace(where, other_policy=_other_policy(timer, timed, top))
    record = PlanRecord(
        kind="train",
        selected=top.layout if top.passes else None,
        rationale=explain.rationale(candidates, where, bool(site.fabric.known.any())),
        binding_constraints=tuple(dict.fromkeys(reason.code for reason in top.reasons)),
        remedies=() if top.passes else remedies_for(job, training, site, screened),
        warnings=job.warnings,
        assumptions=replace(
            shared_assumptions(job),
            bytes_per_parameter=case.value_bytes,
            framework=training.framework,
            sequence_length=training.sequence_length,
            global_batch=training.global_batch,
        ),
        candidates=tuple(candidates),
        layouts_searched=len(screened.space.layouts),
        rejected=screened.rejected,
        placement=where,
    )
    return Outcome(job=job, record=record, placement=placement, bindings=bindings)
