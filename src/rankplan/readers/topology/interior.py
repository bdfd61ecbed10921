"""What every description of a node's inside works out from its links."""

from collections.abc import Mapping, Sequence
from typing import get_args

from rankplan.spec.cluster import NvlinkKind, PciDistance

MAX_GPUS_PER_NODE = 1024
# No GPU has more NVLink ports, so more links than this to its peers must be shared by a switch.
_MOST_NVLINK_PORTS = 18


def islands(links: Sequence[Sequence[int]]) -> tuple[tuple[int, ...], ...]:
    """The GPUs that reach each other over NVLink, from the count of links between each pair."""
    found: list[tuple[int, ...]] = []
    left = list(range(len(links)))
    while left:
        island = [left.pop(0)]
        for gpu in island:
            island += [peer for peer in left if links[gpu][peer]]
            left = [peer for peer in left if not links[gpu][peer]]
        found.append(tuple(sorted(island)))
    return tuple(found)


def nvlink_kind(links: Sequence[Sequence[int]]) -> NvlinkKind:
    """How the largest island is wired. Behind a switch, every pair shows all of a GPU's links."""
    largest = max(islands(links), key=len)
    if len(largest) <= 2:
        return "pairs" if len(largest) == 2 else "none"
    fewest = min(links[a][b] for a in largest for b in largest if a != b)
    return "switch" if fewest * (len(largest) - 1) > _MOST_NVLINK_PORTS else "mesh"


def nearest(distances: Mapping[str, PciDistance]) -> tuple[tuple[str, ...], PciDistance | None]:
    """Every NIC that ties for nearest, and how far they are."""
    best = min(distances.values(), key=get_args(PciDistance).index, default=None)
    return tuple(nic for nic, distance in distances.items() if distance == best), best
