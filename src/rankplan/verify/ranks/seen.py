"""Where a file says that ranks run."""

from collections.abc import Sequence

from rankplan.plural import listed
from rankplan.spec.findings import Finding
from rankplan.spec.value import Value

_SHOWN = 6


class Rank(Value, frozen=True, kw_only=True, gc=False):
    """None, and no NICs, are unknown."""

    rank: int
    host: str
    gpu: int | None = None
    cpus: str | None = None
    nics: tuple[str, ...] = ()
    line: int | None = None


class Seen(Value, frozen=True, kw_only=True):
    ranks: Sequence[Rank]
    findings: tuple[Finding, ...] = ()  # what reading it showed
    excerpt: bool = False  # a rank that it lacks may have run all the same
    replicas: int | None = None  # set where it shows serving replicas, one after another


def some_ranks(ranks: Sequence[int]) -> str:
    return f"rank{'s' * (len(ranks) > 1)} {listed(ranks, _SHOWN)}"
