"""The pair tests: which hosts and links are slow, and which hosts share a leaf."""

from collections.abc import Sequence

from rankplan.spec.probe import InferredLeaves, Slow
from rankplan.spec.value import Value
from rankplan.verify.probe import leaves, rounds, slow
from rankplan.verify.probe.trials import Bench, Leaves, Pair

ENOUGH_S = 0.05
FEWEST_FOR_LEAVES = 4
MOST_PASSES = 4


class Found(Value, frozen=True, kw_only=True):
    slow: tuple[Slow, ...] = ()
    leaves: InferredLeaves | None = None
    warnings: tuple[str, ...] = ()


def run_pairs(bench: Bench, known: Leaves) -> Found:
    hosts = list(bench.ranks_of)
    if len(hosts) < 2:
        return Found()
    first = bench.sends(rounds.neighbours(hosts), bench.max_bytes)
    size = bench.grown(first, ENOUGH_S)[0].bytes
    rates = _sweep(bench, hosts, size, seed=0)
    suspects = slow.suspect_hosts(rates)
    if suspects:
        bench.say("timing slow hosts alone")
    named = slow.slow_hosts(bench, rates, size)
    bad = [each.hosts[0] for each in named]
    sound = [host for host in hosts if host not in bad]
    rates = {pair: rate for pair, rate in rates.items() if not set(pair).intersection(bad)}
    inferred = None
    if not known and len(sound) >= FEWEST_FOR_LEAVES:
        inferred = _search(bench, sound, rates, size)
        if inferred.groups:
            inferred = leaves.with_slow_hosts(bench, inferred, bad, size)
    named += slow.slow_links(bench, rates, inferred.groups if inferred else known, size)
    warnings = []
    if left := suspects[slow.MOST_SUSPECTS :]:
        warnings.append(f"Slow under load, but not timed alone: {', '.join(left)}.")
    return Found(slow=tuple(named), leaves=inferred, warnings=tuple(warnings))


def _sweep(bench: Bench, hosts: Sequence[str], size_bytes: int, seed: int) -> dict[Pair, float]:
    rates: dict[Pair, float] = {}
    planned = rounds.pair_rounds(hosts, seed)
    for at, pairs in enumerate(planned, start=1):
        bench.say(f"pairs of hosts: pass {seed + 1}, round {at} of {len(planned)}")
        ordered = [(min(pair), max(pair)) for pair in pairs]
        for pair, rate in bench.pair_rates(ordered, size_bytes).items():
            rates[pair] = max(rates.get(pair, 0), rate)
    return rates


def _search(
    bench: Bench, hosts: Sequence[str], rates: dict[Pair, float], size_bytes: int
) -> InferredLeaves:
    """A wide uplink fills in few rounds, so other pairings follow while there is doubt."""
    sweeps, most = [rates], min(max(2 * rounds.MOST_ROUNDS // len(hosts), 2), MOST_PASSES)
    while True:
        found = leaves.infer_leaves(bench, leaves.votes_of(hosts, sweeps), size_bytes)
        if found.confidence == "high" or len(sweeps) == most:
            return found
        sweeps.append(_sweep(bench, hosts, size_bytes, seed=len(sweeps)))
