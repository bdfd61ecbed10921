"""One kind of node for the job, out of a cluster that may hold several."""

from collections import Counter
from collections.abc import Sequence

from rankplan.catalog import find_gpu
from rankplan.errors import InputError
from rankplan.readers.hardware.notes import Notes, counted, some_names
from rankplan.spec.cluster import Cluster, NodeType


def main_type(cluster: Cluster, free: Sequence[int], gpu_name: str | None) -> NodeType | None:
    """The kind of node with the most free GPUs, among those with the wanted GPU if any have it."""
    if not cluster.node_types:
        return None
    counts = Counter(cluster.nodes[at].type for at in free)
    present = [
        (cluster.node_types[index], counts[index])
        for index in range(len(cluster.node_types))
        if counts[index] and cluster.node_types[index].gpus
    ]
    wanted = [pair for pair in present if not _differ(pair[0].gpu, gpu_name)] or present
    return max(wanted, key=lambda pair: len(pair[0].gpus) * pair[1])[0] if wanted else None


def keep_alike(
    cluster: Cluster, free: Sequence[int], main: NodeType | None, gpus_per_node: int
) -> tuple[Sequence[int], Notes]:
    """The free nodes without those that have another GPU than `main`, or too few."""
    product = main.gpu if main else None
    unlike = {
        index
        for index, kind in enumerate(cluster.node_types)
        if len(kind.gpus) < gpus_per_node or _differ(kind.gpu, product)
    }
    dropped = [at for at in free if cluster.nodes[at].type in unlike] if unlike else []
    if not dropped:
        return free, ()
    names = some_names([cluster.nodes[at].name for at in dropped])
    if len(dropped) == len(free):
        raise InputError(
            f"no free node has {counted(gpus_per_node, 'GPU')} ({names})",
            place="cluster.available",
            remedy="Choose nodes that have GPUs.",
        )
    warning = (
        f"Left out {counted(len(dropped), 'node')} with another GPU or fewer than "
        f"{gpus_per_node}: {names}. Choose with cluster.gpu, gpus_per_node or available."
    )
    return [at for at in free if cluster.nodes[at].type not in unlike], (warning,)


def product_mismatch(main: NodeType | None, gpu_name: str) -> Notes:
    if main and main.gpu and find_gpu(main.gpu) and _differ(main.gpu, gpu_name):
        return (f"The cluster's files say {main.gpu}, but the plan is for {gpu_name}.",)
    return ()


def _differ(one: str | None, other: str | None) -> bool:
    """Whether two names surely mean different GPUs. A missing name may mean any."""
    if not one or not other:
        return False
    return (find_gpu(one) or one) != (find_gpu(other) or other)
