"""Every TP × PP × DP layout of a serving job, with its figures and the reasons against it."""

from collections.abc import Iterator

from msgspec.structs import replace

from rankplan.cost.fabric import island_link
from rankplan.cost.serving import floor
from rankplan.cost.serving.memory import kv_bytes_per_token, weight_bytes
from rankplan.place.serving import Sites, replica_sites
from rankplan.search.common import Site, counted, divisors, domain_of, gpu_budget, options
from rankplan.spec.hardware import Hardware, Link
from rankplan.spec.job import Job, Serving
from rankplan.spec.layout import Layout
from rankplan.spec.plan import Reason, ServingCandidate
from rankplan.spec.value import Value
from rankplan.units import GIB, MS

DEFAULT_RESERVE_SHARE = 0.15
MOST_TP = 128
ALL_STAGES_UP_TO = 8  # deeper pipelines are tried at powers of two
MOST_STAGES = 128


class Shaped(Value, frozen=True, eq=False):
    """A layout, and where its replicas can go. No sites: it cannot be laid on these nodes."""

    layout: Layout
    sites: Sites | None
    unused_gpus: int


def reserve_gib(job: Job, serving: Serving) -> float:
    if serving.reserve_gib is not None:
        return serving.reserve_gib
    return DEFAULT_RESERVE_SHARE * job.hardware.gpu.memory_gib


def split_size(job: Job) -> int | None:
    """What TP must divide."""
    return job.model.heads or job.model.hidden_size


def _replica_shapes(job: Job) -> Iterator[Layout]:
    pins, budget = job.pins, gpu_budget(job)
    deepest = min(job.model.layers or MOST_STAGES, MOST_STAGES)
    depths = [p for p in range(1, deepest + 1) if p <= ALL_STAGES_UP_TO or p & (p - 1) == 0]
    for tp in options(pins.tp, divisors(split_size(job) or MOST_TP, MOST_TP)):
        for pp in options(pins.pp, depths):
            layout = Layout(tp=tp, cp=pins.cp or 1, pp=pp, dp=pins.dp or 1)
            if layout.gpus <= budget:
                yield layout


