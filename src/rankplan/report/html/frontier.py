"""Serving throughput against each latency, with the objectives drawn in."""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from markupsafe import Markup

from rankplan.report.html.markup import tag
from rankplan.report.words import in_flight, rounded
from rankplan.spec.job import Serving
from rankplan.spec.plan import FrontierPoint, Outcome, ServingCandidate

WIDTH, HEIGHT = 540, 340
LEFT, RIGHT, TOP, BOTTOM = 72, WIDTH - 16, 28, HEIGHT - 46
# Shape tells layouts apart where colour cannot.
_MARKS = (
    "m-5 0a5 5 0 1 0 10 0a5 5 0 1 0-10 0",
    "m-4.5-4.5h9v9h-9z",
    "m0-6 6 10.5h-12z",
    "m0-6.5 6.5 6.5-6.5 6.5-6.5-6.5z",
    "m0 6 6-10.5h-12z",
    "m-2-6h4v4h4v4h-4v4h-4v-4h-4v-4h4z",
)


class Scale(NamedTuple):
    """Latency is on a logarithmic axis, and throughput on a plain one from 0."""

    low_ms: float
    high_ms: float
    most_tokens: float

    def x(self, ms: float) -> float:
        along = math.log(ms / self.low_ms) / math.log(self.high_ms / self.low_ms)
        return LEFT + (RIGHT - LEFT) * along

    def y(self, tokens: float) -> float:
        return BOTTOM - (BOTTOM - TOP) * tokens / self.most_tokens


def _round_numbers(low: float, high: float) -> list[float]:
    powers = range(math.floor(math.log10(low)), math.ceil(math.log10(high)) + 1)
    steps = (1, 2, 5) if high / low < 500 else (1,)
    return [n for power in powers for step in steps if low <= (n := step * 10.0**power) <= high]


def _axes(scale: Scale, name: str) -> Iterator[Markup]:
    for ms in _round_numbers(scale.low_ms, scale.high_ms):
        yield tag("path.grid", d=f"M{scale.x(ms):.1f} {TOP}V{BOTTOM}")
        yield tag("text", f"{ms:,.10g}", x=scale.x(ms), y=BOTTOM + 14)
    step = _round_numbers(scale.most_tokens / 7, scale.most_tokens)[0]
    for tokens in (at * step for at in range(int(scale.most_tokens / step) + 1)):
        yield tag("path.grid", d=f"M{LEFT} {scale.y(tokens):.1f}H{RIGHT}")
        yield tag("text.end", f"{tokens:,.10g}", x=LEFT - 6, y=scale.y(tokens))
    yield tag("text", f"{name}, ms", x=(LEFT + RIGHT) / 2, y=HEIGHT - 10)
    yield tag("text.start", "output tokens/s", x=0, y=10)


def _objective(scale: Scale, name: str, limit_ms: float) -> Iterator[Markup]:
    x = scale.x(limit_ms)
    yield tag("rect.beyond", x=x, y=TOP, width=RIGHT - x, height=BOTTOM - TOP)
    yield tag("path.objective", d=f"M{x:.1f} {TOP - 4}V{BOTTOM}")
    middle = min(max(x, 210.0), WIDTH - 90.0)
    yield tag("text.objective", f"objective: {name} {limit_ms:,.10g} ms", x=middle, y=TOP - 14)


def _mark(number: int, x: float, y: float, *, met: bool, title: str = "") -> Markup:
    kind = f"path.mark.c{number % len(_MARKS)}" + ".missed" * (not met)
    return tag(kind, tag("title", title), d=f"M{x:.1f} {y:.1f}{_MARKS[number % len(_MARKS)]}")


def _described(point: FrontierPoint) -> str:
    return (
        f"{point.layout.label} at concurrency {in_flight(point.concurrency)}: TPOT "
        f"{rounded(point.tpot_ms)} ms, TTFT {rounded(point.ttft_ms)} ms, "
        f"{rounded(point.output_tokens_per_s)} tokens/s"
    )


def _chart(outcome: Outcome, serving: Serving, name: str, labels: Sequence[str]) -> Markup:
    key, points, chosen = f"{name.lower()}_ms", outcome.record.frontier, outcome.record.chosen
    spots = [(getattr(each, key), each.output_tokens_per_s) for each in points]
    own = []
    if isinstance(chosen, ServingCandidate) and chosen.output_tokens_per_s:
        own.append((getattr(chosen, key), chosen.output_tokens_per_s))
    limits_ms = [limit] if (limit := getattr(serving.objective, key)) else []
    times_ms = [ms for ms, _ in spots + own] + limits_ms
    scale = Scale(min(times_ms) / 1.6, max(times_ms) * 1.6, max(n for _, n in spots + own) * 1.12)
    places = [(scale.x(ms), scale.y(tokens)) for ms, tokens in spots]
    line = "M" + " ".join(f"{x:.1f} {y:.1f}" for x, y in sorted(places, key=lambda at: -at[1]))
    return tag(
        "svg.frontier",
        _axes(scale, name),
        (_objective(scale, name, each) for each in limits_ms),
        tag("path.line", d=line),
        (
            _mark(labels.index(p.layout.label), *at, met=p.within_objectives, title=_described(p))
            for p, at in zip(points, places, strict=True)
        ),
        (tag("circle.own", cx=scale.x(ms), cy=scale.y(tokens), r=11) for ms, tokens in own),
        viewBox=f"0 0 {WIDTH} {HEIGHT}",
        role="img",
        aria_label=f"Output tokens a second against {name}",
    )


def frontier(outcome: Outcome) -> Iterator[Markup]:
    serving, points = outcome.job.workload, outcome.record.frontier
    if not points or not isinstance(serving, Serving):
        return
    labels = list(dict.fromkeys(each.layout.label for each in points))
    keys = [(_mark(at, 8, 8, met=True), label) for at, label in enumerate(labels)]
    if not all(each.within_objectives for each in points):
        keys.append((_mark(0, 8, 8, met=False), "hollow: misses an objective"))
    if outcome.record.chosen:
        keys.append((tag("circle.own", cx=8, cy=8, r=7), "the plan's own load"))
    caption = (
        "The most output at each TPOT, as concurrency grows, on all the GPUs that the job may use. "
        "These are estimates; point at a mark for its figures."
    )
    if not (serving.objective.tpot_ms or serving.objective.ttft_ms):
        caption += " The job sets no latency objective."
    yield tag(
        "figure",
        tag("p.key", (tag("span", tag("svg", m, viewBox="0 0 16 16"), text) for m, text in keys)),
        tag("div.pair", (_chart(outcome, serving, name, labels) for name in ("TPOT", "TTFT"))),
        tag("figcaption", caption),
    )
