import shutil
import subprocess

import pytest
from launch.jobs import AWKWARD, serving, training, two_gpu_nodes, written

import rankplan

pytestmark = pytest.mark.skipif(not shutil.which("shellcheck"), reason="shellcheck is missing")

TEXT = {"env": {f"TEXT{at}": text for at, text in enumerate(AWKWARD)}, "name": AWKWARD[2]}


def findings(launch_folder):
    checked = subprocess.run(["shellcheck", *launch_folder.iterdir()], capture_output=True)
    return checked.returncode, checked.stdout.decode()


@pytest.mark.parametrize(
    "job",
    [
        training({"dp": 3, "zero": 3}, TEXT | {"command": ["a.py", *AWKWARD]}, global_batch=48),
        serving({"tp": 2, "pp": 2, "dp": 1}, TEXT | {"command": ["--note", *AWKWARD]}),
    ],
    ids=["slurm", "ssh"],
)
def test_scripts_with_awkward_text(tmp_path, job):
    launch = written(job | {"cluster": two_gpu_nodes(tmp_path, nodes=2)}, tmp_path)
    assert findings(launch) == (0, "")


@pytest.mark.parametrize("name", ["train-llama-70b.yaml", "serve-llama-70b.yaml"])
def test_scripts_of_real_jobs(tmp_path, shared, name):
    rankplan.plan(shared / "jobs" / name).write(tmp_path / "plan")
    assert findings(tmp_path / "plan" / "launch") == (0, "")
