"""Share a node's NICs among its GPUs, each of which may have several that are equally near."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence

from rankplan.spec.cluster import GpuSlot

Ties = Mapping[int, Sequence[str]]  # each GPU's nearest NICs


def ties_of(slots: Iterable[GpuSlot]) -> Ties:
    return {slot.index: slot.nearest_nics for slot in slots if slot.nearest_nics}


def spread_nics(ties: Ties) -> dict[int, str]:
    """A NIC for each GPU, with the most even loads that the ties allow.

    Each GPU in turn moves others along their ties to reach the least used NIC that it can. That
    is optimal: Harvey, Ladner, Lovász and Tamir, "Semi-matchings for bipartite graphs" (2006).
    """
    users: dict[str, list[int]] = {nic: [] for nics in ties.values() for nic in nics}
    nic_of: dict[int, str] = {}
    for gpu in ties:
        wanted_by = _reach([gpu], ties, users, min(map(len, users.values())))
        nic: str | None = min(wanted_by, key=lambda each: len(users[each]))
        while nic is not None:
            mover = wanted_by[nic]
            left = nic_of.get(mover)
            users[nic].append(mover)
            if left is not None:
                users[left].remove(mover)
            nic_of[mover], nic = nic, left
    return nic_of


def crowded_gpus(ties: Ties) -> set[int]:
    """The GPUs that share a NIC in some best assignment."""
    nic_of = spread_nics(ties)
    loads = Counter(nic_of.values())
    users: dict[str, list[int]] = {}
    for gpu, nic in nic_of.items():
        users.setdefault(nic, []).append(gpu)
    sharing = [gpu for gpu, nic in nic_of.items() if loads[nic] > 1]
    return {gpu for nic in _reach(sharing, ties, users, 0) for gpu in users[nic]}


def _reach(
    gpus: Sequence[int], ties: Ties, users: Mapping[str, Sequence[int]], low_enough: int
) -> dict[str, int]:
    """The NICs that a chain of moves reaches, each with the GPU that would move to it."""
    wanted_by: dict[str, int] = {}
    queue = list(gpus)
    for gpu in queue:
        for nic in ties[gpu]:
            if nic not in wanted_by:
                wanted_by[nic] = gpu
                if len(users[nic]) <= low_enough:
                    return wanted_by
                queue += users[nic]
    return wanted_by
