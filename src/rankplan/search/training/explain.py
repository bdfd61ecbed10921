"""A training decision in words."""

from collections import Counter

from rankplan.hostlist import some_hosts
from rankplan.plural import counted
from rankplan.search.training.timing import WORTH_SAYING
from rankplan.spec.job import Job, Origin
from rankplan.spec.layout import DEGREES, Layout, Pins, axis_name
from rankplan.spec.plan import PlacementRecord, TrainingCandidate

FEW_SPARES = 0.25  # of the nodes in use


def _settings(candidate: TrainingCandidate) -> str:
    chunks = f", {candidate.virtual_stages} virtual stages" if candidate.virtual_stages > 1 else ""
    recompute = "no" if candidate.recompute == "none" else candidate.recompute
    return (
        f"{candidate.layout.label} (micro-batch {candidate.micro_batch}{chunks}, "
        f"ZeRO {candidate.zero}, {recompute} recompute)"
    )


def _placement(placed: PlacementRecord, boundaries_known: bool) -> str:
    leaves = len(placed.failure_domains[0].leaves)
    words = f"It runs on {counted(len(placed.hosts), 'node')}"
    words += f" under {leaves:,} {'leaf' if leaves == 1 else 'leaves'}" if leaves else ""
    if placed.violations:
        split = Counter(violation.axis for violation in placed.violations)
        groups = " and ".join(counted(n, f"{axis_name(axis)} group") for axis, n in split.items())
        words += f", with {groups} beyond the boundary"
    elif boundaries_known:
        words += ", with every group inside its boundary"
    return f"{words}. The job is one failure domain: the loss of any GPU stops it."


def _alone(layout: Layout, pins: Pins) -> str:
    pinned = [axis for axis in DEGREES if getattr(pins, axis)]
    if pinned and all(axis in pinned or layout.degree(axis) == 1 for axis in DEGREES):
        return "is pinned, and passes"
    names = f" with {', '.join(map(axis_name, pinned))} pinned" if pinned else ""
    return f"is the only set of degrees that passes{names}"


def _repaired(layout: Layout, origin: Origin) -> str:
    shrunk = f", but for DP, which was {origin.layout.dp}" * (layout.dp != origin.layout.dp)
    return (
        f"This is a repair: {layout.label} is kept after losing {some_hosts(origin.lost)}{shrunk}."
    )


def _standing(candidates: list[TrainingCandidate], fastest_s: float, job: Job) -> str:
    top = candidates[0]
    if job.origin:
        return _repaired(top.layout, job.origin)
    passing = len({each.layout.label for each in candidates if each.passes})
    sets = "listed sets of degrees" if top.expert_tp else "sets of degrees"
    words = f"is the fastest of the {passing} {sets} that pass"
    if passing == 1:
        words = _alone(top.layout, job.pins)
    elif top.step_time_s > fastest_s * (1 + 1e-6):
        words = f"is the simplest within 1% of the fastest; {passing} {sets} pass"
    if close := sum(each.too_close_to_call for each in candidates):
        words += (
            f", and {counted(close, 'other')} {'is' if close == 1 else 'are'} too close to call"
        )
    return f"{top.layout.label} {words}."


def _unplaced(candidates: list[TrainingCandidate], fastest_s: float) -> str:
    """On a huge job, the search may run out of placements before it runs out of hopes."""
    limit_s = fastest_s * (1 - WORTH_SAYING)
    hopes = [c for c in candidates if c.passes and not c.placed and c.step_time_s < limit_s]
    if not hopes:
        return ""
    first = min(hopes, key=lambda each: each.step_time_s)
    return (
        f" Not all could be placed: {counted(len(hopes), 'other')}, led by {first.layout.label}, "
        "would be faster on an idealised fabric. Pin one to time it on these nodes."
    )


def rationale(
    job: Job,
    candidates: list[TrainingCandidate],
    fastest_s: float,
    placed: PlacementRecord,
    boundaries_known: bool,
) -> str:
    top = candidates[0]
    if not top.passes:
        why = " ".join(reason.message for reason in top.reasons)
        return f"No layout passes. The nearest is {_settings(top)}. {why}"
    standing = _standing(candidates, fastest_s, job) + _unplaced(candidates, fastest_s)
    return f"{standing} {_placement(placed, boundaries_known)}"


def shrink_notes(layout: Layout, hosts: int, free_nodes: int) -> tuple[str, ...]:
    spares = free_nodes - hosts
    if layout.replicas > 1 or hosts == 1 or spares >= FEW_SPARES * hosts:
        return ()
    beyond = f"more than its {counted(spares, 'spare')}" if spares else "any node"
    return (
        f"With one replica, the job cannot shrink on repair: to lose {beyond} takes a new layout "
        "and a resharded checkpoint.",
    )
