from itertools import product

import pytest
from hypothesis import given
from hypothesis import strategies as st
from msgspec.structs import replace

from rankplan.report.cluster.affinity import affinity_findings, not_judged
from rankplan.spec.cluster import Cluster, GpuSlot, Node, NodeType

SOUND = NodeType(
    gpus=tuple(
        GpuSlot(index=i, numa=i // 2, nearest_nics=ties, nic_distance="PXB")
        for i, ties in enumerate([("a", "b"), ("a", "b"), ("c",), ("d",)])
    ),
    nics=("a", "b", "c", "d"),
    nvlink_islands=((0, 1), (2, 3)),
    nvlink_kind="pairs",
)


def last_gpu(**changes):
    return replace(SOUND, gpus=(*SOUND.gpus[:3], replace(SOUND.gpus[3], **changes)))


def findings(*kinds, nodes=()):
    found = affinity_findings(Cluster(nodes=tuple(nodes), node_types=kinds))
    return {each.code: each.message for each in found}


def test_a_sound_cluster_has_no_finding_and_no_gap():
    cluster = Cluster(nodes=(Node("n1", 0, ("leaf",)),), node_types=(SOUND,))
    assert affinity_findings(cluster) == not_judged(cluster) == ()


@pytest.mark.parametrize(
    ("kind", "code", "words"),
    [
        (last_gpu(nic_distance="NODE"), "nic_off_switch", "GPU 3 has"),
        (last_gpu(nic_distance="SYS"), "nic_off_socket", "GPU 3 has"),
        (last_gpu(nearest_nics=("c",)), "shared_nic", "GPUs 2-3 share 1 NIC (c)"),
        (last_gpu(numa=0), "nvlink_across_sockets", "(2+3)"),
        (NodeType(gpus=(GpuSlot(index=0),), nics=()), "no_nic", "no NIC"),
    ],
)
def test_one_fault_gives_one_finding(kind, code, words):
    found = findings(kind)
    assert list(found) == [code]
    assert words in found[code]


@given(st.lists(st.lists(st.sampled_from("abcde"), min_size=1, max_size=3), max_size=5))
def test_sharing_is_reported_exactly_when_no_choice_avoids_it(ties):
    gpus = tuple(GpuSlot(index=i, nearest_nics=tuple(nics)) for i, nics in enumerate(ties))
    avoidable = any(len(set(choice)) == len(ties) for choice in product(*ties))
    assert ("shared_nic" in findings(NodeType(gpus=gpus))) != avoidable


def test_the_odd_node_is_named_but_another_product_is_no_peer():
    nodes = [Node("odd", 0), Node("n1", 1), Node("n2", 1)]
    short = replace(SOUND, gpus=SOUND.gpus[:2], nvlink_islands=((0, 1),))
    assert findings(short, SOUND, nodes=nodes) == {
        "unlike_peers": "odd is unlike the 2 nodes of type 1: 2 GPUs against 4."
    }
    assert findings(replace(short, gpu="L4"), SOUND, nodes=nodes) == {}


def test_a_node_on_no_switch_is_named():
    assert findings(nodes=[Node("n1", switches=("s",)), Node("n2")])["no_switch"].startswith("n2 ")


def test_what_is_unknown_is_a_gap_and_no_finding():
    bare = NodeType(gpus=(GpuSlot(index=0), GpuSlot(index=1)))
    cluster = Cluster(nodes=(Node("n1", 0), Node("n2")), node_types=(bare,))
    assert affinity_findings(cluster) == ()
    for gap, word in zip(not_judged(cluster), ("switch", "n2", "NICs", "NVLink"), strict=True):
        assert word in gap
