"""A Kubernetes manifest as pods, their GPUs and their commands. It judges nothing."""

import functools
import re
from collections.abc import Iterator

from rankplan.spec.value import Value
from rankplan.verify.manifests.containers import Container, container_of
from rankplan.verify.manifests.parts import Part, is_manifest, objects
from rankplan.verify.shell import Unknown, Word

__all__ = ["Container", "Part", "PodSet", "Workload", "is_manifest", "workloads"]

# Their controllers start all the pods that work together.
_WHOLE = ("JobSet", "LeaderWorkerSet", "PyTorchJob", "TrainJob", "MPIJob")
_COPIED = ("Deployment", "StatefulSet", "LeaderWorkerSet")


class PodSet(Value, frozen=True, kw_only=True):
    """The pods of one template."""

    template: Part
    owners: tuple[Part, ...]  # what holds the template, nearest first
    pods: int | None  # in one copy of the workload; None where the manifest does not say
    size_at: Part
    containers: tuple[Container, ...]

    @property
    def gpus(self) -> int | None:
        """Of one pod."""
        return sum(each.gpus or 0 for each in self.containers) or None


class Workload(Value, frozen=True, kw_only=True):
    root: Part
    sets: tuple[PodSet, ...]
    copies: int  # a server's replicas, each of which has all the sets
    whole: bool  # no pod outside it takes part

    @property
    def kind(self) -> str:
        return self.root.at("kind").text

    @property
    def title(self) -> str:
        title = f"{self.kind} {self.root.at('metadata', 'name').text}"
        return re.sub(r"[^\w.-]+", " ", title[:100]).strip()

    @property
    def workers(self) -> list[PodSet]:
        """Without a launcher's pod, which has no GPU."""
        return [each for each in self.sets if each.gpus] or list(self.sets)

    @property
    def pods(self) -> int | None:
        return _total([each.pods for each in self.workers])

    @property
    def gpus(self) -> int | None:
        return _total([each.gpus and each.pods and each.gpus * each.pods for each in self.workers])

    @property
    def containers(self) -> list[Container]:
        return [one for each in self.sets if each.pods != 0 for one in each.containers]


def _total(counts: list[int | None]) -> int | None:
    return None if None in counts or not counts else sum(filter(None, counts))


@functools.lru_cache(maxsize=1)  # each auditor asks, and YAML is slow to parse
def workloads(text: str) -> tuple[Workload, ...]:
    found = [(root, list(_templates(root)) or _loose(root)) for root in objects(text)]
    found = [(root, templates) for root, templates in found if templates]
    return tuple(_workload(root, templates, alone=len(found) == 1) for root, templates in found)


def _workload(root: Part, templates: list[tuple[Part, ...]], *, alone: bool) -> Workload:
    kind, sets = root.at("kind").text, []
    sizes = [_size(kind, template, owners) for template, *owners in templates]
    provided = _provided(root, _total([pods for pods, _ in sizes]))
    for (template, *owners), (pods, size_at) in zip(templates, sizes, strict=True):
        parts = template.at("spec", "containers").children() or [template]
        containers = tuple(container_of(each, provided) for each in parts)
        sets.append(
            PodSet(
                template=template,
                owners=tuple(owners),
                pods=pods,
                size_at=size_at,
                containers=containers,
            )
        )
    copies = _count(root.at("spec", "replicas")) if kind in _COPIED else 1
    whole = kind in _WHOLE or (kind == "Job" and alone)
    return Workload(root=root, sets=tuple(sets), copies=copies or 1, whole=whole)


def _templates(part: Part, owners: tuple[Part, ...] = ()) -> Iterator[tuple[Part, ...]]:
    """Each pod template, followed by what holds it, nearest first."""
    if part.at("spec", "containers").children():
        yield (part, *owners)
    else:
        for child in part.children():
            yield from _templates(child, (part, *owners))


def _loose(part: Part) -> list[tuple[Part, ...]]:
    """What has a container's keys outside any template, as a TrainJob's trainer has."""
    if part.path[-1:] == ("trainer",) or part.at("command").value or part.at("args").value:
        return [(part,)]
    return [each for child in part.children() for each in _loose(child)]


def _count(part: Part) -> int | None:
    return 1 if part.value is None else part.count


def _size(kind: str, template: Part, owners: list[Part]) -> tuple[int | None, Part]:
    """The pods of a template, and where that is written."""
    if kind in ("Pod", "Deployment", "StatefulSet"):
        return 1, template
    if not owners:
        return template.at("numNodes").count, template.at("numNodes")
    if kind == "LeaderWorkerSet":
        size, led = owners[0].at("size"), bool(owners[0].at("leaderTemplate").value)
        pods = _count(size)
        return 1 if template.path[-1] == "leaderTemplate" else pods and pods - led, size
    given = owners[0].at("parallelism")
    given = owners[0].at("replicas") if given.value is None and kind != "JobSet" else given
    jobs = _count(owners[2].at("replicas")) if kind == "JobSet" and len(owners) > 2 else 1
    pods = _count(given) if kind in (*_WHOLE, "Job") else None
    return pods and jobs and pods * jobs, given


def _provided(root: Part, pods: int | None) -> dict[str, Word]:
    """The variables that the controller adds. torchrun takes its defaults from PET_*."""
    kind, spec = root.at("kind").text, root.at("spec")
    if kind == "LeaderWorkerSet" and pods:
        return {"LWS_GROUP_SIZE": str(pods)}
    if kind not in ("PyTorchJob", "TrainJob"):
        return {}
    ranks = spec.at("nprocPerNode").text or spec.at("trainer", "numProcPerNode").text
    ranks = ranks or spec.at("elasticPolicy", "nProcPerNode").text
    fixed = pods and not spec.at("elasticPolicy").value
    # A PyTorchJob's RANK counts pods, but its WORLD_SIZE counts ranks where it is told of them.
    each = spec.at("nprocPerNode").count or 1
    led = spec.at("pytorchReplicaSpecs", "Master").value
    return {
        **({"WORLD_SIZE": str(pods * each)} if pods and fixed and led else {}),
        "PET_NNODES": str(pods) if fixed else Unknown("$PET_NNODES"),
        "PET_NPROC_PER_NODE": ranks or "auto",
        "PET_NODE_RANK": Unknown("$PET_NODE_RANK"),
    }
