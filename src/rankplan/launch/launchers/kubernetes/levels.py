"""The levels of a cluster's node labels that a manifest can ask Kueue for."""

import re
from collections.abc import Iterable, Sequence

from msgspec.structs import astuple

from rankplan.spec.cluster import Cluster
from rankplan.spec.node_labels import OWN_PREFIX, NodeLabels, node_labels

NO_FABRIC = (
    "No fabric is known, so the manifest has no topology annotations and Kubernetes may put its "
    "pods anywhere. Give the output of `kubectl get nodes -o json` as the cluster."
)

_AS_WRITTEN = r"(?!.*[0-9]{19}$)(?:[A-Za-z0-9][-A-Za-z0-9_.]{0,61})?[A-Za-z0-9]"


class Levels(NodeLabels, frozen=True):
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
            key: value if key.startswith(OWN_PREFIX) else value.rpartition("/")[2]
            for key, value in zip(self.keys[: level + 1], self.paths[name], strict=False)
        }
        return labels if all(re.fullmatch(_AS_WRITTEN, each) for each in labels.values()) else None


def levels_of(cluster: Cluster) -> Levels:
    return Levels(*astuple(node_labels(cluster)))


def setup_notes(keys: Iterable[str], *, wants_queue: bool) -> list[str]:
    """What must be in place before a manifest that names these labels has any effect."""
    notes = []
    if any(key.startswith(OWN_PREFIX) for key in keys):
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
