"""Bar charts: where memory and time go, and what each link carries. Every bar has its figure."""

from collections.abc import Iterator, Mapping, Sequence

from markupsafe import Markup

from rankplan.report import decision, worth
from rankplan.report.html.markup import Content, badge, bullets, table, tag
from rankplan.report.words import figure, in_flight, rounded
from rankplan.spec.plan import Baseline, LinkLoad, PlanRecord, ServingCandidate, TrainingCandidate
from rankplan.units import MS

_COMPARED = ("plan", "host_name", "topology_sort")
_INSIDE_A_NODE = ("nvlink", "pcie")
_LINKS = {"nvlink": "NVLink", "pcie": "PCIe", "nic": "NIC", "uplink0": "Leaf uplink"}


def _bar(label: Content, share: float, amount: Content, kind: str = "") -> Markup:
    fill = tag(f"i.{kind}", style=f"width:{min(share, 1):.1%}")
    return tag("tr", tag("th", label, scope="row"), tag("td.bar", fill), tag("td.amount", amount))


def _parts(title: str, basis: str, parts: dict[str, float], unit: str, note: Content) -> Markup:
    shares = decision.shares(parts)
    rows = (
        _bar(name, share / shares[0][2], [f"{figure(size)} {unit}", tag("small", f"{share:.0%}")])
        for name, size, share in shares
    )
    scaled = " The total is measured, and the parts are estimates scaled to add up to it."
    heading = tag("h3", title, " ", badge("measured" if basis == "measured" else "estimated"))
    caption = tag("figcaption", note, scaled * (basis == "measured"))
    return tag("figure", heading, tag("table.bars", rows), caption)


def _memory(parts: dict[str, float], basis: str, gpu_gib: float) -> Markup:
    held_gib = sum(size for key, size in parts.items() if key != "outside_share")
    note: Content = f"{figure(held_gib)} of the GPU's {figure(gpu_gib)} GiB."
    if held_gib > gpu_gib * 1.001:
        note = tag("strong.limit", f"{figure(held_gib)} GiB, and the GPU has {figure(gpu_gib)}.")
    return _parts("Memory of the fullest rank", basis, parts, "GiB", note)


def _training(shown: TrainingCandidate, gpu_gib: float) -> Iterator[Markup]:
    step = f"{figure(shown.step_time_s)} s in all. Traffic counts only while the step waits for it."
    yield _memory(shown.memory_breakdown_gib, shown.memory_basis, gpu_gib)
    yield _parts("Time of one step", shown.step_time_basis, shown.time_breakdown_s, "s", step)


def _serving(shown: ServingCandidate, gpu_gib: float) -> Iterator[Markup]:
    memory = shown.memory_breakdown_gib
    if len(memory) <= 1:  # a model known only by its size
        memory = {"weights": shown.weight_gib_per_gpu, "reserve": shown.reserve_gib}
    yield _memory(memory, "estimate", gpu_gib)
    if parts := shown.tpot_breakdown_ms:
        load = f"at concurrency {in_flight(shown.concurrency or 0.0)}"
        note = f"{rounded(shown.tpot_ms)} ms in all, {load}."
        yield _parts("Time of one output token", "estimate", parts, "ms", note)


def breakdowns(record: PlanRecord) -> Iterator[Markup]:
    if (shown := decision.chosen_or_nearest(record)) is None:
        return
    if record.chosen is None:
        yield tag("p", f"Of the nearest miss, {shown.layout.label}.")
    gpu_gib = record.assumptions.gpu_gib
    if isinstance(shown, TrainingCandidate):
        yield tag("div.pair", _training(shown, gpu_gib))
    else:
        yield tag("div.pair", _serving(shown, gpu_gib))


def _link_name(kind: str) -> str:
    return _LINKS.get(kind) or f"Uplink, tier {int(kind.removeprefix('uplink')) + 1}"


def _size(gb: float) -> str:
    return f"{figure(gb)} GB" if gb >= 0.1 else f"{figure(gb * 1000)} MB"


def _mark(share: float | None, of: str, otherwise: str = "busiest") -> Markup:
    if share is None:
        return tag("small", f"◀ {otherwise}")
    if share < worth.BOTTLENECK_SHARE:
        return tag("small", f"◀ {otherwise}, {share:.1%} of {of}")
    return tag("strong.limit", f"◀ bottleneck, {share:.0%} of {of}")


def _step_mark(order: Baseline) -> tuple[str, Markup]:
    if waited := order.bottleneck:
        return waited.kind, _mark(waited.exposed_s / order.step_time_s, "a step", "longest wait")
    return max(order.links, key=lambda load: load.busy_s).kind, _mark(None, "a step")


def _token_mark(loads: Sequence[LinkLoad], tpot_ms: float | None) -> tuple[str, Markup]:
    busiest = max(loads, key=lambda load: load.busy_s)
    return busiest.kind, _mark(busiest.busy_s / MS / tpot_ms if tpot_ms else None, "TPOT")


def _link_bars(
    loads: Mapping[str, Sequence[LinkLoad]], marks: Mapping[str, tuple[str, Markup]], unit_s: float
) -> Markup:
    """`marks` has, for each order, the kind of link that matters most and what to say of it."""
    found = {(order, each.kind): each for order in _COMPARED for each in loads[order]}
    longest_s = max(each.busy_s for each in found.values()) or 1
    unit, groups = "ms" if unit_s == MS else "s", []
    for kind in sorted({kind for _, kind in found}, key=lambda k: (k not in _INSIDE_A_NODE, k)):
        rows = [tag("tr", tag("th.link", _link_name(kind), colspan=3, scope="rowgroup"))]
        for order in _COMPARED:
            if (load := found.get((order, kind))) is None:
                rows.append(_bar(worth.ORDERS[order], 0, "no traffic"))
                continue
            where = "" if kind in _INSIDE_A_NODE else f" on {load.link}"
            amount = [
                f"{figure(load.busy_s / unit_s)} {unit}",
                tag("small", _size(load.gb) + where),
                [marks[order][1]] * (marks[order][0] == kind),
            ]
            rows.append(_bar(worth.ORDERS[order], load.busy_s / longest_s, amount, order))
        groups.append(tag("tbody", rows))
    return tag("table.bars.wide", groups)


def link_load(record: PlanRecord) -> Iterator[Markup]:
    placed = record.placement
    lead = "How long the busiest link of each kind is in use during one {}, as estimates. {}"
    if any(each.links for each in placed.baselines.values()):
        loads = {order: each.links for order, each in placed.baselines.items()}
        marks = {order: _step_mark(each) for order, each in placed.baselines.items() if each.links}
        rule = "The step waits longest for the marked one: compute hides part of the traffic."
        yield tag("p.note", lead.format("step", rule))
        yield _link_bars(loads, marks, 1)
        yield table(worth.baseline_rows(placed), worth.BASELINE_FIGURES)
    elif loads := placed.decode_links:
        tpot_ms = record.chosen.tpot_ms if isinstance(record.chosen, ServingCandidate) else None
        marks = {order: _token_mark(some, tpot_ms) for order, some in loads.items()}
        batch = f"Every replica decodes a batch of {record.assumptions.decode_batch:,}."
        yield tag("p.note", lead.format("decode step", batch))
        yield _link_bars(loads, marks, MS)
    elif record.chosen:
        alone = record.chosen.layout.replica_gpus == 1
        unknown = "No traffic can be estimated without the model's layers and hidden_size."
        yield tag("p", "No rank sends to another." if alone else unknown)
    if remarks := [*worth.wait_remarks(placed), *worth.remarks(record)]:
        yield bullets(remarks)
