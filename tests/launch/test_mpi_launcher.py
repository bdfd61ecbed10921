import re
import subprocess

import pytest
from launch.jobs import planned_ranks, training, written

import rankplan

FRAMEWORKS = ["megatron", "torchtitan", "deepspeed", "fsdp"]


def ragged(launcher, framework="megatron", **launch):
    """Three hosts with three, two and one free GPUs."""
    if framework == "torchtitan":
        launch["command"] = "-m torchtitan.train --module llama3 --config llama3_8b"
    job = training({"dp": 6}, {"launcher": launcher} | launch, framework=framework, global_batch=48)
    free = {"node0": [5], "node1": [1, 2, 7], "node2": [0, 4], "node3": []}
    job["cluster"] |= {"free_gpus": free}
    return job


def stand_in(folder, name, script):
    (folder / name).write_text(f"#!/bin/sh\n{script}\n")
    (folder / name).chmod(0o755)
    return {"PATH": f"{folder}:/usr/bin:/bin"}


@pytest.mark.parametrize("framework", FRAMEWORKS)
def test_the_rankfile_names_every_ranks_planned_host(tmp_path, framework):
    launch = written(ragged("mpi", framework), tmp_path)
    listed = re.findall(r"(?m)^rank (\d+)=(\S+) slot=", (launch / "rankfile").read_text())
    assert listed == [(row["rank"], row["node"]) for row in planned_ranks(launch)]
    slots = set((launch / "hostfile").read_text().splitlines())
    assert slots == {"node0 slots=1", "node1 slots=3", "node2 slots=2"}


def test_another_mpi_is_refused(tmp_path):
    launch = written(ragged("mpi"), tmp_path)
    env = stand_in(tmp_path, "mpirun", "echo HYDRA build details:")
    ran = subprocess.run([launch / "train.sh"], env=env, capture_output=True, text=True)
    assert ran.returncode == 2
    assert "is not from Open MPI 4.1 or later" in ran.stderr


def test_a_command_with_its_own_mpirun_is_refused():
    with pytest.raises(rankplan.InputError, match="one rank"):
        rankplan.plan(ragged("mpi", command="mpirun -n 6 train.py"))
