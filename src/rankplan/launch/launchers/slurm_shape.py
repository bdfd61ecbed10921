"""What a plan asks of sbatch: a shape that other nodes can fill too."""

import math
from collections import Counter
from collections.abc import Sequence

from rankplan.hostlist import compress, natural_key, parse_cpu_list
from rankplan.launch.hosts import placement_of
from rankplan.spec.cluster import Node
from rankplan.spec.job import Serving
from rankplan.spec.plan import Outcome


def shares_nodes(outcome: Outcome) -> bool:
    """Whether some planned node has GPUs that are not the job's."""
    hardware, used = outcome.job.hardware, set(outcome.record.placement.hosts)
    return any(
        len(each.gpus) < hardware.gpus_per_node and hardware.cluster.nodes[each.node].name in used
        for each in hardware.free
    )


def shape_options(outcome: Outcome) -> list[str]:
    """Long options without their hyphens."""
    hardware, hosts = outcome.job.hardware, outcome.record.placement.hosts
    options = [f"nodes={len(hosts)}"]
    if shares_nodes(outcome):
        # Slurm takes one count for all nodes, so it is that of the fullest.
        gpus = max(map(len, outcome.bindings))
        options += [f"ntasks-per-node={gpus}", f"gres=gpu:{gpus}"]
        options.append(f"cpus-per-task={_cpus_per_gpu(outcome)}")
    else:
        gpus = hardware.gpus_per_node
        options += [f"ntasks-per-node={gpus}", f"gres=gpu:{gpus}", "exclusive", "mem=0"]
    free = {each.node for each in hardware.free}
    if others := [node.name for at, node in enumerate(hardware.cluster.nodes) if at not in free]:
        options.append(f"exclude={compress(sorted(others, key=natural_key))}")
    return options + (_topology(outcome) if len(hosts) > 1 else [])


def _cpus_per_gpu(outcome: Outcome) -> int:
    lists = {each.cpus for host in outcome.bindings for each in host}
    return min(len(parse_cpu_list(cpus)) if cpus else 1 for cpus in lists)


def _topology(outcome: Outcome) -> list[str]:
    hardware, planned = outcome.job.hardware, set(outcome.record.placement.hosts)
    cluster = hardware.cluster
    used = [node for node in cluster.nodes if node.name in planned]
    if cluster.slurm_blocks or any(node.nvlink_domain for node in used):
        free = [cluster.nodes[each.node] for each in hardware.free]
        return [f"segment={_segment(outcome, free)}"]
    if all(node.switches for node in used):
        return [f"switches={len({node.switches[0] for node in used})}"]
    return []


def _segment(outcome: Outcome, free: Sequence[Node]) -> int:
    """The nodes of the widest group of which the free blocks hold enough whole ones.

    Where they hold too few expert groups, it is the largest equal part of one that they do.
    """
    layout, nodes = placement_of(outcome).layout, len(outcome.record.placement.hosts)
    blocks = Counter(node.nvlink_domain or next(iter(node.switches), node.name) for node in free)
    # A pipeline's ranks need not be adjacent, since the hosts are ordered afterwards.
    groups = [layout.tp, layout.tp * layout.cp, layout.replica_gpus]
    if not isinstance(outcome.job.workload, Serving):  # replicas gain nothing from one block
        groups.append(layout.gpus)
    per_node = max(map(len, outcome.bindings))
    experts, *others = (
        min(math.lcm(gpus, per_node) // per_node, nodes) for gpus in (layout.expert_ranks, *groups)
    )
    sizes = {*others} | {size for size in range(1, experts + 1) if experts % size == 0}
    # Slurm refuses a node count that is no multiple of the segment.
    fitting = [
        size
        for size in sizes
        if nodes % size == 0 and sum(count // size for count in blocks.values()) * size >= nodes
    ]
    return max(fitting, key=lambda size: (size % experts == 0, size))
