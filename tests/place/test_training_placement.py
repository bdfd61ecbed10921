from collections import defaultdict

import pytest
from jobs import SMALL_MODEL, plan_and_ranks, write_fabric
from support import ROOT

from rankplan.hostlist import parse_cpu_list


def job_on(folder, free_per_leaf, **layout):
    """Names are dealt over the leaves, so that they say nothing about the wiring."""
    leaves = {
        f"leaf{leaf}": [f"n{index * len(free_per_leaf) + leaf}" for index in range(free)]
        for leaf, free in enumerate(free_per_leaf)
    }
    layout = {"tp": 8, "cp": 1, "pp": 1} | layout
    gpus = layout["tp"] * layout["cp"] * layout["pp"] * layout["dp"]
    job = {
        "model": SMALL_MODEL,
        "cluster": {"fabric": write_fabric(folder, leaves), "gpu": "h100-sxm"},
        "train": {"gpus": gpus, "sequence_length": 8192, "global_batch": 24 * layout["dp"]},
        "layout": layout,
    }
    return job, {node: leaf for leaf, nodes in leaves.items() for node in nodes}


def split_groups(ranks, axis, leaf_of):
    reach = defaultdict(set)
    for row in ranks:
        others = tuple(row[other] for other in ("tp", "cp", "pp", "dp") if other != axis)
        reach[others].add(leaf_of[row["node"]])
    return sum(len(leaves) > 1 for leaves in reach.values())


def test_pipelines_stay_in_a_leaf_under_megatrons_own_order(tmp_path):
    job, leaf_of = job_on(tmp_path, [5, 9, 3, 4], pp=4, dp=3)
    plan, ranks = plan_and_ranks(job)
    assert plan["placement"]["violations"] == []
    assert split_groups(ranks, "pp", leaf_of) == 0
    assert len({leaf_of[row["node"]] for row in ranks}) == 2
    for row in ranks:
        assert int(row["rank"]) == int(row["tp"]) + 8 * (int(row["dp"]) + 3 * int(row["pp"]))
        assert plan["placement"]["hosts"][int(row["rank"]) // 8] == row["node"]


def test_every_group_that_cannot_stay_is_named(tmp_path):
    job, leaf_of = job_on(tmp_path, [6, 3, 3], pp=4, dp=3)
    plan, ranks = plan_and_ranks(job)
    violations = plan["placement"]["violations"]
    assert plan["selected"]
    assert len(violations) == split_groups(ranks, "pp", leaf_of) == 16
    for each in violations:
        assert [ranks[rank]["node"] for rank in each["ranks"]] == each["nodes"]
        assert len({leaf_of[node] for node in each["nodes"]}) > 1


def test_cp_is_kept_whole_before_pp(tmp_path):
    job, leaf_of = job_on(tmp_path, [3, 3, 2, 2], cp=2, pp=2, dp=2)
    _, ranks = plan_and_ranks(job)
    assert split_groups(ranks, "cp", leaf_of) == 0


def test_ranks_get_their_own_cores_and_nearest_nic():
    _, ranks = plan_and_ranks(ROOT / "examples/train.yaml")
    first = ranks[:8]
    assert [row["nic"] for row in first] == [f"mlx5_{n}" for n in (0, 1, 2, 3, 6, 7, 8, 9)]
    assert [row["numa"] for row in first] == ["0"] * 4 + ["1"] * 4
    assert first[5]["cpus"] == "60-71,156-167"
    assert sorted(cpu for row in first for cpu in parse_cpu_list(row["cpus"])) == list(range(192))


def test_partly_free_nodes_are_used_only_when_whole_ones_are_too_few(tmp_path):
    job, leaf_of = job_on(tmp_path, [3, 3], tp=4, pp=2, dp=4)
    halves = {"n0": "4-7", "n2": "0-4", "n1": "2-7", "n3": "0-3"}
    job["cluster"]["free_gpus"] = halves
    plan, ranks = plan_and_ranks(job)
    assert plan["placement"]["violations"] == []
    assert split_groups(ranks, "pp", leaf_of) == 0
    for node, free in halves.items():
        mine = [row for row in ranks if row["node"] == node]
        assert [int(row["gpu"]) for row in mine] == parse_cpu_list(free)[:4]
        assert int(mine[-1]["rank"]) - int(mine[0]["rank"]) == 3
    job["train"]["gpus"], job["layout"]["dp"] = 16, 2
    assert set(plan_and_ranks(job)[0]["placement"]["hosts"]) == {"n4", "n5"}


def test_fastest_keeps_dp_local_and_each_plan_tells_of_the_other(tmp_path):
    job, leaf_of = job_on(tmp_path, [4, 4], pp=2, dp=4, virtual_stages=1, zero=1, micro_batch=1)
    job["cluster"] |= {"oversubscription": 16, "network_gbps_per_node": 400}
    job["train"] |= {"global_batch": 8, "sequence_length": 512, "overlap": False}
    bounded, _ = plan_and_ranks(job)
    fastest, ranks = plan_and_ranks(job | {"placement": {"policy": "fastest"}})
    assert split_groups(ranks, "dp", leaf_of) == 0
    assert fastest["placement"]["other_policy"] is None
    other = bounded["placement"]["other_policy"]
    assert other["step_time_s"] == fastest["candidates"][0]["step_time_s"]
    bottleneck = bounded["placement"]["baselines"]["plan"]["bottleneck"]
    assert (bottleneck["axis"], bottleneck["kind"]) == ("dp", "uplink0")


def test_the_uplink_carries_what_the_pipelines_send(tmp_path):
    job, _ = job_on(tmp_path, [1, 1], pp=2, dp=1, virtual_stages=1, micro_batch=1)
    links = plan_and_ranks(job)[0]["placement"]["baselines"]["plan"]["links"]
    (uplink,) = (each for each in links if each["kind"] == "uplink0")
    tokens, hidden, value_bytes = 24 * 8192, SMALL_MODEL["hidden_size"], 2
    assert uplink["gb"] * 1e9 == pytest.approx(tokens * hidden * value_bytes)


def test_the_search_prefers_a_layout_that_fits_the_leaves(tmp_path):
    job, _ = job_on(tmp_path, [2, 2, 2, 2], dp=8)
    job = job | {"model": "llama-3.1-70b", "layout": {}}
    job["train"] |= {"global_batch": 64, "overlap": False}
    on_open_fabric = plan_and_ranks(job)[0]["selected"]
    job["cluster"]["oversubscription"] = 64
    searched = plan_and_ranks(job)[0]["candidates"][0]
    kept = plan_and_ranks(job | {"layout": on_open_fabric})[0]["candidates"][0]
    assert searched["step_time_s"] < kept["step_time_s"]
