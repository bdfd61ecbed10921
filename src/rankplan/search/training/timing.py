"""Time every contender on an idealised fabric, then the best as really placed."""

import numpy as np
from msgspec.structs import astuple, replace

from rankplan.cost.collectives import Num, Rate, Rates, Route
from rankplan.cost.ideal import ideal_rate
from rankplan.cost.training.case import Case
from rankplan.cost.training.step import Work, step_time_s, time_breakdown_s, work_of
from rankplan.place.scores import Price
from rankplan.place.training import Placed, Request, place_training
from rankplan.search.common import Site
from rankplan.search.training.screen import Screened, contenders, first_of_each
from rankplan.spec.frameworks import rank_order
from rankplan.spec.job import Job
from rankplan.spec.placement import Floats, Ints
from rankplan.spec.value import Value

LEAST_PLACED = 6  # so that the runners-up in the table are priced like the winner
MOST_PLACED = 48
RANKS_PLACED_IN_ALL = 2**18  # the budget that cuts both numbers down on a huge job


class Timed(Value, frozen=True, kw_only=True, eq=False):
    """The best row of one degree set."""

    row: int
    parts_s: dict[str, float]
    placed: Placed | None = None

    @property
    def step_s(self) -> float:
        return sum(self.parts_s.values())


def _ideal_rates(job: Job, site: Site, screened: Screened, rows: Ints, work: Work) -> Rates:
    degrees, of_row = screened.space.degrees, screened.space.degrees_of_row[rows]
    domain_gpus = int(np.bincount(site.pool.levels[0], site.pool.free_gpus).max())
    order = rank_order(job.workload)

    def column(route: Route) -> Rate:
        rates = [ideal_rate(route, each, order, job.hardware, domain_gpus) for each in degrees]
        return Rate(*np.array([astuple(rate) for rate in rates])[of_row].T)

    return {route: column(route) for route in work.routes}


def _best_rows(screened: Screened, rows: Ints, parts_s: dict[str, Num]) -> list[Timed]:
    """Of equally fast settings, the one that needs least memory."""
    columns = {key: np.broadcast_to(part, len(rows)) for key, part in parts_s.items()}
    step_s = np.round(sum(columns.values()), 9)
    degrees = screened.space.degrees_of_row[rows]
    return [
        Timed(row=int(rows[at]), parts_s={key: float(part[at]) for key, part in columns.items()})
        for at in first_of_each(degrees, step_s, screened.memory_gib[rows])
    ]


def least_time(work: Work) -> Price:
    """The price of a placement: the time of whichever of the settings suits it best."""

    def price(rates: Rates) -> Floats:
        by_row = {
            route: Rate(rate.ranks, rate.hosts, rate.s_per_byte[:, None], rate.step_s[:, None])
            for route, rate in rates.items()
        }
        return np.asarray(np.atleast_2d(step_time_s(work, by_row)).min(axis=1))

    return price


def _placed(job: Job, case: Case, site: Site, screened: Screened, rows: Ints) -> Timed:
    space = screened.space
    work = work_of(case, space.layouts.take(rows))
    request = Request(
        layout=space.degrees[space.degrees_of_row[rows[0]]],
        order=case.framework.order,
        policy=job.policy,
        routes=work.routes,
        price=least_time(work),
    )
    placed = place_training(request, site.pool, site.fabric)
    (timed,) = _best_rows(screened, rows, time_breakdown_s(work, placed.rates))
    return replace(timed, placed=placed)


def time_degree_sets(job: Job, case: Case, site: Site, screened: Screened) -> list[Timed]:
    """Placing seldom speeds a layout up, so it stops once no other could beat the best placed."""
    rows, space, passes = contenders(screened), screened.space, screened.passes
    work = work_of(case, space.layouts.take(rows))
    ideal_s = time_breakdown_s(work, _ideal_rates(job, site, screened, rows, work))
    timed = sorted(_best_rows(screened, rows, ideal_s), key=lambda t: (not passes[t.row], t.step_s))

    most = min(max(RANKS_PLACED_IN_ALL // max(d.gpus for d in space.degrees), 2), MOST_PLACED)
    best_s = np.inf
    for at, each in enumerate(timed[:most]):
        if (each.step_s >= best_s and at >= min(LEAST_PLACED, most // 4)) or not passes[each.row]:
            break
        same = rows[space.degrees_of_row[rows] == space.degrees_of_row[each.row]]
        timed[at] = _placed(job, case, site, screened, same)
        best_s = min(best_s, timed[at].step_s)
    return timed
