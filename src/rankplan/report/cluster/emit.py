"""A cluster's hierarchy in the words of a scheduler."""

import json
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence

from rankplan.errors import InputError
from rankplan.hostlist import compress
from rankplan.report.cluster.hierarchy import Branch, hierarchy, tiers
from rankplan.spec.cluster import Cluster, Node

MAX_SWITCHES = 32_768  # Slurm numbers switches in 16 bits, and we read back no more
MAX_KUEUE_LEVELS = 16

_NAME_LENGTH = 63  # of a Kubernetes label value
# Readers of topology.conf take these for "position unknown".
_RESERVED = frozenset({"none", "unknown", "no-topology"})
_HOSTNAME_LABEL = "kubernetes.io/hostname"
_DNS_NAME = r"[a-z0-9](?:[-a-z0-9]*[a-z0-9])?(?:\.[a-z0-9](?:[-a-z0-9]*[a-z0-9])?)*"
_LABEL_KEY = rf"(?:{_DNS_NAME}/)?(?:[A-Za-z0-9][-A-Za-z0-9_.]{{0,61}})?[A-Za-z0-9]"

_KUEUE = """\
apiVersion: "kueue.x-k8s.io/v1beta2"
kind: "Topology"
metadata:
  name: "rankplan"
spec:
  levels:
{levels}---
apiVersion: "kueue.x-k8s.io/v1beta2"
kind: "ResourceFlavor"
metadata:
  name: "rankplan"
spec:
  topologyName: "rankplan"
  # Kueue needs a selector, and leaves out nodes that lack a level's label.
  # Narrow this one to your GPU pool.
  nodeLabels:
    "kubernetes.io/os": "linux"
"""


def topology_conf(cluster: Cluster) -> str:
    """A tree for Slurm. A node whose leaf is unknown gets a leaf to itself."""
    top = hierarchy(cluster)
    if not top.children:
        raise _no_hierarchy(cluster, "topology.conf")
    switches = [branch for tier in reversed(tiers(top)) for branch in tier]
    # Slurm lets a switch hold nodes or switches, never both.
    lone = [name for branch in (*switches, top) if branch.children for name in branch.nodes]
    if len(switches) + len(lone) > MAX_SWITCHES:
        raise InputError(
            f"the tree would need more than {MAX_SWITCHES:,} switches, counting one for each of "
            f"the {len(lone):,} nodes whose leaf is unknown",
            place="--emit topology.conf",
            remedy="Add a file that places those nodes, or give a part of the cluster.",
        )
    names = _safe_names([*(branch.name for branch in switches), *map(_own_leaf, lone)])
    lines = list(_conf_remarks(cluster, top, bool(lone)))
    lines += [f"SwitchName={names[_own_leaf(node)]} Nodes={node}" for node in lone]
    for branch in switches:
        below = (
            [names[name] for name in (*branch.children, *map(_own_leaf, branch.nodes))]
            if branch.children
            else []
        )
        held = f"Switches={compress(below)}" if below else f"Nodes={compress(branch.nodes)}"
        lines.append(f"SwitchName={names[branch.name]} {held}")
    return "\n".join(lines) + "\n"


def kueue(cluster: Cluster) -> str:
    """A Topology and a ResourceFlavor; and the nodes' labels, unless Kubernetes has them."""
    nodes = [node for node in cluster.nodes if node.switches]
    nodes = nodes or [node for node in cluster.nodes if node.nvlink_domain is not None]
    if not nodes:
        raise _no_hierarchy(cluster, "kueue")
    if cluster.switch_labels:
        keys = list(reversed(cluster.switch_labels))
        levels: dict[str, list[str]] = {}
    else:
        levels = _own_levels(nodes)
        keys = list(levels)
    domains = [node.nvlink_domain for node in nodes if node.nvlink_domain is not None]
    # Kueue leaves out a node that lacks a level, so a level must hold for all.
    if len(domains) == len(nodes):
        key = cluster.nvlink_domain_label or "rankplan/nvlink-domain"
        keys.insert(max(len(keys) - _tiers_inside_domains(nodes), 0), key)
        if not cluster.nvlink_domain_label:
            levels[key] = domains
    keys = _checked_keys(keys)
    text = _KUEUE.format(levels="".join(f"    - nodeLabel: {json.dumps(key)}\n" for key in keys))
    if not levels:
        return text
    return (
        "# Apply with `kubectl apply --server-side`, which adds only these labels to each node.\n"
        "# Check the names against `kubectl get nodes` first: an unknown name makes a new Node.\n"
        + text
        + "".join(_node_documents(nodes, levels))
    )


