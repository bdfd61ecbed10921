"""The cost model and the probe, against the kernel's counters and rates on a shaped fabric."""

import pytest
from real.rigs import shaped

STEPS = 2


@pytest.fixture
def net():
    pytest.importorskip("torch")
    with shaped.shaped() as started:
        yield started


@pytest.fixture(scope="module")
def unsplit_losses(tmp_path_factory):
    pytest.importorskip("torch")
    losses = shaped.unsplit_losses(tmp_path_factory.mktemp("unsplit"), STEPS)
    assert losses[-1] < losses[0] - 0.01  # or else wrong gradients would pass
    return losses


@pytest.mark.parametrize("order", shaped.ORDERS)
def test_the_uplink_carries_the_predicted_bytes(net, unsplit_losses, tmp_path, order):
    job = shaped.job(tmp_path)
    outcome = shaped.planned(job, order)
    run = shaped.train(net, outcome, tmp_path, STEPS)
    assert run.hosts == outcome.record.placement.hosts
    assert run.losses == pytest.approx(unsplit_losses, abs=1e-4)
    assert run.uplink_bytes == pytest.approx(shaped.predicted_uplink_bytes(outcome), rel=0.05)
    if order != "plan":
        assert run.uplink_bytes > 10 * shaped.predicted_uplink_bytes(shaped.planned(job, "plan"))
