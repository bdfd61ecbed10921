"""A training decision in words."""

from collections import Counter

from rankplan.search.common import counted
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
        groups = " and ".join(counted(n, f"{axis.upper()} group") for axis, n in split.items())
        words += f", with {groups} beyond the boundary"
    elif boundaries_known:
        words += ", with every group inside its boundary"
    return f"{words}. The job is one failure domain: the loss of any GPU stops it."


def rationale(
    candidates: list[TrainingCandidate], placed: PlacementRecord, boundaries_known: bool
) -> str:
    top = candidates[0]
    if not top.passes:
        why = " ".join(reason.message for reason in top.reasons)
        return f"No layout passes. The nearest is {_settings(top)}. {why}"
    passing = [each for each in candidates if each.passes]
    standing = "is the only set of degrees that passes"
    if len(passing) > 1:
        standing = f"is the fastest of the {len(passing)} sets of degrees that pass"
    return f"{top.layout.label} {standing}. {_placement(placed, boundaries_known)}"
