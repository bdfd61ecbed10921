"""Why the other layouts lost."""

from rankplan.report.decision import between, settings
from rankplan.report.words import count, figure
from rankplan.spec.plan import PlanRecord, ServingCandidate, TrainingCandidate

AnyCandidate = ServingCandidate | TrainingCandidate
Table = tuple[list[list[str]], list[bool]]  # rows under a header, and which columns are figures


def comparison(record: PlanRecord, most: int, *, wide: bool) -> Table:
    """A table of the `most` candidates that teach most. A narrow one fits 80 columns."""
    chosen = record.chosen
    rows = [
        {
            "Layout": each.layout.label,
            **_columns(each, wide),
            "Verdict": _verdict(each, chosen, wide)
            + ", time measured" * (_timed(each) and not wide),
        }
        for each in _telling(record, most)
    ]
    header = list(rows[0]) if rows else ["Layout", "Verdict"]
    figures = [name not in ("Layout", "Settings", "Range s", "Verdict") for name in header]
    return [header, *(list(row.values()) for row in rows)], figures


def legend(record: PlanRecord) -> str:
    text = "Figures are estimates, and memory is per GPU."
    if record.kind == "serve":
        return text
    if calibration := record.assumptions.calibration:
        text = (
            "Memory is per GPU. Figures are estimates unless marked as measured, with step times "
            f"scaled by {calibration.factor:.2f} to match {count(calibration.runs, 'run')}."
        )
    return f"{text} A range held for four in five published runs."


def search_extent(record: PlanRecord) -> str:
    text = f"{count(record.layouts_searched, 'layout')} searched."
    stopped = sorted(record.rejected.items(), key=lambda item: -item[1])
    if stopped:
        counts = ", ".join(f"{_fault(code)} ({number:,})" for code, number in stopped)
        text += f" Reasons against them: {counts}."
    return text


def _telling(record: PlanRecord, most: int) -> list[AnyCandidate]:
    """The chosen one, the natural rivals, and an example of each reason, in the plan's order."""
    candidates = record.candidates
    chosen = record.chosen
    first = [at for at, each in enumerate(candidates) if each is chosen]
    if record.kind == "serve":  # a reviewer asks about each plain TP before any pipeline
        plain = [at for at, each in enumerate(candidates) if each.pp == 1]
        anchor = candidates[first[0] if first else 0].tp if candidates else 1
        rivals = sorted(plain, key=lambda at: _ratio(candidates[at].tp, anchor))
    else:
        rivals = [at for at, each in enumerate(candidates) if _timed(each)][: most // 2]
        rivals += [at for at in range(len(candidates)) if at not in rivals]
        rivals = rivals[: most - most // 4]
    examples: dict[str, int] = {}
    for at, each in enumerate(candidates):
        for reason in each.reasons:
            examples.setdefault(reason.code, at)
    wanted = dict.fromkeys([*first, *rivals, *examples.values(), *range(len(candidates))])
    shown = sorted(list(wanted)[:most], key=lambda at: (at not in first, at))
    return [candidates[at] for at in shown]


def _timed(each: AnyCandidate) -> bool:
    return isinstance(each, TrainingCandidate) and each.step_time_basis == "measured"


def _ratio(one: int, other: int) -> float:
    return max(one, other) / min(one, other)


def _columns(each: AnyCandidate, wide: bool) -> dict[str, str]:
    if isinstance(each, ServingCandidate):
        unused = {"Unused GPUs": f"{each.unused_gpus:,}"} if wide else {}
        return {
            **unused,
            "Weights GiB" if wide else "GiB": figure(each.weight_gib_per_gpu),
            "Floor ms": figure(each.decode_collective_floor_ms),
        }
    memory = figure(each.memory_gib_per_gpu) + " measured" * (
        wide and each.memory_basis == "measured"
    )
    return {
        **({"Settings": settings(each)} if wide else {}),
        "Peak GiB" if wide else "GiB": memory,
        "Step s": figure(each.step_time_s),
        **({"Range s": between(each.step_time_range_s) or "measured"} if wide else {}),
        "MFU": f"{each.mfu:.1%}",
    }


def _verdict(each: AnyCandidate, chosen: AnyCandidate | None, wide: bool) -> str:
    if each is chosen:
        return "selected" if each.passes else "to be measured"
    if each.reasons:
        if wide:
            return " ".join(reason.message for reason in each.reasons)
        return ", ".join(dict.fromkeys(_fault(reason.code) for reason in each.reasons))
    if isinstance(each, TrainingCandidate) and isinstance(chosen, TrainingCandidate):
        slower = each.step_time_s / chosen.step_time_s - 1
        verdict = f"{slower:.1%} slower" if slower >= 0.0005 else "no faster"
        if slower <= -0.0005:
            verdict = f"{-slower:.1%} faster"
        if wide and not each.placed:
            verdict += " on an ideal fabric" if slower < 0 else ", even on an ideal fabric"
        return verdict + ", too close to call" * each.too_close_to_call
    if chosen and each.dp < chosen.dp:
        fewer = f"passes, with {count(each.dp, 'replica')} against {chosen.dp:,}"
        return fewer if wide else "passes, with fewer replicas"
    return "passes, with no more replicas"


def _fault(code: str) -> str:
    short = {"collective_floor": "floor too high", "tp_crosses_nodes": "TP off NVLink"}
    return short.get(code, code.replace("_", " "))
