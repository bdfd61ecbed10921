"""Joins what several files say about one cluster."""

from collections.abc import Sequence
from pathlib import PurePath
from typing import TypeVar

from msgspec.structs import replace

from rankplan.errors import InputError
from rankplan.hostlist import MAX_NAMES
from rankplan.spec.cluster import Cluster, Node, NodeType

T = TypeVar("T")


def merge(parts: Sequence[tuple[str, Cluster]]) -> Cluster:
    """One cluster from (file, cluster) pairs. Files may add to each other, but not disagree."""
    types: dict[NodeType, int] = {}
    nodes: dict[str, Node] = {}
    warnings: list[str] = []
    for file, part in parts:
        numbers = [types.setdefault(kind, len(types)) for kind in part.node_types]
        for node in part.nodes:
            if node.type is not None and numbers[node.type] != node.type:
                node = replace(node, type=numbers[node.type])
            known = nodes.get(node.name)
            nodes[node.name] = node if known is None else _join(known, node, file)
        if len(nodes) > MAX_NAMES:
            raise InputError(
                f"the files hold more than {MAX_NAMES:,} nodes",
                file=file,
                remedy="Give only the files of the cluster to plan on.",
            )
        # Only the file's name: warnings reach the plan, which must not depend on its folder.
        origin = f"{PurePath(file).name}: " if len(parts) > 1 else ""
        warnings += [origin + warning for warning in part.warnings]
    if len(parts) > 1:
        _check_nesting(parts)
    joined = tuple(nodes.values())
    # A file that describes a node's inside without naming the node speaks for every node.
    if any(part.node_types and not part.nodes for _, part in parts):
        if len(types) == 1:
            joined = tuple(replace(node, type=0) for node in joined)
        elif any(node.type is None for node in joined):
            warnings.append(
                f"The files describe {len(types)} kinds of node but not which node is of which "
                "kind, so those nodes have no type."
            )
    return Cluster(nodes=joined, node_types=tuple(types), warnings=tuple(dict.fromkeys(warnings)))


def _join(known: Node, new: Node, file: str) -> Node:
    def agreed(what: str, earlier: T | None, later: T | None) -> T | None:
        if earlier is not None and later is not None and earlier != later:
            raise InputError(
                f"node {new.name} has {what} {later} here but {earlier} in an earlier file",
                file=file,
                remedy="Correct one of the two files, or leave one out.",
            )
        return later if earlier is None else earlier

    agreed("the switches", " > ".join(known.switches) or None, " > ".join(new.switches) or None)
    return replace(
        known,
        type=agreed("node type", known.type, new.type),
        switches=known.switches or new.switches,
        nvlink_domain=agreed("NVLink domain", known.nvlink_domain, new.nvlink_domain),
        available=known.available and new.available,
    )


def _check_nesting(parts: Sequence[tuple[str, Cluster]]) -> None:
    """A name means one switch, so the same switches lie above it in every file."""
    seen: dict[str, tuple[tuple[str, ...], str]] = {}
    for file, part in parts:
        for path in dict.fromkeys(node.switches for node in part.nodes):
            for tier, switch in enumerate(path):
                above = path[tier + 1 :]
                earlier, other = seen.setdefault(switch, (above, file))
                if earlier != above:
                    raise InputError(
                        f"switch {switch} is under {' > '.join(above) or 'no switch'} here "
                        f"but under {' > '.join(earlier) or 'no switch'} in {other}",
                        file=file,
                        remedy="Rename it if these are two switches, or leave one file out.",
                    )
