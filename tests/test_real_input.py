"""The main job on other people's files, and the scorer on published runs."""

import csv
import importlib.util

import pytest
from jobs import plan_and_ranks

from rankplan.hostlist import expand


@pytest.fixture
def scorer(shared):
    spec = importlib.util.spec_from_file_location("score", shared / "tools/score.py")
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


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


def test_no_published_training_run_is_refused(shared, scorer):
    table = shared / "measurements/training.csv"
    rows = scorer.read_rows(table)
    assert len(rows) == len(list(csv.DictReader(table.read_text().splitlines())))
    assert scorer.score(rows)["all"]["refused"] == 0
