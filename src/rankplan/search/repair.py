"""Plan again after nodes are lost: on spares if there are enough, or else smaller."""

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from msgspec.structs import asdict, replace

from rankplan.cost.fabric import build_fabric
from rankplan.errors import InputError
from rankplan.hostlist import some_hosts
from rankplan.place.listed import seats_by_team
from rankplan.place.repair import mend_serving, mend_training
from rankplan.plural import counted, listed
from rankplan.search.allocation import pinned, request_of
from rankplan.search.common import divisors
from rankplan.search.repair_remedies import fresh_search, how_to, keys_for, tokens_per_s
from rankplan.search.serving.plan import plan_serving
from rankplan.search.training.plan import plan_training
from rankplan.spec.hardware import Hardware
from rankplan.spec.job import Job, Origin, Serving, Training
from rankplan.spec.layout import AXES, Layout, Pins
from rankplan.spec.placement import Bools, Placement
from rankplan.spec.plan import Outcome, Remedy, TrainingCandidate
from rankplan.spec.repair import Move, Repair, Standing, Status

MOST_SIZES_TRIED = 16
# A larger batch always looks faster, so one is taken for the schedule's sake only this near.
MOST_BATCH_CHANGE = 0.1
LEAST_SLOWDOWN_SAID = 0.01


class Attempt(NamedTuple):
    outcome: Outcome | None
    words: str  # what the user must know about it
    remedies: tuple[Remedy, ...] = ()


def _indices(hardware: Hardware, names: Sequence[str]) -> frozenset[int]:
    index = {node.name: at for at, node in enumerate(hardware.cluster.nodes)}
    if strangers := [name for name in names if name not in index]:
        raise InputError(
            f"{listed(strangers, 1)}: not among the cluster's {counted(len(index), 'node')}",
            place="--lost",
            remedy=f"Name nodes as the plan does, such as {next(iter(index))}.",
        )
    return frozenset(index[name] for name in names)


def _without(hardware: Hardware, lost: frozenset[int]) -> Hardware:
    nodes = list(hardware.cluster.nodes)
    for at in lost:
        nodes[at] = replace(nodes[at], available=False)
    free = tuple(each for each in hardware.free if each.node not in lost)
    whole = re.sub(r"^[\d,]+ free of ", "", hardware.description)
    return replace(
        hardware,
        cluster=replace(hardware.cluster, nodes=tuple(nodes)),
        free=free,
        description=f"{len(free):,} free of {whole}",
    )


def _after_loss(plan: Outcome, old: Placement, lost: frozenset[int]) -> Job:
    job, hardware = plan.job, _without(plan.job.hardware, lost)
    origin = job.origin or Origin(
        pins=job.pins,
        gpus=job.workload.gpus,
        global_batch=plan.record.assumptions.global_batch,
        layout=old.layout,
        tokens_per_s=tokens_per_s(plan),
    )
    names = (hardware.cluster.nodes[at].name for at in sorted(lost))
    origin = replace(origin, lost=tuple(dict.fromkeys((*origin.lost, *names))))
    key = f"{plan.record.kind}.gpus"
    defaults = tuple(
        replace(each, value=str(hardware.free_gpus)) if each.key == key else each
        for each in job.defaults
    )
    return replace(job, hardware=hardware, defaults=defaults, origin=origin)


def _batch_unit(settings: Layout | Pins, pp: int) -> int:
    """The sequences that a replica's share of the batch must be a multiple of."""
    return (settings.micro_batch or 1) * (pp if (settings.virtual_stages or 1) > 1 else 1)


def _with_degrees(job: Job, layout: Layout) -> Job:
    """Pins the degrees. Of the other settings, only those that the user pinned stay so."""
    pins = replace(job.pins, tp=layout.tp, cp=layout.cp, pp=layout.pp, dp=layout.dp)
    pins = replace(pins, ep=layout.ep, expert_tp=layout.expert_tp)
    return replace(pinned(job, layout), pins=pins)


