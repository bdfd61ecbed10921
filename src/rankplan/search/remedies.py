"""When nothing passes: changes to the job, each planned again, that do pass."""

import math
from collections.abc import Callable, Iterable, Iterator

from msgspec.structs import replace

from rankplan import catalog
from rankplan.plural import counted
from rankplan.search.common import gpu_budget
from rankplan.spec.cluster import Node
from rankplan.spec.hardware import FreeNode
from rankplan.spec.job import Job
from rankplan.spec.layout import Layout
from rankplan.spec.plan import Remedy
from rankplan.spec.value import Value

Select = Callable[[Job], Layout | None]  # plans a job, and gives the layout that passes

MOST_NODES_ADDED = 1024


class Change(Value, frozen=True):
    kind: str
    keys: dict[str, str | int | float]
    advice: str  # an imperative sentence, without its full stop
    job: Job


# One way out, as ever larger changes. The first that passes is the smallest.
Ladder = Iterable[Change]


def with_workload(job: Job, **changes: object) -> Job:
    return replace(job, workload=replace(job.workload, **changes))


def round_up(value: float, digits: int) -> float:
    scale = math.pow(10, digits)
    return math.ceil(round(value * scale, 6)) / scale


def without_pins(job: Job) -> Iterator[Change]:
    """Free one pin; failing that, all of them."""
    pinned = [key for key in job.pins.__struct_fields__ if getattr(job.pins, key) is not None]
    for keys in [[key] for key in pinned] + [pinned] * (len(pinned) > 1):
        names = [f"layout.{key}" for key in keys]
        freed = replace(job, pins=replace(job.pins, **dict.fromkeys(keys)))
        yield Change("pins", dict.fromkeys(names, "unset"), f"Remove {', '.join(names)}", freed)


def larger_gpus(job: Job, needs_gib: Iterable[float]) -> Iterator[Change]:
    """Only the memory changes, so the remedy does not lean on another GPU's speed."""
    hardware = job.hardware
    known = sorted(catalog.gpus().items(), key=lambda item: item[1].gpu.memory_gib)
    for gib in sorted({round_up(need, 1) for need in needs_gib if need > hardware.gpu.memory_gib}):
        names = [name for name, entry in known if entry.gpu.memory_gib >= gib]
        if names:
            changed = replace(
                job, hardware=replace(hardware, gpu=replace(hardware.gpu, memory_gib=gib))
            )
            advice = f"Use GPUs with at least {gib:g} GiB, such as {names[0]}"
            yield Change("hardware", {"cluster.gpu.memory_gib": gib}, advice, changed)


def with_gpus(job: Job, gpus: int) -> Change:
    """The job on `gpus` GPUs, with nodes of unknown position added if too few are free."""
    hardware = job.hardware
    added = max(math.ceil((gpus - hardware.free_gpus) / hardware.gpus_per_node), 0)
    keys: dict[str, str | int | float] = {}
    advice = f"Use {gpus:,} GPUs"
    if job.workload.gpus is not None:
        keys[f"{job.workload.__struct_config__.tag}.gpus"] = gpus
        job = with_workload(job, gpus=gpus)
    if added:
        nodes, all_gpus = hardware.cluster.nodes, tuple(range(hardware.gpus_per_node))
        grown = replace(
            hardware,
            cluster=replace(
                hardware.cluster, nodes=nodes + tuple(Node(f"+{n}") for n in range(added))
            ),
            free=hardware.free + tuple(FreeNode(len(nodes) + n, all_gpus) for n in range(added)),
        )
        job = replace(job, hardware=grown)
        keys["cluster.nodes"] = len(grown.free)
        advice += f" (add {counted(added, 'node')})"
    return Change("hardware", keys, advice, job)


def more_gpus(job: Job, passes: Callable[[Change], bool]) -> Iterator[Change]:
    """Double the nodes until the job passes, then bisect. The result is planned again."""
    per_node = job.hardware.gpus_per_node
    start = gpu_budget(job) // per_node
    if job.pins.tp and job.pins.pp and job.pins.dp:
        return
    fails, step = start, 1
    while not passes(with_gpus(job, (start + step) * per_node)):
        fails, step = start + step, step * 2
        if step > MOST_NODES_ADDED:
            return
    works = start + step
    while works - fails > 1:
        middle = (works + fails) // 2
        fails, works = (
            (fails, middle) if passes(with_gpus(job, middle * per_node)) else (middle, works)
        )
    yield with_gpus(job, works * per_node)


def if_largest_passes(ladder: Ladder, passes: Callable[[Change], bool]) -> Iterator[Change]:
    """A long ladder is not worth climbing when even its last rung falls short."""
    changes = list(ladder)
    if changes and passes(changes[-1]):
        yield from changes


def first_passing(ladders: Iterable[Ladder], select: Select) -> tuple[Remedy, ...]:
    remedies = []
    for ladder in ladders:
        for change in ladder:
            if layout := select(change.job):
                message = f"{change.advice}: {layout.label} then passes."
                remedies.append(
                    Remedy(kind=change.kind, change=change.keys, layout=layout, message=message)
                )
                break
    return tuple(remedies)
