"""Gathers hosts that share their rail switches into leaf groups."""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from typing import NamedTuple

Leaves = frozenset[str]


class Group(NamedTuple):
    hosts: Sequence[str]
    leaves: Leaves  # its rails


def leaf_groups(leaves_of: Mapping[str, Leaves]) -> tuple[list[Group], set[str]]:
    """The groups, and the leaves that span several of them and so are rails of none."""
    groups = []
    for hosts in _gather(leaves_of):
        uses = Counter(leaf for host in hosts for leaf in leaves_of[host])
        most = max(uses.values())
        groups.append(Group(hosts, frozenset(leaf for leaf in uses if 2 * uses[leaf] >= most)))
    holders = Counter(leaf for group in groups for leaf in group.leaves)
    # A login host with a cable into each of two groups has no leaf of its own, and no say.
    proper = [group for group in groups if any(holders[leaf] == 1 for leaf in group.leaves)]
    spans = Counter(leaf for group in proper for leaf in group.leaves)
    shared = {leaf for leaf, count in spans.items() if count > 1}
    return [Group(hosts, leaves - shared or leaves) for hosts, leaves in groups], shared


def _gather(leaves_of: Mapping[str, Leaves]) -> list[list[str]]:
    """The commonest ways of being cabled found groups; rarer ones join the group they resemble."""
    alike: defaultdict[Leaves, list[str]] = defaultdict(list)
    for host, leaves in leaves_of.items():
        alike[leaves].append(host)
    ways = Counter(leaf for leaves in alike for leaf in leaves)
    groups: dict[Leaves, list[str]] = {}
    founded_on: defaultdict[str, list[Leaves]] = defaultdict(list)  # at most one for each port
    for leaves in sorted(alike, key=lambda each: (-len(each) * len(alike[each]), sorted(each))):
        lone = len(alike[leaves]) == 1
        overlap = Counter(founder for leaf in sorted(leaves) for founder in founded_on[leaf])
        best = overlap.most_common(2)
        # Leaves that several groups have in common say nothing about which is this host's.
        tied = (
            len(best) == 2 and best[0][1] == best[1][1] and bool(best[0][0] & best[1][0] & leaves)
        )
        if best and not tied and _resembles(leaves, best[0][0], lone, ways):
            groups[best[0][0]] += alike[leaves]
        else:
            groups[leaves] = list(alike[leaves])
            for leaf in leaves:
                founded_on[leaf].append(leaves)
    return list(groups.values())


def _resembles(leaves: Leaves, founder: Leaves, lone: bool, ways: Mapping[str, int]) -> bool:
    common = len(leaves & founder)
    if leaves < founder:  # dead rails, unless these are servers on the storage leaf alone
        return lone or 2 * common >= len(founder)
    if founder < leaves:  # extra cables, unless the founders are such servers
        return lone or (2 * common >= len(leaves) and min(ways[leaf] for leaf in founder) == 2)
    return 3 * common > 2 * min(len(leaves), len(founder))  # a cable in the wrong switch
