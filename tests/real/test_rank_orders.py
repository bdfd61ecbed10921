"""Our rank groups against those that the frameworks' own code makes."""

import contextlib

import pytest

from rankplan.spec.frameworks import FRAMEWORKS
from rankplan.spec.layout import AXES, Layout
from rankplan.spec.placement import rank_groups

dist = pytest.importorskip("torch.distributed")

LAYOUT = Layout(tp=2, cp=3, pp=4, dp=5)  # all unlike, so that no two axes can be mistaken
RANKS = (0, 37, LAYOUT.gpus - 1)
MEGATRON_ORDERS = [
    (FRAMEWORKS["megatron"].order, "tp-cp-ep-dp-pp"),
    (FRAMEWORKS["megatron"].other_orders[0], "tp-cp-ep-pp-dp"),
]


def group_of(rank, order, axis, layout=LAYOUT):
    return next(group for group in rank_groups(layout, order, (axis,)).tolist() if rank in group)


@contextlib.contextmanager
def world(rank):
    from torch.testing._internal.distributed.fake_pg import FakeStore

    dist.init_process_group("fake", store=FakeStore(), rank=rank, world_size=LAYOUT.gpus)
    try:
        yield
    finally:
        dist.destroy_process_group()


@pytest.mark.parametrize(("order", "theirs"), MEGATRON_ORDERS)
def test_megatrons_generator(order, theirs):
    state = pytest.importorskip("megatron.core.parallel_state")
    degrees = {axis: LAYOUT.degree(axis) for axis in AXES}
    generator = state.RankGenerator(**degrees, ep=1, order=theirs)
    for name in (*AXES, "dp-cp", "tp-pp"):
        ours = rank_groups(LAYOUT, order, tuple(name.split("-")))
        assert sorted(ours.tolist()) == sorted(generator.get_ranks(name))


@contextlib.contextmanager
def megatron(rank, layout, order):
    state = pytest.importorskip("megatron.core.parallel_state")
    with world(rank):
        try:
            state.initialize_model_parallel(
                tensor_model_parallel_size=layout.tp,
                context_parallel_size=layout.cp,
                pipeline_model_parallel_size=layout.pp,
                order=order,
                create_gloo_process_groups=False,
            )
            yield state
        finally:
            state.destroy_model_parallel()


@pytest.mark.parametrize(
    ("order", "theirs", "layout"),
    [
        (*MEGATRON_ORDERS[0], LAYOUT),
        (*MEGATRON_ORDERS[1], Layout(tp=2, cp=1, pp=4, dp=15)),
        (*MEGATRON_ORDERS[1], Layout(tp=2, cp=3, pp=1, dp=20)),
    ],
)
@pytest.mark.parametrize("rank", RANKS)
def test_megatrons_process_groups(order, theirs, layout, rank):
    with megatron(rank, layout, theirs) as state:
        groups = {
            "tp": state.get_tensor_model_parallel_group(),
            "cp": state.get_context_parallel_group(),
            "pp": state.get_pipeline_model_parallel_group(),
            "dp": state.get_data_parallel_group(),
        }
        for axis, group in groups.items():
            assert dist.get_process_group_ranks(group) == group_of(rank, order, axis, layout)


def test_megatron_refuses_its_other_order_with_both_cp_and_pp():
    with pytest.raises(AssertionError, match="pp-last"), megatron(0, LAYOUT, "tp-cp-ep-pp-dp"):
        pass


@pytest.mark.parametrize("rank", RANKS)
def test_a_device_mesh_in_torchtitans_order(rank):
    from torch.distributed.device_mesh import init_device_mesh

    names, order = ("pp", "dp", "cp", "tp"), FRAMEWORKS["torchtitan"].order
    with world(rank):
        mesh = init_device_mesh("cpu", tuple(map(LAYOUT.degree, names)), mesh_dim_names=names)
        for axis in AXES:
            assert dist.get_process_group_ranks(mesh.get_group(axis)) == group_of(rank, order, axis)


def test_deepspeeds_topology(monkeypatch):
    monkeypatch.setenv("DS_ACCELERATOR", "cpu")
    module = pytest.importorskip("deepspeed.runtime.pipe.topology")
    layout = Layout(tp=2, cp=1, pp=3, dp=5)
    topology = module.PipeModelDataParallelTopology(num_pp=3, num_mp=2, num_dp=5)
    for axis, theirs in (("tp", "model"), ("pp", "pipe"), ("dp", "data")):
        ours = rank_groups(layout, FRAMEWORKS["deepspeed"].order, (axis,))
        assert sorted(ours.tolist()) == sorted(topology.get_axis_comm_lists(theirs))
