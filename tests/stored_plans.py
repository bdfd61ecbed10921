"""Small plans on a fabric whose names hide its leaves, and the command run on them."""

import csv
import json

from click.testing import CliRunner
from jobs import SMALL_MODEL, merged, write_fabric

import rankplan
from rankplan.cli.main import main

LEAVES = {f"leaf{leaf}": [f"n{leaf + 3 * at}" for at in range(4)] for leaf in range(3)}
LEAF_OF = {node: leaf for leaf, nodes in LEAVES.items() for node in nodes}
TRAIN = {
    "train": {"framework": "megatron", "sequence_length": 2048, "global_batch": 64},
    "layout": {"tp": 8, "cp": 1, "pp": 2, "dp": 4},
}
SERVE = {"serve": {"engine": "vllm"}, "layout": {"tp": 4, "pp": 1, "dp": 4}}


def run(*args, env=None):
    outside_slurm = dict.fromkeys(
        ["SLURM_JOB_NODELIST", "SLURM_GPUS_ON_NODE", "SLURM_GPUS_PER_NODE"]
    )
    words = [str(each) for each in args]
    return CliRunner().invoke(main, words, env=outside_slurm | (env or {}), catch_exceptions=False)


def write_plan(folder, work, available="n[0-11]", **changes):
    """The fabric's file is gone afterwards, since a plan stands alone."""
    fabric = write_fabric(folder, LEAVES)
    cluster = {"fabric": fabric, "gpu": "h100-sxm", "gpus_per_node": 8, "available": available}
    job = merged({"model": SMALL_MODEL, "cluster": cluster, **work}, changes)
    rankplan.plan(job).write(folder / "plan")
    (folder / "topology.conf").unlink()
    return folder / "plan"


def ranks_in(plan):
    return list(csv.DictReader((plan / "ranks.csv").read_text().splitlines()))


def hosts_in(plan):
    return (plan / "hosts.txt").read_text().split()


def record_in(plan):
    return json.loads((plan / "parallelism-plan.json").read_text(encoding="utf-8"))