def shaped_layouts(job: Job, site: Site) -> list[Shaped]:
    """Each replica shape, with as many replicas as the GPUs hold unless DP is pinned."""
    budget, found = gpu_budget(job), []
    for layout in _replica_shapes(job):
        sites = replica_sites(job.hardware, site.pool, layout)
        if job.pins.dp is None:
            layout = replace(
                layout, dp=min(budget // layout.replica_gpus, sites.room if sites else 1)
            )
        found.append(Shaped(layout, sites, budget - layout.gpus))
    found = [each for each in found if each.sites] or found
    exact = [each for each in found if each.layout.gpus == job.workload.gpus]
    return exact or found


def slowest_link(hardware: Hardware, shaped: Shaped, *, with_cp: bool = False) -> Link:
    """The slowest link that a TP group spans, or a CP group."""
    layout, sites = shaped.layout, shaped.sites
    if sites is None or not (sites.cp_in_domain if with_cp else sites.tp_in_domain):
        return hardware.inter_node
    span = layout.tp * (layout.cp if with_cp else 1)
    if not sites.on_islands(span):
        return hardware.pcie
    return island_link(hardware, layout.cp if with_cp else layout.tp)


def _traffic_ms(job: Job, serving: Serving, shaped: Shaped) -> tuple[float | None, float | None]:
    """The decode collective floor, and the time of CP's exchanges."""
    layers, hidden, layout = job.model.layers, job.model.hidden_size, shaped.layout
    if layers is None or hidden is None:
        return (0.0 if layout.tp == 1 else None), None
    reduces = floor.decode_all_reduces(layers, hidden, serving)
    floor_s = floor.decode_floor_s(reduces, layout.tp, slowest_link(job.hardware, shaped))
    if layout.cp == 1:
        return floor_s / MS, None
    exchanges = floor.context_all_to_alls(layers, hidden, serving, layout.cp)
    link = slowest_link(job.hardware, shaped, with_cp=True)
    return floor_s / MS, floor.context_exchange_s(exchanges, layout.cp, link) / MS


def _figures(job: Job, serving: Serving, shaped: Shaped) -> ServingCandidate:
    layout, shape = shaped.layout, job.model.shape
    weight_gib, reserve = weight_bytes(job.model, serving, layout) / GIB, reserve_gib(job, serving)
    floor_ms, context_ms = _traffic_ms(job, serving, shaped)
    utilization = floor.pipeline_utilization(layout.pp, serving.micro_batches)
    # The cache has at most what the weights leave; the engine's own overhead is not modelled.
    spare_bytes = (
        max(job.hardware.gpu.memory_gib * (serving.memory_utilization or 1) - weight_gib, 0) * GIB
    )
    return ServingCandidate(
        tp=layout.tp,
        cp=layout.cp,
        pp=layout.pp,
        dp=layout.dp,
        unused_gpus=shaped.unused_gpus,
        domain=domain_of(layout, shaped.sites.width if shaped.sites else 1),
        weight_gib_per_gpu=weight_gib,
        fits=weight_gib <= job.hardware.gpu.memory_gib - reserve,
        passes=False,
        reasons=(),
        replicas=layout.dp,
        reserve_gib=reserve,
        decode_collective_floor_ms=floor_ms,
        kv_cache_tokens=int(spare_bytes / kv_bytes_per_token(shape, serving, layout))
        if shape
        else None,
        pipeline_utilization=utilization if layout.pp > 1 else None,
        pipeline_bubble=1 - utilization if layout.pp > 1 else None,
        context_all_to_all_ms=context_ms,
    )


def _start_faults(job: Job, shaped: Shaped) -> Iterator[str]:
    layout, model = shaped.layout, job.model
    if (size := split_size(job)) and size % layout.tp:
        what = f"the {size} heads" if model.heads else f"the hidden size, {size}"
        yield f"TP {layout.tp} does not divide {what}."
    elif model.shape and model.shape.kv_heads % layout.tp and layout.tp % model.shape.kv_heads:
        yield f"TP {layout.tp} and the {model.shape.kv_heads} KV heads do not divide each other."
    if model.layers and layout.pp > model.layers:
        yield f"PP {layout.pp} is more stages than the model's {model.layers} layers."
    if shaped.sites is None:
        yield (
            f"The free nodes cannot give {counted(layout.dp, 'replica')} of "
            f"{layout.replica_gpus} GPUs the same number of GPUs on each node."
        )


def _objective_reasons(serving: Serving, figures: ServingCandidate) -> Iterator[Reason]:
    floor_ms, objective = figures.decode_collective_floor_ms, serving.objective
    if floor_ms and objective.collective_floor_ms and floor_ms >= objective.collective_floor_ms:
        yield Reason(
            "collective_floor",
            f"The decode collective floor, {floor_ms:.2f} ms, is not below the objective of "
            f"{objective.collective_floor_ms:g} ms.",
        )
    if objective.min_replicas and figures.replicas < objective.min_replicas:
        yield Reason(
            "too_few_replicas",
            f"It leaves {counted(figures.replicas, 'replica')}, and failure isolation asks for "
            f"{objective.min_replicas}.",
        )


def _own_reasons(
    job: Job, serving: Serving, shaped: Shaped, figures: ServingCandidate
) -> Iterator[Reason]:
    if not figures.fits:
        memory_gib = job.hardware.gpu.memory_gib
        yield Reason(
            "does_not_fit",
            f"The weights take {figures.weight_gib_per_gpu:.2f} GiB a GPU, and "
            f"{max(memory_gib - figures.reserve_gib, 0):.2f} GiB is usable "
            f"({memory_gib:.2f} less a reserve of {figures.reserve_gib:.2f}).",
        )
    yield from (Reason("will_not_start", fault) for fault in _start_faults(job, shaped))
    yield from _objective_reasons(serving, figures)
    if figures.pp > 1 and job.pins.pp is None:
        yield Reason(
            "pipeline_unmeasured",
            f"The floor leaves out stage transfers and the bubble ({figures.pipeline_bubble:.1%} "
            f"with {serving.micro_batches} micro-batches). Measure it, or pin layout.pp.",
        )


def _fit_without(job: Job, serving: Serving, site: Site) -> ServingCandidate | None:
    """The smallest replica that fits with no CP and with TP inside its node, pins aside."""
    free = with_no_pins(job)
    fitting = (
        figures
        for shaped in shaped_layouts(free, site)
        if shaped.sites and shaped.sites.tp_in_domain and not any(_start_faults(free, shaped))
        if (figures := _figures(free, serving, shaped)).fits
    )
    return min(fitting, key=lambda each: (each.pp > 1, each.tp * each.pp, each.pp), default=None)


def with_no_pins(job: Job) -> Job:
    return replace(job, pins=type(job.pins)())


def _reach_reasons(
    serving: Serving, shaped: Shaped, figures: ServingCandidate, plainer: ServingCandidate | None
) -> Iterator[Reason]:
    """Against reaching further than the model needs. `plainer` shows that it need not."""
    if plainer and shaped.sites and not shaped.sites.tp_in_domain:
        yield Reason(
            "tp_crosses_nodes",
            f"TP {figures.tp} leaves its node, though TP {plainer.tp} × PP {plainer.pp} fits.",
        )
    longest = serving.input_tokens.longest + serving.output_tokens.longest
    without_cp = figures.kv_cache_tokens and figures.kv_cache_tokens // figures.cp
    if figures.cp > 1 and (without_cp is None or without_cp >= longest or not figures.fits):
        cost = f", and costs {ms:.2f} ms a prompt" if (ms := figures.context_all_to_all_ms) else ""
        yield Reason(
            "context_parallel_unneeded",
            f"Nothing shows that {longest:,} tokens are too many for one replica. CP "
            f"{figures.cp} adds no throughput and frees no weight memory{cost}.",
        )


def ranking(candidate: ServingCandidate) -> tuple[object, ...]:
    """Most replicas first. Spare GPUs are no reason for more stages or a higher TP."""
    standing = (not candidate.passes, not candidate.fits, len(candidate.reasons))
    nearest = 0 if candidate.fits else candidate.weight_gib_per_gpu
    return (*standing[:2], nearest, standing[2], -candidate.replicas, candidate.pp, candidate.tp)


def candidates_of(job: Job, serving: Serving, site: Site) -> list[ServingCandidate]:
    layouts = shaped_layouts(job, site)
    crossing = any(each.sites and not each.sites.tp_in_domain for each in layouts)
    plainer = _fit_without(job, serving, site) if crossing else None
    found = []
    for shaped in layouts:
        figures = _figures(job, serving, shaped)
        reasons = (
            *_own_reasons(job, serving, shaped, figures),
            *_reach_reasons(serving, shaped, figures, plainer),
        )
        found.append(replace(figures, passes=not reasons, reasons=reasons))
    return sorted(found, key=ranking)


def to_measure(candidates: list[ServingCandidate]) -> ServingCandidate | None:
    """When nothing passes, the best pipeline that lacks only a measurement."""
    if candidates[0].passes:
        return None
    held_back = (c for c in candidates if [r.code for r in c.reasons] == ["pipeline_unmeasured"])
    return next(held_back, None)
