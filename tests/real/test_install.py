"""The installed package, away from the checkout."""

import json
import shutil
import subprocess
import sys

import pytest
from support import ROOT


def wheel(folder):
    command = [sys.executable, "-m", "pip", "wheel", "-q", "--no-deps", "-w", folder, ROOT]
    subprocess.run(command, check=True)
    return next(folder.glob("*.whl"))


def git_url(_):
    return f"git+{ROOT.as_uri()}"


@pytest.mark.parametrize("source", [wheel, git_url])
def test_the_examples_plan_from_a_fresh_install(source, tmp_path):
    subprocess.run([sys.executable, "-m", "venv", tmp_path / "venv"], check=True)
    subprocess.run([tmp_path / "venv/bin/pip", "install", "-q", source(tmp_path)], check=True)
    shutil.copytree(ROOT / "examples", tmp_path / "work")
    for job in ("train.yaml", "serve.yaml"):
        command = [tmp_path / "venv/bin/rankplan", "plan", job, "--json"]
        done = subprocess.run(command, cwd=tmp_path / "work", capture_output=True, check=True)
        assert json.loads(done.stdout)["selected"]
        assert any((tmp_path / "work/plan/launch").iterdir())
