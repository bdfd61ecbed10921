from collections import defaultdict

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
