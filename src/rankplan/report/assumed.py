"""What the figures rest on, and what is still to be measured."""

from rankplan.report.words import figure, listed
from rankplan.spec.hardware import Link
from rankplan.spec.plan import Assumptions, PlanRecord

_NOT_STATED = "not stated"


def link_figures(link: Link) -> str:
    return f"{link.bandwidth_gb_s:.4g} GB/s, {link.latency_us:.3g} µs"


def inputs(given: Assumptions) -> list[str]:
    """The job as the planner understood it."""
    sizes = [f"{given.parameters:,} parameters of {given.bytes_per_parameter:g} B"]
    sizes += [f"{given.layers} layers"] if given.layers else []
    sizes += [f"hidden size {given.hidden_size:,}"] if given.hidden_size else []
    hardware = f"GPU: {given.gpu}, {figure(given.gpu_gib)} GiB"
    if given.runtime_and_kv_reserve_gib is not None:
        hardware += f", of which {figure(given.runtime_and_kv_reserve_gib)} GiB are reserved"
    if given.oversubscription:
        ratios = ", ".join(f"{ratio:g}:1" for ratio in given.oversubscription)
        hardware += f"; oversubscription {ratios}, leaf first"
    return [
        f"Model: {given.model}, revision {given.model_revision or _NOT_STATED}; "
        f"{', '.join(sizes)}.",
        f"{hardware}.",
        _workload(given),
    ]


def _workload(given: Assumptions) -> str:
    if given.engine is None:
        return (
            f"Framework: {given.framework}; global batch {given.global_batch:,}, "
            f"sequence length {given.sequence_length:,}."
        )
    lengths = given.input_context_distribution or {}
    mix = listed([f"{int(tokens):,} ({share:.0%})" for tokens, share in lengths.items()], 6)
    return (
        f"Engine: {given.engine}, version {given.engine_version or _NOT_STATED}, runtime "
        f"{given.runtime_version or _NOT_STATED}; input tokens {mix}; "
        f"decode batch {given.decode_batch}."
    )


def unmeasured(record: PlanRecord) -> list[tuple[str, str]]:
    """Each as (what, how or why)."""
    links = record.assumptions.links
    found = []
    if assumed := [name for name, link in links.items() if link.source != "measured"]:
        how = f"{', '.join(assumed)}, with nccl-tests on these nodes"
        found.append(("link speeds", how))
    if record.to_measure:
        found.append(("the pipeline", "its floor leaves out stage transfers and the bubble"))
    if record.kind == "serve":
        why = "a load test must replace the floor, and until then no capacity is promised"
        found.append(("latency under load", why))
    else:
        found.append(("step time and peak memory", "a short run of the job shows both"))
    return found
