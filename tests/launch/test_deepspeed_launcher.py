import subprocess

import pytest
from launch.jobs import planned_ranks, training, written
from launch.test_mpi_launcher import FRAMEWORKS, ragged, stand_in

import rankplan


@pytest.mark.parametrize("framework", FRAMEWORKS)
def test_the_hostfiles_slots_count_out_the_planned_ranks(tmp_path, framework):
    launch = written(ragged("deepspeed", framework), tmp_path)
    lines = [line.split(" slots=") for line in (launch / "hostfile").read_text().splitlines()]
    hosts = [name for name, slots in lines for _ in range(int(slots))]
    assert hosts == [row["node"] for row in planned_ranks(launch)]


def test_a_host_that_cannot_be_reached_stops_the_others(tmp_path):
    launch = written(ragged("deepspeed"), tmp_path)
    env = stand_in(tmp_path, "ssh", 'case "$*" in *node2*) exit 255;; esac; cat >/dev/null; exit 1')
    ran = subprocess.run([launch / "train.sh"], env=env, capture_output=True, text=True, timeout=60)
    assert ran.returncode == 255
    assert "node2 ended with status 255" in ran.stderr
    assert ran.stderr.count("ended with status 1") == 2


def test_a_command_with_its_own_deepspeed_is_refused():
    with pytest.raises(rankplan.InputError, match="one rank"):
        rankplan.plan(ragged("deepspeed", command="deepspeed train.py"))


def test_more_hosts_than_deepspeed_can_name_are_refused(tmp_path):
    names = f"{'n' * 55}[1000-2199]"
    (tmp_path / "topology.conf").write_text(f"SwitchName=leaf Nodes={names}\n")
    job = training({"tp": 8, "dp": 1200}, {"launcher": "deepspeed"}, global_batch=1200)
    job["cluster"] = {"fabric": str(tmp_path / "topology.conf"), "gpus_per_node": 8}
    job["cluster"] |= {"gpu": "h100-sxm"}
    with pytest.raises(rankplan.InputError, match="cannot fit 1,200 hosts"):
        written(job, tmp_path)
