"""A job's own runs: each stands for its layout, and together they scale every other prediction."""

import math

import numpy as np
from msgspec.structs import asdict, replace

from rankplan.cost.training.case import Layouts, case_of
from rankplan.cost.training.step import step_time_s, work_of
from rankplan.search.training.ranking import Entry
from rankplan.search.training.screen import Screened, screen
from rankplan.search.training.timing import Timer, ideal_rates, time_degree_sets, timer_of
from rankplan.search.training.uncertainty import errors_of
from rankplan.spec.job import Job, MeasuredRun, Training
from rankplan.spec.layout import Layout, Pins
from rankplan.spec.placement import Placement
from rankplan.spec.plan import Calibration, Range
from rankplan.spec.value import Value

SUSPECT_RATIO = 2.0  # between a run and its prediction, either way


class Field(Value, frozen=True, kw_only=True, eq=False):
    """Every layout that competes."""

    timer: Timer  # of those that were not measured
    entries: list[Entry]
    spread: Range  # of the true step time, over the predicted one
    calibration: Calibration | None = None
    warnings: tuple[str, ...] = ()

    @property
    def factor(self) -> float:
        return self.calibration.factor if self.calibration else 1.0


def _as_run(timer: Timer, run: MeasuredRun) -> tuple[Job, Training]:
    training = replace(
        timer.case.training,
        gpus=run.layout.gpus,
        sequence_length=run.sequence_length,
        global_batch=run.global_batch,
    )
    return replace(timer.job, pins=Pins(**asdict(run.layout)), workload=training), training


def _as_it_ran(screened: Screened, run: MeasuredRun) -> Screened:
    """It ran, so it fits, whatever was predicted."""
    predicted = screened.memory_gib
    peak = run.memory_gib or np.minimum(predicted, screened.usable_gib)
    parts = {key: part * (peak / predicted) for key, part in screened.memory_parts_gib.items()}
    judged = np.minimum(np.full(len(predicted), peak), screened.usable_gib)
    return replace(screened, memory_parts_gib=parts, memory_gib=judged)


def _entry(timer: Timer, run: MeasuredRun) -> Entry | None:
    """None for a run on more GPUs than are free."""
    if run.layout.gpus > timer.job.hardware.free_gpus:
        return None
    job, training = _as_run(timer, run)
    case = case_of(job, training)
    own = timer_of(job, case, timer.site, _as_it_ran(screen(job, case, timer.site), run))
    timed = time_degree_sets(own)[0]
    return Entry(
        timer=own,
        timed=timed,
        factor=run.step_time_s / timed.step_s,
        basis="measured",
        measured_s=run.step_time_s,
        measured_gib=run.memory_gib,
    )


def _ideal_s(timer: Timer, run: MeasuredRun) -> float:
    job, training = _as_run(timer, run)
    work = work_of(case_of(job, training), Layouts.of(run.layout))
    rates = ideal_rates(job, timer.site, work, [run.layout], np.zeros(1, dtype=int))
    return float(np.max(step_time_s(work, rates)))


def _same_scale(timer: Timer, run: MeasuredRun) -> bool:
    """Whether the job could use the run's GPUs, for the same work."""
    training, gpus = timer.case.training, run.layout.gpus
    same_work = (
        run.global_batch == training.global_batch
        and run.sequence_length == training.sequence_length
    )
    return same_work and any(each.gpus == gpus for each in timer.screened.space.degrees)


def _competes(timer: Timer, run: MeasuredRun) -> bool:
    pins = asdict(timer.job.pins).items()
    allowed = all(pin is None or pin == getattr(run.layout, key) for key, pin in pins)
    return allowed and _same_scale(timer, run)


def _without(timer: Timer, layouts: list[Layout]) -> Timer:
    rows, searched = timer.rows, timer.screened.space.layouts
    for layout in layouts:
        columns = asdict(Layouts.of(layout)).items()
        rows = rows[np.any([getattr(searched, key)[rows] != one for key, one in columns], axis=0)]
    return replace(timer, rows=rows)


def _moved(entry: Entry, fixed: Placement) -> Entry:
    """On other nodes than it ran on, a run's time is an estimate again."""
    timed = time_degree_sets(entry.timer, fixed)[0]
    return replace(entry, timed=timed, basis="calibrated", measured_s=None)


def _warnings(runs: tuple[MeasuredRun, ...], ratios: list[float]) -> tuple[str, ...]:
    return tuple(
        f"The run of {run.layout.label} took {run.step_time_s:.3g} s a step, and "
        f"{run.step_time_s / ratio:.3g} s were predicted. Check its unit, batch and settings, as "
        "it scales every estimate."
        for run, ratio in zip(runs, ratios, strict=True)
        if not 1 / SUSPECT_RATIO <= ratio <= SUSPECT_RATIO
    )


def field_of(timer: Timer, fixed: Placement | None = None) -> Field:
    runs, errors = timer.case.training.measured_runs, errors_of(timer.case)
    if not runs:
        entries = [Entry(timer=timer, timed=each) for each in time_degree_sets(timer, fixed)]
        return Field(timer=timer, entries=entries, spread=errors.step_time)
    pairs = [(run, _entry(timer, run)) for run in runs]
    ratios = [own.factor if own else run.step_time_s / _ideal_s(timer, run) for run, own in pairs]
    factor = math.exp(sum(map(math.log, ratios)) / len(ratios))
    rivals = [own for run, own in pairs if own and _competes(timer, run)]
    rest = _without(timer, [each.layout for each in rivals])
    entries = [_moved(each, fixed) if fixed else each for each in rivals]
    for timed in time_degree_sets(rest, fixed) if len(rest.rows) else ():
        entries.append(Entry(timer=rest, timed=timed, factor=factor, basis="calibrated"))
    near = any(_same_scale(timer, run) for run in runs)
    low, high = errors.same_sweep if near else errors.other_scale
    return Field(
        timer=rest,
        entries=entries,
        # Runs that one factor cannot match show a larger error than the published ones.
        spread=(min(low, min(ratios) / factor), max(high, max(ratios) / factor)),
        calibration=Calibration(runs=len(runs), factor=factor),
        warnings=_warnings(runs, ratios),
    )
