"""From the ranks that a file shows to a placement on the job's cluster."""

from collections import Counter, defaultdict
from collections.abc import Sequence

import numpy as np
from msgspec.structs import replace

from rankplan.hostlist import some_hosts
from rankplan.place.allocation import allocated, of_sole_type
from rankplan.plural import counted
from rankplan.spec.findings import Finding
from rankplan.spec.hardware import Hardware
from rankplan.spec.placement import Placement
from rankplan.verify.ranks.seen import Rank, Seen, some_ranks


def by_host(ranks: Sequence[Rank]) -> dict[str, list[Rank]]:
    hosts: defaultdict[str, list[Rank]] = defaultdict(list)
    for each in ranks:
        hosts[each.host].append(each)
    return dict(hosts)


def named(ranks: Sequence[Rank], hardware: Hardware) -> list[Rank]:
    """In rank order, with the cluster's spelling of each host: NCCL drops the domain."""
    known = {node.name for node in hardware.cluster.nodes}
    stems = Counter(map(_stem, known))
    short = {_stem(name): name for name in known if stems[_stem(name)] == 1}
    return [
        each if each.host in known else replace(each, host=short.get(_stem(each.host), each.host))
        for each in sorted(ranks, key=lambda each: each.rank)
    ]


def _stem(name: str) -> str:
    return name if name.replace(".", "").isdigit() else name.partition(".")[0].lower()


def count_findings(seen: Seen, ranks: Sequence[Rank], world: int) -> list[Finding]:
    found, times = [], Counter(each.rank for each in ranks)
    fix = f"Start ranks 0 to {world - 1:,}, each once."
    if repeated := [rank for rank, count in times.items() if count > 1]:
        line = [each.line for each in ranks if each.rank == repeated[0]][1]
        message = f"Given more than once: {some_ranks(repeated)}."
        found.append(
            Finding(code="ranks_repeated", severity="fault", message=message, line=line, fix=fix)
        )
    if extra := [rank for rank in times if not 0 <= rank < world]:
        message = f"The plan has {counted(world, 'rank')}, and no place for {some_ranks(extra)}."
        found.append(Finding(code="ranks_extra", severity="fault", message=message, fix=fix))
    if missing := [rank for rank in range(world) if rank not in times]:
        found.append(
            Finding(
                code="ranks_missing",
                severity="unknown" if seen.excerpt else "fault",
                message=f"Of the plan's {counted(world, 'rank')}, the file lacks "
                f"{some_ranks(missing)}, so groups and cost are not judged.",
                fix="Join the logs of all nodes in one file." if seen.excerpt else fix,
            )
        )
    return found


def node_gpus(hardware: Hardware) -> list[int]:
    return sorted(gpu for island in hardware.islands for gpu in island)


def crowding(ranks: Sequence[Rank], hardware: Hardware) -> list[Finding]:
    """The first host whose ranks cannot each have a GPU."""
    usable = node_gpus(hardware)
    for host, on in by_host(ranks).items():
        gpus = [each.gpu for each in on if each.gpu is not None]
        if len(on) > len(usable):
            problem = f"has {len(on):,} ranks and {counted(len(usable), 'GPU')}"
        elif strange := sorted(set(gpus) - set(usable)):
            problem = f"has a rank on GPU {strange[0]}, which the job does not have"
        elif len(set(gpus)) < len(gpus):
            problem = f"has several ranks on GPU {Counter(gpus).most_common(1)[0][0]}"
        else:
            continue
        finding = Finding(
            code="gpu_conflict",
            severity="fault",
            message=f"{host} {problem}.",
            line=on[-1].line,
            fix="Give each rank one of the job's GPUs to itself.",
        )
        return [finding]
    return []


def with_hosts(
    hardware: Hardware, plan: Placement, names: Sequence[str]
) -> tuple[Hardware, list[Finding]]:
    """The hardware with only these hosts free, and what is doubtful about them."""
    nodes = list(hardware.cluster.nodes)
    index = {node.name: at for at, node in enumerate(nodes)}
    free = {each.node: each for each in hardware.free}
    strangers = [name for name in names if name not in index]
    found = []
    if busy := [name for name in names if name in index and index[name] not in free]:
        message = f"The job does not have these hosts as available: {some_hosts(busy)}."
        found.append(Finding(code="host_unavailable", severity="caution", message=message))
    wired = any(node.switches for node in nodes)
    if strangers:
        found.append(_strangers(strangers, wired=wired))
    if not wired and len(strangers) == len(names):  # a preset's nodes stand for any
        for at, name in zip(plan.hosts.tolist(), names, strict=False):
            nodes[at] = replace(nodes[at], name=name)
    cluster = replace(hardware.cluster, nodes=tuple(nodes))
    given = of_sole_type(allocated(hardware, cluster, names))
    return replace(given, free=tuple(free.get(each.node, each) for each in given.free)), found


def _strangers(names: Sequence[str], *, wired: bool) -> Finding:
    return Finding(
        code="unknown_host",
        severity="caution" if wired else "unknown",
        message=f"The job's cluster lacks {counted(len(names), 'host')} ({some_hosts(names)}), "
        "whose place in the network is thus unknown.",
        fix="Check the names." if wired else "Give the job a cluster.fabric that names them.",
    )


def placement_seen(ranks: Sequence[Rank], plan: Placement, hardware: Hardware) -> Placement:
    """Where the file names no GPUs, a host's ranks take the plan's, or else its free ones."""
    index = {node.name: at for at, node in enumerate(hardware.cluster.nodes)}
    free, whole = {each.node: list(each.gpus) for each in hardware.free}, node_gpus(hardware)
    planned, hosts = planned_gpus(plan), by_host(ranks)
    host_of_rank, gpu_of_rank = np.zeros((2, len(ranks)), dtype=np.int64)
    for position, (host, on) in enumerate(hosts.items()):
        shown, own = [each.gpu for each in on if each.gpu is not None], planned.get(index[host], [])
        choices = (shown, own if len(own) == len(on) else [], free[index[host]], whole)
        at = [each.rank for each in on]
        host_of_rank[at] = position
        gpu_of_rank[at] = next(gpus for gpus in choices if len(gpus) >= len(on))[: len(on)]
    nodes = np.array([index[host] for host in hosts], dtype=np.int64)
    return replace(plan, hosts=nodes, host_of_rank=host_of_rank, gpu_of_rank=gpu_of_rank)


def planned_gpus(plan: Placement) -> dict[int, list[int]]:
    """By node, in rank order."""
    gpus: defaultdict[int, list[int]] = defaultdict(list)
    nodes = plan.hosts[plan.host_of_rank].tolist()
    for node, gpu in zip(nodes, plan.gpu_of_rank.tolist(), strict=True):
        gpus[node].append(gpu)
    return dict(gpus)
