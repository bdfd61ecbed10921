"""Hostlists against Slurm's own expansion, which needs no running controller."""

import os
import random
import shutil
import subprocess

import pytest

from rankplan import hostlist

pytestmark = pytest.mark.skipif(not shutil.which("scontrol"), reason="Slurm is not installed")


@pytest.fixture
def slurm_expand(tmp_path):
    conf = tmp_path / "slurm.conf"
    conf.write_text("ClusterName=test\nSlurmctldHost=localhost\n")

    def expand(text):
        command = ["scontrol", "show", "hostnames", text]
        env = {**os.environ, "SLURM_CONF": str(conf)}
        done = subprocess.run(command, env=env, capture_output=True, text=True, timeout=30)
        assert (done.returncode, done.stderr) == (0, "")
        return done.stdout.split()

    return expand


@pytest.mark.parametrize(
    "text",
    [
        "z,a,z",
        "n[5,1-3],m[08-11] k7",
        "n[8-010],n[098-101]",
        "a,,b\nc",
        "[1-3]",
        "pod-1.n_[0-2]",
        "10.0.[0-1].[254-255]",
        "n[1-2][3-4]",
        "a[1-2]b[3-4]c[5-6]",
        "a[2,1]b[01-02]c[1-3]d[9-10]",
    ],
)
def test_expands_as_slurm_does(slurm_expand, text):
    assert hostlist.expand(text) == slurm_expand(text)


@pytest.mark.parametrize("seed", range(10))
def test_slurm_reads_compressed_lists_back_in_order(slurm_expand, seed):
    rng = random.Random(seed)
    names = []
    for _ in range(20):
        prefix, suffix = rng.choice(["n", "r2n", "10.1.0."]), rng.choice(["", "", "-ib"])
        first, width = rng.randrange(105), rng.randrange(4)
        names += [f"{prefix}{first + i:0{width}}{suffix}" for i in range(rng.randint(1, 6))]
    assert slurm_expand(hostlist.compress(names)) == names
