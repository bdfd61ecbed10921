"""The order of the timed layouts: by time, but for a simpler one that costs next to nothing."""

from msgspec.structs import replace

from rankplan.cost.training.step import mfu
from rankplan.search.training.timing import SIMPLER_WITHIN, Timed, Timer, simplicity
from rankplan.spec.layout import AXES, Layout
from rankplan.spec.plan import Basis
from rankplan.spec.value import Value

EXPERT_GRIDS_LISTED = 100


class Entry(Value, frozen=True, kw_only=True, eq=False):
    """A timed layout, and what the job's own runs say of it."""

    timer: Timer
    timed: Timed
    factor: float = 1.0
    basis: Basis = "estimate"
    measured_s: float | None = None
    measured_gib: float | None = None

    @property
    def layout(self) -> Layout:
        return self.timer.screened.space.layouts.at(self.timed.row)

    @property
    def peak_s(self) -> float:
        """The step at the GPUs' peak rate, which no calibration may beat."""
        space = self.timer.screened.space
        return mfu(self.timer.case, space.degrees[space.degrees_of_row[self.timed.row]].gpus, 1.0)

    @property
    def step_s(self) -> float:
        if self.basis == "estimate":
            return self.timed.step_s
        return self.measured_s or max(self.timed.step_s * self.factor, self.peak_s)

    @property
    def fits(self) -> bool:
        return bool(
            self.timer.screened.memory_gib[self.timed.row] <= self.timer.screened.usable_gib
        )


def _simplest(entries: list[Entry], limit_s: float) -> tuple[Entry, Entry]:
    """The entry with the simplest settings that take at most `limit_s`, and it with those."""
    options = [
        (each, replace(each, timed=variant)) for each in entries for variant in each.timed.variants
    ]
    near = (pair for pair in options if pair[1].step_s <= limit_s)
    return min(near, key=lambda pair: (simplicity(pair[1].layout), pair[1].step_s))


def ranked(entries: list[Entry]) -> tuple[list[Entry], float]:
    """Best first, and the least time of any that was placed, which no unplaced one goes before."""
    fastest_s = min((each.step_s for each in entries if each.timed.placed), default=0.0)
    screens = {each.timer.screened for each in entries}
    masks = {each: (each.start_faults, each.tp_strays, each.fits) for each in screens}

    def ranking(each: Entry) -> tuple[object, ...]:
        screened, row = each.timer.screened, each.timed.row
        faults, strays, fits = (mask[row] for mask in masks[screened])
        figure = max(each.step_s, fastest_s) if fits else screened.memory_gib[row]
        # The nearest miss has the fewest reasons, so that the user's own slip stands alone.
        return (faults, int(strays) + (not fits), not fits, figure, not each.timed.placed)

    ordered = sorted(entries, key=ranking)
    if not fastest_s:
        return ordered, fastest_s
    source, winner = _simplest(ordered, fastest_s * (1 + SIMPLER_WITHIN))
    return [winner, *(each for each in ordered if each is not source)], fastest_s


def worth_listing(entries: list[Entry]) -> list[Entry]:
    """Far down the ranking, one grid of experts stands for all that share its other degrees."""
    listed, seen = [], set()
    for at, each in enumerate(entries):
        space = each.timer.screened.space
        degrees = space.degrees[space.degrees_of_row[each.timed.row]]
        key = tuple(map(degrees.degree, AXES))
        if not degrees.ep or at < EXPERT_GRIDS_LISTED or key not in seen or each.measured_s:
            listed.append(each)
        seen.add(key)
    return listed
