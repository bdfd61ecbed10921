"""The cluster as Kueue sees it: nested levels, each named by a node label."""

import re
from collections.abc import Iterable, Sequence

from rankplan.spec.cluster import Cluster, Node
from rankplan.spec.value import Value

NO_FABRIC = (
    "No fabric is known, so the manifest has no topology annotations and Kubernetes may put its "
    "pods anywhere. Give the output of `kubectl get nodes -o json` as the cluster."
)

_OWN = "rankplan/"  # the labels that `discover --emit kueue` puts on nodes
_AS_WRITTEN = r"(?!.*[0-9]{19}$)(?:[A-Za-z0-9][-A-Za-z0-9_.]{0,61})?[A-Za-z0-9]"


class Levels(Value, frozen=True):
    """Levels are numbered from the coarsest, as in a Kueue Topology."""

    keys: tuple[str, ...]
    paths: dict[str, tuple[str, ...]]  # a node's domain at each level; Kueue skips other nodes
    leaf: int | None
    nvlink: int | None

    def holding(self, groups: Iterable[Sequence[str]], among: Iterable[int | None]) -> int | None:
        """The finest of these levels at which every group of nodes lies in one domain."""
        found = [{self.paths.get(name) for name in group} for group in groups]
        for level in sorted({each for each in among if each is not None}, reverse=True):
            domains = ({path and path[: level + 1] for path in paths} for paths in found)
            if all(len(each) == 1 and None not in each for each in domains):
                return level
        return None

    def selector(self, name: str, level: int) -> dict[str, str] | None:
        """The labels of a node's domain. None where discovery had to respell a name."""
        # A value that names two switches was read with its whole path before it.
        labels = {
            key: value if key.startswith(_OWN) else value.rpartition("/")[2]
            for key, value in zip(self.keys[: level + 1], self.paths[name], strict=False)
        }
        return labels if all(re.fullmatch(_AS_WRITTEN, each) for each in labels.values()) else None


def levels_of(cluster: Cluster) -> Levels:
    nodes = [node for node in cluster.nodes if node.switches]
    nodes = nodes or [node for node in cluster.nodes if node.nvlink_domain is not None]
    depth = max((len(node.switches) for node in nodes), default=0)
    keys = list(reversed(cluster.switch_labels)) if depth else []
    if keys:
        paths = {node.name: node.switches[::-1] for node in nodes}
    else:
        keys, paths = _own_tiers(nodes) if depth else ([], {node.name: () for node in nodes})
    paths = {name: path for name, path in paths.items() if len(path) == len(keys)}
    leaf_key, nvlink_key = (keys[-1] if keys else None), None
    if nodes and all(node.nvlink_domain is not None for node in nodes):
        nvlink_key = cluster.nvlink_domain_label or f"{_OWN}nvlink-domain"
        if nvlink_key not in keys:
            domain_of = {node.name: node.nvlink_domain or "" for node in nodes}
            at = _tiers_around_domains(paths, domain_of, len(keys))
            keys.insert(at, nvlink_key)
            paths = {
                name: (*path[:at], domain_of[name], *path[at:]) for name, path in paths.items()
            }
    leaf, nvlink = (keys.index(key) if key else None for key in (leaf_key, nvlink_key))
    return Levels(tuple(keys), paths, leaf, nvlink)


def setup_notes(keys: Iterable[str], *, wants_queue: bool) -> list[str]:
    """What must be in place before a manifest that names these labels has any effect."""
    notes = []
    if any(key.startswith(_OWN) for key in keys):
        notes.append(
            "The manifest names node labels that only `rankplan discover --emit kueue` sets. "
            "Apply its output first."
        )
    if wants_queue:
        notes.append(
            "launch.queue is not set, so Kueue honours the topology annotations only where the "
            "namespace has a default queue."
        )
    return notes


def _own_tiers(nodes: Sequence[Node]) -> tuple[list[str], dict[str, tuple[str, ...]]]:
    """A node on an inner switch has a leaf to itself, and a short path repeats its leaf."""
    inner = {name for path in {node.switches for node in nodes} for name in path[1:]}
    paths = {
        node.name: node.switches[::-1] + ((f"\0{node.name}",) if node.switches[0] in inner else ())
        for node in nodes
    }
    depth = max(map(len, paths.values()))
    keys = [f"{_OWN}switch-tier-{tier}" for tier in range(depth, 0, -1)]
    return keys, {name: path + path[-1:] * (depth - len(path)) for name, path in paths.items()}


def _tiers_around_domains(
    paths: dict[str, tuple[str, ...]], domain_of: dict[str, str], depth: int
) -> int:
    """How many switch tiers, from the top, split no NVLink domain."""
    pairs = {(domain_of[name], path) for name, path in paths.items()}
    domains = len({domain for domain, _ in pairs})
    return sum(
        len({(domain, path[: tier + 1]) for domain, path in pairs}) == domains
        for tier in range(depth)
    )
