"""The generated sbatch script, submitted unedited to a real Slurm."""

import json
import os
import shutil
from pathlib import Path

import pytest
from launch.jobs import AWKWARD, planned_ranks, training, two_gpu_nodes, written
from real.rigs import network, slurm

from rankplan.hostlist import natural_key


@pytest.fixture(scope="module")
def cluster():
    pytest.importorskip("torch")
    with slurm.slurm(gpus_per_node=2) as started:
        yield started


def script_for(folder, layout, launch, gpus_per_node=2, **train):
    (folder / "topology.conf").write_text(network.topology_conf())
    nodes = two_gpu_nodes(folder) if gpus_per_node == 2 else {"gpus_per_node": 1, "gpu": "h100-sxm"}
    nodes |= {"fabric": str(folder / "topology.conf"), "oversubscription": [4]}
    shutil.copy(Path(slurm.__file__).with_name("report_rank.py"), folder)
    return written(training(layout, launch, **train) | {"cluster": nodes}, folder) / "train.sbatch"


def reports_of(cluster, script, folder, *arguments):
    """What the ranks say of themselves, once their hosts and GPUs are known to be the plan's."""
    job = cluster.sbatch(script, *arguments, cwd=folder)
    assert job.status == 0, job.output
    reports = json.loads((folder / "ranks.json").read_text())
    planned = [(int(row["rank"]), row["node"], row["gpu"]) for row in planned_ranks(script.parent)]
    assert [(each["rank"], each["host"], gpu_of(each["env"])) for each in reports] == planned
    return job, reports


def gpu_of(env):
    return env["CUDA_VISIBLE_DEVICES"].split(",")[int(env["LOCAL_RANK"])]


def test_ranks_run_in_the_planned_order(cluster, tmp_path):
    script = script_for(tmp_path, {"pp": 4, "dp": 2}, {"command": "report_rank.py"}, 1)
    _, reports = reports_of(cluster, script, tmp_path)
    hosts = [each["host"] for each in reports]
    # Or else Slurm's own order would have passed this test.
    assert hosts not in (sorted(hosts), sorted(hosts, key=natural_key), list(network.NODES))
    assert {each["env"]["MASTER_ADDR"] for each in reports} == {hosts[0]}
    pipelines = [set(hosts[0::2]), set(hosts[1::2])]
    assert all(set(leaf) in pipelines for leaf in network.LEAVES.values())


def test_settings_and_text_reach_a_job_whose_last_node_is_half_used(cluster, tmp_path):
    env = {f"TEXT{at}": text for at, text in enumerate(AWKWARD)}
    name = '$(touch ran) it\'s "a" \\ #job --nodes=1'
    launch = {"command": ["-m", "report_rank", "--n", "--", *AWKWARD], "env": env, "name": name}
    launch |= {"partition": slurm.PARTITION, "account": "lab", "time": "0:07:00"}
    script = script_for(tmp_path, {"dp": 3}, launch, global_batch=48)
    job, reports = reports_of(cluster, script, tmp_path, *AWKWARD)
    for each in reports:
        assert each["arguments"][: 2 + len(AWKWARD)] == ["--n", "--", *AWKWARD]
        assert each["arguments"][-len(AWKWARD) :] == list(AWKWARD)
        assert (env | {"SLURM_JOB_NAME": name}).items() <= each["env"].items()
        assert set(each["cpus"]) >= os.sched_getaffinity(0)
    nics = [each["env"]["NCCL_IB_HCA"] for each in reports]
    assert nics == ["=mlx5_1,mlx5_10", "=mlx5_1,mlx5_10", "=mlx5_1"]
    settings = {f"Partition={slurm.PARTITION}", "Account=lab", "TimeLimit=00:07:00"}
    assert settings <= set(job.record.split())
    assert not (tmp_path / "ran").exists()


def test_one_ranks_failure_ends_the_job(cluster, tmp_path):
    command = ["sh", "-c", 'if [ "$RANK" = 3 ]; then echo rank 3 fails; exit 9; fi; sleep 300']
    script = script_for(tmp_path, {"dp": 4}, {"command": command})
    job = cluster.sbatch(script, cwd=tmp_path, seconds=60)
    assert job.status != 0
    assert "rank 3 fails" in job.output


def test_another_allocation_stops_the_job(cluster, tmp_path):
    script = script_for(tmp_path, {"dp": 2}, {"command": "report_rank.py"})
    planned = planned_ranks(script.parent)[0]["node"]
    other = next(node for node in network.NODES if node != planned)
    job = cluster.sbatch(f"--nodelist={other}", script, cwd=tmp_path)
    assert job.status == 2
    assert f"this job got {other}, but the plan is for {planned}" in job.output
