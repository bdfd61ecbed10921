"""What was decided, in plain text that the page and the screen share."""

from rankplan.plural import counted
from rankplan.report.words import figure, parameter_count
from rankplan.spec.layout import DEGREES, Layout
from rankplan.spec.load_test import LoadTest
from rankplan.spec.plan import PlanRecord, Range, ServingCandidate, TrainingCandidate

_CONSTRAINTS = {
    "does_not_fit": "fit",
    "collective_floor": "collective floor",
    "too_few_replicas": "failure isolation (min_replicas)",
    "tp_crosses_nodes": "TP leaves its NVLink domain",
    "ep_crosses_nodes": "an expert group leaves its NVLink domain",
    "pipeline_unmeasured": "pipeline not measured",
    "context_parallel_unneeded": "CP not needed",
    "ttft": "TTFT",
    "tpot": "TPOT",
    "request_rate": "request rate",
}


def constraint(code: str) -> str:
    """A reason code in words."""
    return _CONSTRAINTS.get(code, code.replace("_", " "))


def headline(record: PlanRecord) -> str:
    if record.selected:
        return f"Selected: {record.selected.label}"
    if record.to_measure:
        return f"Nothing passes yet. To be measured: {record.to_measure.label}"
    return "Nothing passes"


def binding(record: PlanRecord) -> str:
    """Empty when a layout is selected."""
    names = [constraint(code) for code in record.binding_constraints]
    return f"Binding constraint{'s' * (len(names) > 1)}: {'; '.join(names)}." if names else ""


def subject(record: PlanRecord) -> str:
    """What runs where."""
    given = record.assumptions
    verb, runner = (
        ("Serving", given.engine) if record.kind == "serve" else ("Training", given.framework)
    )
    size = f"{parameter_count(given.parameters)} parameters"
    if given.experts and given.active_parameters:
        size += f", {parameter_count(given.active_parameters)} active"
    return f"{verb} {given.model} ({size}, {given.precision}) with {runner} on {given.topology}."


def settings(candidate: TrainingCandidate) -> str:
    parts = [
        f"ZeRO {candidate.zero}",
        f"micro-batch {candidate.micro_batch}",
        "no recompute" if candidate.recompute == "none" else f"{candidate.recompute} recompute",
    ]
    if candidate.virtual_stages > 1:
        parts.append(f"{candidate.virtual_stages} virtual stages")
    if candidate.sequence_parallel:
        parts.append("sequence parallel")
    if candidate.hybrid_sharding:
        parts.append("hybrid sharding")
    return ", ".join(parts)


def usage(record: PlanRecord) -> str:
    """The chosen layout's GPUs and, for training, its settings. Empty when there is none."""
    if (chosen := record.chosen) is None:
        return ""
    text = counted(chosen.layout.gpus, "GPU")
    if record.placement.hosts:
        text += f" on {counted(len(record.placement.hosts), 'node')}"
    if chosen.unused_gpus:
        text += f", {chosen.unused_gpus:,} unused"
    if isinstance(chosen, TrainingCandidate):
        return f"{text}; {settings(chosen)}"
    return f"{text}; {replicas(chosen.layout)}"


def replicas(layout: Layout) -> str:
    joined = f" with attention DP {layout.attention_dp:,}" * (layout.attention_dp > 1)
    return counted(layout.replicas, "replica") + joined


def experts(record: PlanRecord) -> list[str]:
    """How the chosen layout shares out the experts. Empty for a dense model."""
    given, chosen = record.assumptions, record.chosen
    if not given.experts or chosen is None:
        return []
    items = [
        f"{given.experts:,} a layer, {given.experts_per_token} a token",
        f"EP {chosen.ep:,}, so {-(-given.experts // chosen.ep):,} a GPU",
        f"expert TP {chosen.expert_tp}",
    ]
    if isinstance(chosen, TrainingCandidate):
        items.append(f"expert DP {chosen.layout.expert_dp:,}")
        if waited_s := chosen.time_breakdown_s.get("ep"):
            items.append(f"EP traffic an estimated {waited_s / chosen.step_time_s:.0%} of a step")
    if given.expert_imbalance and chosen.ep > 1:
        items.append(f"assumed imbalance {given.expert_imbalance:g}")
    return items


