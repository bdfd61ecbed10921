"""Slow hosts and links. Each is timed again on a quiet network before it is named."""

from collections.abc import Mapping, Sequence
from statistics import median

from rankplan.spec.probe import Slow
from rankplan.units import GB
from rankplan.verify.probe.trials import SLOW_SHARE, Bench, Leaves, Pair, leaf_numbers

Rates = Mapping[Pair, float]  # bytes a second

MOST_SUSPECTS = 8  # each takes rounds of its own
PARTNERS = 3


def best_rates(rates: Rates) -> dict[str, float]:
    """A shared uplink slows some of a host's pairs; a fault in the host slows them all."""
    best: dict[str, float] = {}
    for pair, rate in rates.items():
        for host in pair:
            best[host] = max(best.get(host, 0), rate)
    return best


def usual_rate(rates: Rates) -> float:
    return median(best_rates(rates).values())


def suspect_hosts(rates: Rates) -> list[str]:
    """The slowest first."""
    best, limit = best_rates(rates), SLOW_SHARE * usual_rate(rates)
    return sorted((host for host in best if best[host] < limit), key=best.__getitem__)


def slow_hosts(bench: Bench, rates: Rates, size_bytes: int) -> list[Slow]:
    suspects, usual, found = suspect_hosts(rates), usual_rate(rates), []
    for host in suspects[:MOST_SUSPECTS]:
        met = sorted((pair for pair in rates if host in pair), key=lambda pair: -rates[pair])
        sound = [pair for pair in met if len(set(pair).intersection(suspects)) == 1]
        best = max(rates[pair] for pair in met)
        for pair in (sound or met)[:PARTNERS]:
            if best < SLOW_SHARE * usual:
                best = max(best, bench.pair_rates([pair], size_bytes)[pair])
        if best < SLOW_SHARE * usual:
            found.append(Slow(hosts=(host,), bandwidth_gb_s=best / GB, usual_gb_s=usual / GB))
    return found


def slow_links(bench: Bench, rates: Rates, leaves: Leaves, size_bytes: int) -> list[Slow]:
    """Of sound hosts. A pair that crosses leaves is compared only with others that do."""
    leaf_of = leaf_numbers(leaves)
    crosses = {pair: leaf_of.get(pair[0]) != leaf_of.get(pair[1]) for pair in rates}
    usual = {
        kind: median(rate for pair, rate in rates.items() if crosses[pair] == kind)
        for kind in set(crosses.values())
    }
    found = []
    for pair in sorted(rates, key=lambda pair: rates[pair] / usual[crosses[pair]])[:MOST_SUSPECTS]:
        best, expected = rates[pair], usual[crosses[pair]]
        for _ in range(2):
            if best < SLOW_SHARE * expected:
                best = max(best, bench.pair_rates([pair], size_bytes)[pair])
        if best < SLOW_SHARE * expected:
            found.append(Slow(hosts=pair, bandwidth_gb_s=best / GB, usual_gb_s=expected / GB))
    return found


def slow_inside(hosts: Sequence[str], gb_s: Sequence[float]) -> list[Slow]:
    """Hosts whose own GPUs reach each other slowly. Of two, neither is the usual one."""
    usual = median(gb_s)
    return [
        Slow(hosts=(host,), bandwidth_gb_s=rate, usual_gb_s=usual)
        for host, rate in zip(hosts, gb_s, strict=True)
        if len(hosts) > 2 and rate < SLOW_SHARE * usual
    ]
