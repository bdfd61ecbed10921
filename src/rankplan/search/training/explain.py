"""A training decision in words."""

from collections import Counter

from rankplan.plural import counted
from rankplan.spec.layout import axis_name
from rankplan.spec.plan import PlacementRecord, TrainingCandidate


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


def _standing(candidates: list[TrainingCandidate], fastest_s: float) -> str:
    top = candidates[0]
    passing = len({each.layout.label for each in candidates if each.passes})
    sets = "listed sets of degrees" if top.expert_tp else "sets of degrees"
    words = f"is the fastest of the {passing} {sets} that pass"
    if passing == 1:
        words = "is the only set of degrees that passes"
    elif top.step_time_s > fastest_s * (1 + 1e-6):
        words = f"is the simplest within 1% of the fastest; {passing} {sets} pass"
    if close := sum(each.too_close_to_call for each in candidates):
        words += (
            f", and {counted(close, 'other')} {'is' if close == 1 else 'are'} too close to call"
        )
    return f"{top.layout.label} {words}."


def rationale(
    candidates: list[TrainingCandidate],
    fastest_s: float,
    placed: PlacementRecord,
    boundaries_known: bool,
) -> str:
    top = candidates[0]
    if not top.passes:
        why = " ".join(reason.message for reason in top.reasons)
        return f"No layout passes. The nearest is {_settings(top)}. {why}"
    return f"{_standing(candidates, fastest_s)} {_placement(placed, boundaries_known)}"
