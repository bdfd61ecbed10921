"""The main job on other people's files."""

from jobs import plan_and_ranks

from rankplan.hostlist import expand


def test_training_on_a_ragged_cluster(shared):
    plan, ranks = plan_and_ranks(shared / "jobs/train-llama-70b.yaml")
    assert len({(row["node"], row["gpu"]) for row in ranks}) == 256
    assert set(plan["placement"]["hosts"]) <= set(expand("gpu[001-019,024-041,050-055,061-064]"))
    assert plan["placement"]["violations"] == []
    assert all(row["numa"] and row["cpus"] and row["nic"] for row in ranks)


def test_serving_on_two_nodes(shared):
    plan, ranks = plan_and_ranks(shared / "jobs/serve-llama-70b.yaml")
    assert len({(row["node"], row["gpu"]) for row in ranks}) == 16
    assert len(plan["placement"]["failure_domains"]) == plan["selected"]["dp"]
