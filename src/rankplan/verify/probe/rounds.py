"""Which hosts exchange with which. In a round, no host is in two pairs."""

import random
from collections.abc import Sequence

from rankplan.verify.probe.trials import Leaves, Pair

MOST_ROUNDS = 32


def neighbours(hosts: Sequence[str]) -> list[Pair]:
    return list(zip(hosts[::2], hosts[1::2], strict=False))


def pair_rounds(hosts: Sequence[str], seed: int) -> list[list[Pair]]:
    """Every pair once where MOST_ROUNDS allow that, and a sample of the pairs otherwise."""
    chance = random.Random(seed)
    if len(hosts) > MOST_ROUNDS:
        near = [neighbours(hosts), neighbours([*hosts[1:], hosts[0]])]
        return near + [_sampled(hosts, chance) for _ in range(MOST_ROUNDS - len(near))]
    # The circle method: one seat stays, and the others turn.
    seats: list[str | None] = [*chance.sample(hosts, len(hosts)), *[None] * (len(hosts) % 2)]
    rounds = []
    for _ in seats[1:]:
        facing = zip(seats[: len(seats) // 2], reversed(seats), strict=False)
        rounds.append([(a, b) for a, b in facing if a is not None and b is not None])
        seats.insert(1, seats.pop())
    return [each for each in rounds if each]


def _sampled(hosts: Sequence[str], chance: random.Random) -> list[Pair]:
    """Hosts with near names often share a leaf. Some meet, while the rest load the uplinks."""
    near = set(chance.sample(range(len(hosts)), len(hosts) // 3))
    far = [host for at, host in enumerate(hosts) if at not in near]
    chance.shuffle(far)
    return neighbours([hosts[at] for at in sorted(near)] + far)


def within(leaves: Leaves) -> list[Pair]:
    return [pair for leaf in leaves for pair in neighbours(leaf)]


def across(leaves: Leaves) -> list[Pair]:
    """As many pairs as possible whose hosts are under different leaves."""
    largest_first = sorted(leaves, key=len, reverse=True)
    hosts = [host for leaf in largest_first for host in leaf]
    apart = max(len(largest_first[0]), (len(hosts) + 1) // 2)
    return list(zip(hosts, hosts[apart:], strict=False))
