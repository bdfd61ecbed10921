"""The experts that a step touches, against simulated routing."""

import numpy as np
import pytest

from rankplan.cost.serving.experts import Leg, exchange_s, most_touched, touched_share
from rankplan.spec.hardware import Link
from rankplan.spec.layout import Layout
from rankplan.spec.model import Experts

EXPERTS = Experts(count=128, per_token=8, ffn_size=1536)
UNIFORM = 1e-6


def routed(tokens, skew, trials=200):
    """Whether each expert got a token, for each trial."""
    random = np.random.default_rng(0)
    popularity = random.gamma(1 / skew, size=(trials, 1, EXPERTS.count))
    waits = random.exponential(size=(trials, tokens, EXPERTS.count)) / popularity
    return (waits <= np.sort(waits)[..., EXPERTS.per_token - 1, None]).any(axis=1)


@pytest.mark.parametrize("skew", [UNIFORM, 0.5])
@pytest.mark.parametrize("tokens", [1, 4, 16, 64])
def test_the_experts_touched_match_simulated_routing(tokens, skew):
    touched = routed(tokens, skew)
    assert touched_share(EXPERTS, tokens, skew) == pytest.approx(touched.mean(), rel=0.04)
    busiest = touched.reshape(len(touched), 8, -1).sum(axis=2).max(axis=1).mean()
    assert most_touched(EXPERTS, 8, tokens, skew) == pytest.approx(busiest, rel=0.08)


def test_a_token_crosses_to_a_node_once_however_many_experts_it_has_there():
    layout, link = Layout(tp=1, cp=1, pp=1, dp=16, ep=16, expert_tp=1), Link(1, 0)
    # A gigabyte goes to the one other node, and comes back.
    assert exchange_s(layout, (Leg(link, 2),), 1e9) == pytest.approx(2)
    # In one domain, a GPU gets the gigabytes of the 15 others, and returns their sums.
    assert exchange_s(layout, (Leg(link, 16),), 1e9) == pytest.approx(2 * 15)
