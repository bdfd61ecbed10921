"""The ways out for a serving job that nothing passes."""

from collections.abc import Iterator

from msgspec.structs import replace

from rankplan.search import remedies
from rankplan.search.common import Site, site_of
from rankplan.search.remedies import Change, Ladder, round_up, with_workload
from rankplan.search.serving.candidates import DEFAULT_RESERVE_SHARE, candidates_of, to_measure
from rankplan.spec.job import Job, Serving
from rankplan.spec.layout import Layout
from rankplan.spec.plan import Remedy, ServingCandidate
from rankplan.spec.precision import BYTES_PER_VALUE, Precision

NARROWER: tuple[Precision, ...] = ("bf16", "fp8", "int4")

Candidates = list[ServingCandidate]


def _failing_only(candidates: Candidates, code: str) -> Candidates:
    """Those that fail on `code`, and perhaps on being an unmeasured pipeline."""
    allowed = ({code}, {code, "pipeline_unmeasured"})
    return [each for each in candidates if {reason.code for reason in each.reasons} in allowed]


def _precisions(job: Job, serving: Serving) -> Iterator[Change]:
    for precision in NARROWER:
        if BYTES_PER_VALUE[precision] < BYTES_PER_VALUE[serving.precision]:
            advice = f"Serve {precision} weights, if their quality is good enough"
            changed = with_workload(job, precision=precision)
            yield Change("precision", {"serve.precision": precision}, advice, changed)


def _reserves(job: Job, candidates: Candidates) -> Iterator[Change]:
    memory_gib = job.hardware.gpu.memory_gib
    too_large = _failing_only(candidates, "does_not_fit")
    for gib in sorted({-round_up(c.weight_gib_per_gpu - memory_gib, 1) for c in too_large})[::-1]:
        if gib > 0:
            advice = f"Lower the reserve to {gib:g} GiB, which leaves less for the KV cache"
            changed = with_workload(job, reserve_gib=gib)
            yield Change("reserve", {"serve.reserve_gib": gib}, advice, changed)


def _memory_needs_gib(serving: Serving, candidates: Candidates) -> Iterator[float]:
    for each in _failing_only(candidates, "does_not_fit"):
        if serving.reserve_gib is None:  # the default grows with the GPU
            yield each.weight_gib_per_gpu / (1 - DEFAULT_RESERVE_SHARE)
        else:
            yield each.weight_gib_per_gpu + serving.reserve_gib


def _objective(job: Job, serving: Serving, key: str, value: float, advice: str) -> Change:
    changed = with_workload(job, objective=replace(serving.objective, **{key: value}))
    return Change("objective", {f"serve.objective.{key}": value}, advice, changed)


def _floors(job: Job, serving: Serving, candidates: Candidates) -> Iterator[Change]:
    too_slow = _failing_only(candidates, "collective_floor")
    # The floor must be strictly below the objective.
    for ms in sorted({round_up((c.decode_collective_floor_ms or 0) + 1e-6, 2) for c in too_slow}):
        advice = f"Relax the collective floor objective to {ms:g} ms"
        yield _objective(job, serving, "collective_floor_ms", ms, advice)


def _replica_counts(job: Job, serving: Serving, candidates: Candidates) -> Iterator[Change]:
    for count in sorted({c.replicas for c in _failing_only(candidates, "too_few_replicas")})[::-1]:
        yield _objective(job, serving, "min_replicas", count, f"Lower min_replicas to {count}")


def _pipelined(change: Change, measure: ServingCandidate) -> Change:
    """`change`, with the pin that lets a pipeline pass."""
    pinned = replace(change.job, pins=replace(change.job.pins, pp=measure.pp))
    lead = f"{change.advice}, measure" if change.advice else "Measure"
    advice = f"{lead} the pipelined layout, and pin layout.pp to {measure.pp} if it holds up"
    return Change(change.kind, change.keys | {"layout.pp": measure.pp}, advice, pinned)


def remedies_for(job: Job, serving: Serving, site: Site, found: Candidates) -> tuple[Remedy, ...]:
    def replan(changed: Job) -> Candidates:
        assert isinstance(changed.workload, Serving)
        same = changed.hardware.free is job.hardware.free
        return candidates_of(changed, changed.workload, site if same else site_of(changed.hardware))

    def select(changed: Job) -> Layout | None:
        top = replan(changed)[0]
        return top.layout if top.passes else None

    def or_pipelined(ladder: Ladder) -> Iterator[Change]:
        for change in ladder:
            measure = to_measure(replan(change.job))
            yield _pipelined(change, measure) if measure else change

    # More nodes give more replicas and deeper pipelines, and never a lower floor.
    short_of_gpus = any(_failing_only(found, "too_few_replicas")) or not any(c.fits for c in found)

    def ladders(*, pipelines: bool) -> list[Ladder]:
        def passes(change: Change) -> bool:
            planned = replan(change.job)
            return planned[0].passes or (pipelines and to_measure(planned) is not None)

        ways: list[Ladder] = [
            _precisions(job, serving),
            _reserves(job, found),
            remedies.larger_gpus(job, _memory_needs_gib(serving, found)),
            remedies.more_gpus(job, passes) if short_of_gpus else (),
            _floors(job, serving, found),
            _replica_counts(job, serving, found),
            remedies.without_pins(job),
        ]
        return [or_pipelined(way) for way in ways] if pipelines else ways

    if measure := to_measure(found):
        pin = [_pipelined(Change("pipeline", {}, "", job), measure)]
        return remedies.first_passing([pin, *ladders(pipelines=False)], select)
    return remedies.first_passing(ladders(pipelines=True), select)
