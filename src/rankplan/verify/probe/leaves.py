"""Finds hidden leaves: under load, a pair is slower if it crosses an uplink."""

import random
from collections import Counter
from collections.abc import Sequence
from statistics import geometric_mean, median

from msgspec.structs import replace

from rankplan.hostlist import natural_key
from rankplan.spec.probe import InferredLeaves
from rankplan.verify.probe import rounds
from rankplan.verify.probe.slow import Rates, usual_rate
from rankplan.verify.probe.trials import SLOW_SHARE, Bench, Leaves, leaf_numbers

Votes = dict[str, dict[str, int]]

# A pair may cross an uplink at full speed in a light round, so a slow pair says more.
TOGETHER, APART = 1, -3
CLEAR_GAP = 1.3
PING_GAP = 3
MOST_PINGS = 16

NO_LEAVES = InferredLeaves(
    groups=(),
    confidence="none",
    basis="No grouping of the hosts explains their rates under load. The network is flat, its "
    "uplinks were never filled, or it has too many leaves to find in the rounds run.",
)


def votes_of(hosts: Sequence[str], sweeps: Sequence[Rates]) -> Votes:
    usual = usual_rate(sweeps[0])
    limit = SLOW_SHARE * usual
    # Where crossing costs much, a pair that is only a little slow was merely disturbed.
    if slower := [rate for rates in sweeps for rate in rates.values() if rate < limit]:
        limit = min(limit, geometric_mean([usual, median(slower)]))
    votes: Votes = {host: {} for host in hosts}
    for rates in sweeps:
        for (a, b), rate in rates.items():
            votes[a][b] = votes[b][a] = votes[a].get(b, 0) + (APART if rate < limit else TOGETHER)
    return votes


def group_hosts(votes: Votes) -> Leaves:
    """Correlation clustering (Bansal, Blum and Chawla, 2004), by local search."""

    def won(label: dict[str, int]) -> int:
        return sum(vote for a in votes for b, vote in votes[a].items() if label[a] == label[b])

    tries = [_settled(votes, random.Random(seed)) for seed in range(max(256 // len(votes), 1))]
    return tuple(map(tuple, _members(max(tries, key=won)).values()))


def _is_clear(groups: Leaves, votes: Votes) -> bool:
    """Every host is drawn to its own group alone, and every two groups are known to be apart."""
    leaf_of, apart = leaf_numbers(groups), set()
    for host, own in leaf_of.items():
        pull: Counter[int] = Counter()
        for other, vote in votes[host].items():
            pull[leaf_of[other]] += vote
        if pull.pop(own, 0) <= 0 or max(pull.values(), default=0) > 0:
            return False
        apart |= {(own, leaf) for leaf, vote in pull.items() if vote < 0}
    return len(apart) == len(groups) * (len(groups) - 1)


def _members(label: dict[str, int]) -> dict[int, list[str]]:
    members: dict[int, list[str]] = {}
    for host, at in label.items():
        members.setdefault(at, []).append(host)
    return members


def _settled(votes: Votes, chance: random.Random) -> dict[str, int]:
    """Moves hosts, and then whole groups, for as long as that wins votes."""
    label = {host: at for at, host in enumerate(votes)}

    def move(hosts: list[str]) -> bool:
        pull: Counter[int] = Counter()
        for host in hosts:
            for other, vote in votes[host].items():
                pull[label[other]] += vote * (other not in hosts)
        best = max(pull, key=pull.__getitem__, default=label[hosts[0]])
        if pull[best] <= pull[label[hosts[0]]]:
            return False
        label.update(dict.fromkeys(hosts, best))
        return True

    while sum(move([host]) for host in chance.sample(list(votes), len(votes))) or any(
        map(move, _members(label).values())
    ):
        pass
    return label


def infer_leaves(bench: Bench, votes: Votes, size: int) -> InferredLeaves:
    """A grouping stands only if it predicts new rounds, which it was not made from."""
    groups = group_hosts(votes)
    if sum(len(each) > 1 for each in groups) < 2:
        return NO_LEAVES
    gaps = []
    for turn in range(2):
        turned = tuple(each[turn:] + each[:turn] for each in groups)
        inside = bench.pair_rates(rounds.within(turned), size)
        outside = bench.pair_rates(rounds.across((groups[0], *turned[1:])), size)
        gaps.append(median(inside.values()) / median(outside.values()))
        if gaps[-1] < CLEAR_GAP:
            return NO_LEAVES
    leaf_of = leaf_numbers(groups)
    agree = [
        (leaf_of[a] == leaf_of[b]) == (vote > 0)
        for a in votes
        for b, vote in votes[a].items()
        if a < b
    ]
    sure = sum(agree) >= 0.85 * len(agree) and _is_clear(groups, votes)
    basis = (
        f"{sum(agree):,} of {len(agree):,} pairs agree. In two further tests, pairs inside these "
        f"groups were at least {min(gaps):.1f} times as fast as pairs across them."
    )
    return InferredLeaves(groups=groups, confidence="high" if sure else "low", basis=basis)


def with_slow_hosts(
    bench: Bench, found: InferredLeaves, slow: Sequence[str], size_bytes: int
) -> InferredLeaves:
    """A slow host's rate hides its leaf, but its small messages queue at a full uplink."""
    groups, unplaced = [list(each) for each in found.groups], []
    for at, host in enumerate(slow):
        affordable = (at + 1) * len(groups) <= MOST_PINGS
        leaf = _nearest(bench, found.groups, host, size_bytes) if affordable else None
        if leaf is None:
            unplaced.append(host)
        else:
            groups[leaf].append(host)
    placed = tuple(tuple(sorted(each, key=natural_key)) for each in groups)
    if not unplaced:
        return replace(found, groups=placed)
    basis = f"{found.basis} Slow hosts whose leaf did not show stand alone: {', '.join(unplaced)}."
    alone = tuple((host,) for host in unplaced)
    return InferredLeaves(groups=placed + alone, confidence="low", basis=basis)


def _nearest(bench: Bench, leaves: Leaves, host: str, size_bytes: int) -> int | None:
    waits_s = []
    for leaf in leaves:
        others = tuple(each[1:] if each is leaf else each for each in leaves)
        load = bench.sends(rounds.across(others), size_bytes)
        after_s = min(bench.measure(load)) / 4
        pings = bench.rails((host, leaf[0]))[:1]
        waits_s.append(bench.measure(replace(load, pings=pings, ping_after_s=after_s))[-1])
    first, second = sorted(waits_s)[:2]
    return waits_s.index(first) if second > PING_GAP * first else None
