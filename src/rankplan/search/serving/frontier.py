"""The most throughput to be had at each TPOT, over layouts and concurrencies."""

from collections.abc import Iterator

from rankplan.search.serving.candidates import Judged
from rankplan.search.serving.latency import Curve, Point, ServingErrors, estimates
from rankplan.search.serving.ranking import LOAD_CODES
from rankplan.spec.job import Serving
from rankplan.spec.layout import Layout
from rankplan.spec.plan import FrontierPoint, ServingCandidate


def _entries(curve: Curve) -> list[int]:
    """Doubling concurrencies, the most within the objectives, and the most of all."""
    last = len(curve.concurrency) - 1
    doubling = [2**power for power in range(int(curve.concurrency[last]).bit_length())]
    return sorted(
        {*curve.concurrency.searchsorted(doubling).tolist(), curve.within - 1, last} - {-1}
    )


def _points(
    judged: list[Judged], measure: ServingCandidate | None
) -> Iterator[tuple[Point, Layout, bool, ServingErrors]]:
    for each in judged:
        if each.curve and (set(each.candidate.codes) <= LOAD_CODES or each.candidate is measure):
            layout = each.shaped.layout
            for at in _entries(each.curve):
                yield (
                    each.curve.point(at, layout.replicas),
                    layout,
                    at < each.curve.within,
                    each.curve.errors,
                )


def frontier(
    judged: list[Judged], serving: Serving, measure: ServingCandidate | None
) -> tuple[FrontierPoint, ...]:
    """Fastest first. No point that misses an objective hides one that meets them all."""
    found, best, best_within = [], 0.0, 0.0
    points = sorted(_points(judged, measure), key=lambda p: (p[0].tpot_ms, -p[0].requests_per_s))
    for point, layout, within, errors in points:
        if point.requests_per_s > (best_within if within else best):
            figures = estimates(point, serving, errors)
            found.append(FrontierPoint(layout=layout, within_objectives=within, **figures))
            best = max(best, point.requests_per_s)
            best_within = point.requests_per_s if within else best_within
    return tuple(found)