def _plans_at(job: Job, training: Training, layout: Layout) -> Iterator[Outcome]:
    """With the nearest batch that divides, and the nearest that also suits the old schedule."""
    steps = (layout.dp * _batch_unit(each, layout.pp) for each in (job.pins, layout))
    old = training.global_batch
    nearest, suited = (max((2 * old + step) // (2 * step), 1) * step for step in steps)
    near_enough = abs(suited - old) <= MOST_BATCH_CHANGE * old
    for batch in dict.fromkeys((nearest, suited if near_enough else nearest)):
        work = replace(training, global_batch=batch, gpus=training.gpus and layout.gpus)
        yield plan_training(replace(_with_degrees(job, layout), workload=work), work)


def _settings_words(old: Layout, new: Layout) -> str:
    changed = [
        f"{key} from {str(was).lower()} to {str(getattr(new, key)).lower()}"
        for key, was in asdict(old).items()
        if key not in AXES and was != getattr(new, key)
    ]
    return f" Searched again, the settings change: {'; '.join(changed)}." if changed else ""


def _batch_words(old: int, new: int, layout: Layout) -> str:
    if old == new:
        return f"The global batch stays {old:,}."
    keeps = max(dp for dp in divisors(old, layout.dp) if dp % layout.attention_dp == 0)
    return (
        f"The global batch changes from {old:,} to {new:,}, which DP {layout.dp} can share out. "
        f"The largest DP that divides {old:,} is {keeps}."
    )


def _split_experts(outcome: Outcome) -> int:
    return sum(each.axis == "ep" for each in outcome.record.placement.violations)


def _largest_dp(job: Job, layout: Layout) -> int:
    return min(job.hardware.free_gpus // layout.replica_gpus * layout.attention_dp, layout.dp)


def _fastest(job: Job, training: Training, layout: Layout, *, whole: bool) -> Attempt:
    """The DP with most tokens a second, or why none passes. `whole` puts experts before that."""

    def worth(outcome: Outcome) -> tuple[bool, float]:
        return not (whole and _split_experts(outcome)), tokens_per_s(outcome)

    best: Outcome | None = None
    why = ""
    for dp in range(_largest_dp(job, layout), 0, -layout.attention_dp)[:MOST_SIZES_TRIED]:
        tried = list(_plans_at(job, training, replace(layout, dp=dp)))
        passed = [each for each in tried if each.record.selected]
        best = max(filter(None, (best, *passed)), key=worth, default=None)
        if best and dp == layout.dp and worth(best)[0]:
            break  # the job keeps its size
        if not passed:
            nearest = tried[0].record.candidates[0]
            why = why or f"DP {dp} does not pass. {nearest.reasons[0].message}"
            if "does_not_fit" in nearest.codes:
                break  # fewer replicas only hold larger shards
    return Attempt(best, why)


def _afresh(job: Job, training: Training, layout: Layout, *, whole: bool) -> Attempt:
    outcome, why, _ = _fastest(job, training, layout, whole=whole)
    if outcome is None or (new := outcome.record.selected) is None:
        return Attempt(None, why)
    words = "All ranks are placed afresh. "
    if new.dp < _largest_dp(job, layout):
        intact = " with its expert groups whole" if whole and not _split_experts(outcome) else ""
        words += f"No larger DP that passes{intact} is estimated to train as many tokens a second. "
    batch = outcome.record.assumptions.global_batch or training.global_batch
    words += _batch_words(training.global_batch, batch, new)
    return Attempt(outcome, words + _settings_words(layout, new))


def _with_split_experts(mended: Outcome, moved: str, fresh: Attempt, dp: int) -> Attempt:
    """A fresh plan of the same size is taken if its groups are whole, and a smaller one offered."""
    split, other = counted(_split_experts(mended), "expert group"), fresh.outcome
    words = f"The spares leave {split} split. {moved}"
    if other is None or other.placement is None or _split_experts(other):
        return Attempt(mended, words)
    if other.placement.layout.dp == dp:
        return fresh
    layout, keys = other.placement.layout, keys_for(other.job)
    message = (
        f"DP {layout.dp} would keep all expert groups whole, at an estimated "
        f"{tokens_per_s(other) / tokens_per_s(mended):.0%} of these tokens a second. {how_to(keys)}"
    )
    return Attempt(
        mended, words, (Remedy(kind="pins", change=keys, layout=layout, message=message),)
    )


def _training(plan: Outcome, job: Job, training: Training, old: Placement) -> Attempt:
    layout, split = old.layout, _split_experts(plan)
    lost = set(old.hosts.tolist()) - {each.node for each in job.hardware.free}
    whole = layout.expert_ranks > 1 and job.policy == "boundaries" and not split
    mended = None
    if job.hardware.free_gpus >= layout.gpus:
        mended = mend_training(old, lost, request_of(job, old), build_fabric(job.hardware))
    outcome = plan_training(pinned(job, layout), training, mended) if mended else None
    if mended is None or outcome is None or not outcome.record.selected:
        return _afresh(job, training, layout, whole=whole)
    # A later repair must still tell the user's pins from the search's choices.
    outcome = replace(outcome, job=_with_degrees(job, layout))
    moved = "All other ranks stay where they were."
    if survivors := int((mended.hosts != old.hosts).sum()) - len(lost):
        aim = "even out the split" if _split_experts(outcome) else "keep expert groups whole"
        moved = (
            f"To {aim}, the ranks of {counted(survivors, 'healthy node')} move too. "
            "All others stay where they were."
        )
    if _split_experts(outcome) <= split:
        return Attempt(outcome, moved)
    fresh = _afresh(job, training, layout, whole=True)
    return _with_split_experts(outcome, moved, fresh, layout.dp)


def _loads(serving: Serving) -> Iterator[tuple[Serving, str]]:
    """The job's load, then lighter ones: what is left should serve what it can."""
    yield serving, ""
    if serving.survive_node_loss:
        serving = replace(serving, survive_node_loss=False)
        yield serving, " The request rate is carried, but would not survive another lost node."
    if serving.concurrency or serving.requests_per_s:
        what = "concurrency" if serving.concurrency else "request rate"
        yield (
            replace(serving, concurrency=None, requests_per_s=None),
            f" The job's {what} is no longer carried within the objectives; the new plan gives "
            "the most that is.",
        )


def _saying_so(outcome: Outcome, lost: Sequence[str]) -> Outcome:
    rationale = f"{outcome.record.rationale} The layout is kept after losing {some_hosts(lost)}."
    return replace(outcome, record=replace(outcome.record, rationale=rationale))


def _serving(job: Job, serving: Serving, old: Placement, lost: frozenset[int]) -> Attempt:
    mended = mend_serving(old, lost, build_fabric(job.hardware))
    if mended is None:
        return Attempt(None, "They are not on nodes that can hold one.")
    layout, least, words = mended.layout, serving.objective.min_replicas, ""
    if layout.dp < old.layout.dp:
        words = " The last ones fill any gaps in the numbering."
    if least and (left := layout.replicas) < least:
        serving = replace(serving, objective=replace(serving.objective, min_replicas=left))
        words += f" The objective of {least} replicas is missed, and is lowered to {left}."
    serving = replace(serving, gpus=serving.gpus and layout.gpus)
    # To pin PP would waive the measurement that a pipeline still needs.
    pins = replace(job.pins, tp=layout.tp, cp=layout.cp, dp=layout.dp)
    pins = replace(pins, ep=layout.ep, expert_tp=layout.expert_tp)
    for load, note in _loads(serving):
        outcome = plan_serving(replace(job, pins=pins, workload=load), load, mended)
        if outcome.placement is not None:
            kept = _saying_so(outcome, job.origin.lost if job.origin else ())
            return Attempt(kept, f"All other replicas keep their GPUs.{words}{note}")
    return Attempt(None, outcome.record.rationale)


def _standing(outcome: Outcome, placement: Placement) -> Standing:
    record, chosen = outcome.record, outcome.record.chosen
    standing = Standing(
        layout=placement.layout,
        split_groups=len(record.placement.violations),
        split_by_axis=dict(Counter(each.axis for each in record.placement.violations)),
        spare_nodes=len(outcome.job.hardware.free) - len(placement.hosts),
    )
    if not isinstance(chosen, TrainingCandidate):
        output = chosen.output_tokens_per_s if chosen else None
        return replace(standing, replicas=placement.layout.replicas, tokens_per_s=output)
    return replace(
        standing,
        step_time_s=chosen.step_time_s,
        tokens_per_s=chosen.tokens_per_s,
        global_batch=record.assumptions.global_batch,
    )


def _stayed(old: Placement, new: Placement) -> Bools:
    """For each rank, whether its replica has the GPUs that one had before, under any number."""
    size = new.layout.replica_gpus
    before = {tuple(seats) for seats in seats_by_team(old, size)}
    return np.repeat([tuple(seats) in before for seats in seats_by_team(new, size)], size)


def _moves(old: Placement, new: Placement, job: Job) -> tuple[Move, ...]:
    ranks, nodes = new.layout.gpus, job.hardware.cluster.nodes
    source, target = old.hosts[old.host_of_rank[:ranks]], new.hosts[new.host_of_rank]
    moved = np.flatnonzero((source != target) | (old.gpu_of_rank[:ranks] != new.gpu_of_rank))
    if isinstance(job.workload, Serving):
        moved = moved[~_stayed(old, new)[moved]]
    breaks = (np.diff(moved) > 1) | (np.diff(source[moved]) != 0) | (np.diff(target[moved]) != 0)
    return tuple(
        Move(
            first_rank=int(run[0]),
            last_rank=int(run[-1]),
            source=nodes[source[run[0]]].name,
            target=nodes[target[run[0]]].name,
        )
        for run in np.split(moved, np.flatnonzero(breaks) + 1)
        if len(run)
    )


def _attempt(plan: Outcome, job: Job, old: Placement, lost: frozenset[int]) -> Attempt:
    if lost.isdisjoint(old.hosts.tolist()):
        hardware = job.hardware
        given = replace(
            plan.record.assumptions, topology=hardware.description, defaults=job.defaults
        )
        same = replace(plan, job=job, record=replace(plan.record, assumptions=given))
        return Attempt(
            _saying_so(same, [hardware.cluster.nodes[at].name for at in sorted(lost)]), ""
        )
    if job.hardware.free_gpus < old.layout.replica_gpus:
        return Attempt(None, "")
    if isinstance(job.workload, Serving):
        return _serving(job, job.workload, old, lost)
    return _training(plan, job, job.workload, old)


def _slowdown(before: Standing, after: Standing) -> str:
    if not before.tokens_per_s or not after.tokens_per_s:
        return ""
    if (share := 1 - after.tokens_per_s / before.tokens_per_s) < LEAST_SLOWDOWN_SAID:
        return ""
    words = f" The job is slower, with an estimated {share:.0%} fewer tokens a second"
    if before.step_time_s and after.step_time_s and before.global_batch == after.global_batch:
        words += f": a step goes from {before.step_time_s:.3g} s to {after.step_time_s:.3g} s"
    return f"{words}."


def repair(plan: Outcome, old: Placement, names: Sequence[str]) -> tuple[Repair, Outcome | None]:
    """What the loss of these nodes comes to, and the new plan if there is one."""
    lost = _indices(plan.job.hardware, names)
    job = _after_loss(plan, old, lost)
    outcome, words, remedies = _attempt(plan, job, old, lost)
    if outcome is None or outcome.placement is not old:
        remedies += fresh_search(job, outcome)
    left = (
        f"What is left is {counted(job.hardware.free_gpus, 'GPU')} on "
        f"{counted(len(job.hardware.free), 'node')}, and a replica takes "
        f"{old.layout.replica_gpus:,}."
    )
    failed = Repair(
        status="impossible",
        message=f"Not one replica can run. {left} {words}".strip(),
        lost=tuple(names),
        before=_standing(plan, old),
        remedies=remedies,
    )
    if outcome is None or (new := outcome.placement) is None:
        return failed, None
    moves = _moves(old, new, job)
    moved = sum(move.last_rank - move.first_rank + 1 for move in moves)
    status: Status = "repaired"
    message = f"Moved {moved:,} of {counted(new.layout.gpus, 'rank')}. {words}"
    if new is old:
        status, message = "unchanged", "The plan uses no lost node, so only its spares change."
    elif new.layout.dp < old.layout.dp:
        status = "smaller"
        message = f"Too few spares: DP goes from {old.layout.dp} to {new.layout.dp}. {left} {words}"
    after = _standing(outcome, new)
    message += _slowdown(failed.before, after)
    return replace(
        failed, status=status, message=message, moved_ranks=moved, moves=moves, after=after
    ), outcome