def _no_hierarchy(cluster: Cluster, form: str) -> InputError:
    cause = "no node is on a known switch" if cluster.nodes else "the input names no node"
    return InputError(
        f"there is no hierarchy to write, as {cause}",
        place=f"--emit {form}",
        remedy="Add a file that shows the switches, such as the output of ibnetdiscover, or name "
        "your Kubernetes labels with --label.",
    )


def _conf_remarks(cluster: Cluster, top: Branch, has_lone: bool) -> Iterator[str]:
    yield "# Written by rankplan discover, for TopologyPlugin=topology/tree."
    if has_lone:
        yield "# A node whose leaf is unknown has a leaf to itself, named lone-NODE."
    if len(top.children) + len(top.nodes) > 1:
        yield "# No known switch joins all nodes. For a job to span the parts, add a switch"
        yield "# above them or set TopologyParam=TopoOptional."
    if any(node.nvlink_domain is not None for node in cluster.nodes):
        yield "# NVLink domains are left out: a tree has no place for them."


def _own_leaf(node: str) -> str:
    return f"lone\0{node}"  # text files hold no NUL, so no real switch has this name


def _safe_names(names: Iterable[str]) -> dict[str, str]:
    """Distinct names fit for a hostlist and a label value. A name that is fit already stays."""
    stems = {name: _stem(name) for name in names}
    safe = {name: name for name, stem in stems.items() if name == stem}
    taken = set(safe)
    tries: Counter[str] = Counter()
    for name, stem in stems.items():
        if name not in safe:
            free = stem
            while free in taken:
                tries[stem] += 1
                suffix = f"-{tries[stem] + 1}"
                free = stem[: _NAME_LENGTH - len(suffix)] + suffix
            taken.add(free)
            safe[name] = free
    return safe


def _stem(name: str) -> str:
    # The end of a long name is what tells it from its siblings.
    stem = re.sub(r"[^A-Za-z0-9_.-]+", "-", name)[-_NAME_LENGTH:].strip("-_.") or "switch"
    # Slurm reads a name's last digits as one 64-bit number.
    if stem.lower() in _RESERVED or re.search(r"[0-9]{19}$", stem):
        return stem[: _NAME_LENGTH - 3] + "-sw"
    return stem


def _own_levels(nodes: Sequence[Node]) -> dict[str, list[str]]:
    """Each node's value by label, outermost first. A short path repeats its leaf."""
    inner = {name for path in {node.switches for node in nodes} for name in path[1:]}
    paths = [
        (_own_leaf(node.name), *node.switches)
        if node.switches and node.switches[0] in inner
        else node.switches
        for node in nodes
    ]
    depth = max(map(len, paths))
    return {
        f"rankplan/switch-tier-{depth - level}": [
            path[max(len(path) - 1 - level, 0)] for path in paths
        ]
        for level in range(depth)
    }


def _tiers_inside_domains(nodes: Sequence[Node]) -> int:
    """How many switch tiers, from the leaf up, split some NVLink domain."""
    pairs = {(node.nvlink_domain, node.switches) for node in nodes}
    domains = len({domain for domain, _ in pairs})
    depth = max(len(path) for _, path in pairs)
    return sum(
        len({(domain, path[::-1][: level + 1]) for domain, path in pairs}) > domains
        for level in range(depth)
    )


def _checked_keys(keys: Sequence[str]) -> list[str]:
    keys = [*dict.fromkeys(key for key in keys if key != _HOSTNAME_LABEL), _HOSTNAME_LABEL]
    for key in keys:
        if len(key) > 316 or not re.fullmatch(_LABEL_KEY, key):
            raise InputError(
                f"{key[:80]!r} is not a Kubernetes label key",
                place="--emit kueue",
                remedy="Correct it, as in example.com/rack.",
            )
    if len(keys) > MAX_KUEUE_LEVELS:
        raise InputError(
            f"the hierarchy has {len(keys)} levels, and Kueue takes {MAX_KUEUE_LEVELS}",
            place="--emit kueue",
            remedy="Leave out the outer tiers.",
        )
    return keys


def _node_documents(nodes: Sequence[Node], levels: Mapping[str, Sequence[str]]) -> Iterator[str]:
    values = {key: _safe_names(dict.fromkeys(column)) for key, column in levels.items()}
    seen = set()
    for at, node in enumerate(nodes):
        name = node.name.lower()  # as the kubelet registers a host
        if name in seen or not re.fullmatch(_DNS_NAME, name):
            raise InputError(
                f"{node.name!r} cannot be the name of a Kubernetes node",
                place="--emit kueue",
                remedy="Save the cluster with --out, and give its nodes the names that "
                "`kubectl get nodes` shows.",
            )
        seen.add(name)
        yield f'---\napiVersion: "v1"\nkind: "Node"\nmetadata:\n  name: "{name}"\n  labels:\n'
        yield from (f'    "{key}": "{values[key][column[at]]}"\n' for key, column in levels.items())
