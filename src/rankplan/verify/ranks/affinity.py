"""Inside each node: the order of the GPUs, and each rank's cores and NIC."""

import functools
from collections.abc import Sequence

from rankplan.hostlist import parse_cpu_list, some_hosts
from rankplan.spec.cluster import Cluster, GpuSlot, NodeType
from rankplan.spec.findings import Finding, Severity
from rankplan.spec.hardware import Hardware
from rankplan.spec.placement import Placement
from rankplan.verify.ranks.seating import by_host, planned_gpus
from rankplan.verify.ranks.seen import Rank, some_ranks

_Seat = tuple[Rank, GpuSlot, NodeType]

_BIND = "Bind each rank to its own GPU's cores, as the plan's launch files do."
_VERDICTS: dict[str, tuple[Severity, str, str]] = {
    "wrong_socket": ("fault", "On cores away from the GPU", _BIND),
    "cores_unbound": ("caution", "Free to run on cores away from the GPU", _BIND),
    "wrong_nic": (
        "fault",
        "On no NIC near the GPU",
        "Give every rank the node's whole list in NCCL_IB_HCA, and let NCCL choose.",
    ),
}


def may_use_nvls(hardware: Hardware) -> bool:
    """NCCL's NVLS needs an NVSwitch, and more than two GPUs on it."""
    return hardware.island_gpus > 2 and not hardware.full_mesh


def gpu_order(ranks: Sequence[Rank], plan: Placement, hardware: Hardware) -> list[Finding]:
    cluster, switched = hardware.cluster, may_use_nvls(hardware)
    planned = {cluster.nodes[node].name: gpus for node, gpus in planned_gpus(plan).items()}
    hosts = by_host(ranks)
    shown = {host: [each.gpu for each in on if each.gpu is not None] for host, on in hosts.items()}
    odd = [host for host, gpus in shown.items() if gpus not in (sorted(gpus), planned.get(host))]
    if not odd:
        return []
    harm = "Bindings by local rank then miss their GPU."
    if switched:
        harm = "With NVLS, some NCCL releases then gather in the wrong order (NVIDIA/nccl#1906)."
    finding = Finding(
        code="gpu_order_permuted",
        severity="fault" if switched else "caution",
        message=f"Ranks take the GPUs out of order on {some_hosts(odd)}: "
        f"{','.join(map(str, shown[odd[0]]))} on {odd[0]}. {harm}",
        line=hosts[odd[0]][0].line,
        fix="Set CUDA_DEVICE_ORDER=PCI_BUS_ID, and keep CUDA_VISIBLE_DEVICES ascending.",
    )
    return [finding]


def _seats(ranks: Sequence[Rank], cluster: Cluster) -> list[_Seat]:
    kinds = {n.name: cluster.node_types[n.type] for n in cluster.nodes if n.type is not None}
    return [
        (each, slot, kind)
        for each in ranks
        if (kind := kinds.get(each.host))
        for slot in kind.gpus
        if slot.index == each.gpu
    ]


def bindings(ranks: Sequence[Rank], cluster: Cluster) -> list[Finding]:
    cores = functools.cache(lambda text: frozenset(parse_cpu_list(text or "")))
    wrong: dict[str, list[tuple[Rank, str]]] = {}
    judged = {"cores": 0, "NICs": 0}
    for each, slot, kind in _seats(ranks, cluster):
        if each.cpus and slot.cpus:
            judged["cores"] += 1
            own, near = cores(each.cpus), cores(slot.cpus)
            others = (cores(other.cpus) - near for other in kind.gpus)
            if own.isdisjoint(near) or any(own & far for far in others):
                code = "wrong_socket" if own.isdisjoint(near) else "cores_unbound"
                words = f"has cores {each.cpus}, and GPU {slot.index} is near {slot.cpus}"
                wrong.setdefault(code, []).append((each, words))
        if slot.nearest_nics and set(each.nics) & set(kind.nics or ()):
            judged["NICs"] += 1
            if set(each.nics).isdisjoint(slot.nearest_nics):
                near_nics = ", ".join(slot.nearest_nics)
                words = f"uses {', '.join(each.nics)}, and GPU {slot.index} is near {near_nics}"
                wrong.setdefault("wrong_nic", []).append((each, words))
    found = [_finding(code, cases) for code, cases in wrong.items()]
    if unjudged := [what for what, count in judged.items() if not count]:
        found.append(_unjudged(" and ".join(unjudged), described=bool(cluster.node_types)))
    return found


def _finding(code: str, cases: list[tuple[Rank, str]]) -> Finding:
    (severity, title, fix), (first, words) = _VERDICTS[code], cases[0]
    ranks = some_ranks([each.rank for each, _ in cases])
    message = f"{title}: {ranks}. Rank {first.rank} on {first.host} {words}."
    return Finding(code=code, severity=severity, message=message, line=first.line, fix=fix)


def _unjudged(what: str, *, described: bool) -> Finding:
    why, fix = "the job does not describe the inside of a node", "Add cluster.node to the job."
    if described:
        why, fix = "the file or cluster.node lacks them", "Check the output of `rankplan probe`."
    message = f"Whether ranks have the {what} near their GPUs is unknown: {why}."
    return Finding(code="affinity_unknown", severity="unknown", message=message, fix=fix)