def figures(record: PlanRecord) -> dict[str, list[str]]:
    """The chosen layout's figures in words, under "Measured" and "Estimated"."""
    chosen, given = record.chosen, record.assumptions
    if not isinstance(chosen, TrainingCandidate):
        named = _serving_estimates(chosen, given.gpu_gib) if chosen else []
        tested = (
            {"Measured": measured_figures(chosen.measured)} if chosen and chosen.measured else {}
        )
        return tested | {"Estimated": [f"{name} {value}" for name, value in named]} if named else {}
    notes = [between(chosen.step_time_range_s)]
    if given.calibration and chosen.step_time_basis == "calibrated":
        notes.append(f"calibrated on {counted(given.calibration.runs, 'run')}")
    timed = [
        f"step time {figure(chosen.step_time_s)} s{_aside(notes)}",
        f"MFU {chosen.mfu:.1%}",
        f"throughput {chosen.tokens_per_s:,.0f} tokens/s",
    ]
    memory = f"peak memory {figure(chosen.memory_gib_per_gpu)} of {figure(given.gpu_gib)} GiB a GPU"
    found: dict[str, list[str]] = {"Measured": [], "Estimated": []}
    for basis, texts in (
        (chosen.step_time_basis, timed),
        (chosen.memory_basis, [memory + _aside([between(chosen.memory_range_gib)])]),
        ("estimate", _budget(chosen, given.token_budget)),  # a long run is not one step repeated
    ):
        found["Measured" if basis == "measured" else "Estimated"] += texts
    return {label: texts for label, texts in found.items() if texts}


def measured_figures(test: LoadTest) -> list[str]:
    """As they were measured: nothing is scaled to more replicas."""
    latencies = (("TTFT", test.ttft), ("TPOT", test.tpot))
    return [
        f"{rounded(test.requests_per_s)} requests/s on {counted(test.replicas or 1, 'replica')}",
        f"output {rounded(test.output_tokens_per_s)} tokens/s",
        *[f"concurrency {in_flight(test.concurrency or 0.0)}"] * bool(test.concurrency),
        *(f"{took.statistic} {name} {rounded(took.ms)} ms" for name, took in latencies if took),
        f"from {test.name}",
    ]


def between(ends: Range | None) -> str:
    return f"{figure(ends[0])} to {figure(ends[1])}" if ends else ""


def rounded(value: float | None) -> str:
    """An estimate, to about three digits."""
    if value is None:
        return "–"
    return f"{value:,.{(value < 100) + (value < 10)}f}"


def ranged(value: float | None, ends: Range | None, unit: str = "") -> str:
    spread = f" ({rounded(ends[0])} to {rounded(ends[1])})" if ends else ""
    return f"{rounded(value)}{unit}{spread}"


def in_flight(concurrency: float) -> str:
    return f"{concurrency:,.0f}" if concurrency.is_integer() else rounded(concurrency)


def _aside(notes: list[str]) -> str:
    return f" ({text})" if (text := ", ".join(filter(None, notes))) else ""


def _budget(chosen: TrainingCandidate, tokens: int | None) -> list[str]:
    if tokens is None or chosen.days is None:
        return []
    ends, days_per_s = chosen.step_time_range_s, chosen.days / chosen.step_time_s
    spread = between((ends[0] * days_per_s, ends[1] * days_per_s) if ends else None)
    return [
        f"{parameter_count(tokens)} tokens in {figure(chosen.days)} days{_aside([spread])}",
        f"{figure(chosen.gpu_hours)} GPU-hours",
    ]


def _serving_estimates(chosen: ServingCandidate, gpu_gib: float) -> list[tuple[str, str]]:
    usable = figure(gpu_gib - chosen.reserve_gib)
    tokens, most = chosen.output_tokens_per_s, chosen.capacity_requests_per_s
    known = [
        ("weights", chosen.weight_gib_per_gpu, f"{{:.2f}} of {usable} usable GiB a GPU"),
        ("decode collective floor", chosen.decode_collective_floor_ms, "{:,.2f} ms"),
        ("KV cache", chosen.kv_cache_tokens, "{:,} tokens a replica"),
        ("concurrency", chosen.concurrency, in_flight(chosen.concurrency or 0.0)),
        ("TTFT", chosen.ttft_ms, ranged(chosen.ttft_ms, chosen.ttft_range_ms, " ms")),
        ("TPOT", chosen.tpot_ms, ranged(chosen.tpot_ms, chosen.tpot_range_ms, " ms")),
        ("output", tokens, ranged(tokens, chosen.output_tokens_range_per_s, " tokens/s")),
        ("capacity", most, ranged(most, chosen.capacity_range_per_s, " requests/s")),
        ("pipeline utilization", chosen.pipeline_utilization, "{:.1%}"),
        ("pipeline bubble", chosen.pipeline_bubble, "{:.1%}"),
        ("CP all-to-alls", chosen.context_all_to_all_ms, "{:,.2f} ms"),
    ]
    return [(name, form.format(value)) for name, value, form in known if value is not None]


def shares(parts: dict[str, float]) -> list[tuple[str, float, float]]:
    """A breakdown as (name, amount, share of the whole), largest first, without empty parts."""
    total = sum(parts.values())
    ordered = sorted(parts.items(), key=lambda part: -part[1])
    return [(_part_name(key), amount, amount / total) for key, amount in ordered if amount > 0]


def _part_name(key: str) -> str:
    return " ".join(word.upper() if word in DEGREES else word for word in key.split("_"))
