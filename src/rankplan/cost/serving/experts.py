"""Which experts a step touches, and what sending tokens to them takes."""

import numpy as np

from rankplan.cost.collectives import BARE_LINKS, Num, Protocol, pattern_s, rate_on
from rankplan.spec.hardware import Link
from rankplan.spec.layout import Layout
from rankplan.spec.model import Experts
from rankplan.spec.value import Value


class Leg(Value, frozen=True):
    """A part of a token's way to its experts: between nodes, or between the GPUs of a domain."""

    link: Link
    peers: int


def touched_share(experts: Experts, tokens: Num, skew: Num) -> Num:
    """The share of the experts that get a token. Their popularity has a gamma distribution."""
    chosen = experts.per_token / experts.count
    later = np.maximum(tokens - 1, 0) * chosen
    return 1 - (1 - chosen) * (1 + skew * later) ** (-1 / skew)


def most_touched(experts: Experts, ep: int, tokens: Num, skew: Num) -> Num:
    """The experts that the busiest EP rank reads: about the largest of `ep` binomial draws."""
    held, share = experts.count / ep, touched_share(experts, tokens, skew)
    spread = np.sqrt(held * share * (1 - share) * np.log(ep))
    return np.clip(held * share + spread, 1, max(held, 1))


def exchange_s(
    layout: Layout, legs: tuple[Leg, ...], stream_bytes: Num, protocol: Protocol = BARE_LINKS
) -> Num:
    """One layer's exchange of an attention rank's tokens, which its TP ranks share.

    By the engines' default, every rank gathers every token, and the sums are scattered back.
    """
    gathered_bytes, took_s = stream_bytes / (layout.tp * layout.cp), 0
    for leg in reversed(legs):  # what has crossed the network is then passed on inside the node
        gathered_bytes = gathered_bytes * leg.peers
        rate = rate_on(leg.link, leg.peers)
        took_s = took_s + 2 * pattern_s("all_gather", "ring", gathered_bytes, rate, protocol)
    return took_s
