import pytest
from launch.jobs import serving, training, written

import rankplan

ONE = {"tp": 1, "dp": 1}


@pytest.mark.parametrize(
    ("job", "place", "words"),
    [
        (serving(ONE, engine="trtllm"), "serve.engine", "trtllm is predicted and placed"),
        (training(ONE, framework="nanotron"), "train.framework", "nanotron is predicted"),
        (serving(ONE, {"launcher": "torchrun"}), "launch.launcher", "serving with torchrun"),
        (training(ONE, {"launcher": "ssh", "command": "mpirun a"}), "launch.command", "one rank"),
        (
            training(ONE, framework="fsdp") | {"launch": {"launcher": "slurm"}},
            "launch.command",
            "no program",
        ),
        (training(ONE, {"command": "torchrun a.py"}), "launch.command", "one rank"),
        (training(ONE, {"command": "--lr 1"}), "launch.command", "one rank"),
        (training(ONE, {"command": "a.py --micro-batch-size 2"}), "launch.command", "micro_batch"),
        (serving(ONE, {"command": "vllm serve -tp 2"}), "launch.command", "pin layout.tp"),
        (serving(ONE, {"command": "--port http"}), "launch.command", "--port"),
        (serving(ONE, {"model_path": "--help"}), "launch.model_path", "hyphen"),
        (serving(ONE, precision="bf16", kv_precision="fp32"), "serve.kv_precision", "fp32"),
        (training(ONE, {"env": {"RANK": "0"}}), "launch.env.RANK", "planned places"),
        (training(ONE, {"env": {"A": "a\0b"}}), "launch.env.A", "U+0000"),
        (training(ONE, {"name": "a\n#SBATCH --nodes=1"}), "launch.name", "one line"),
    ],
)
def test_refusals_name_the_place(job, place, words):
    with pytest.raises(rankplan.InputError) as refusal:
        rankplan.plan(job)
    assert refusal.value.place == place
    assert words in str(refusal.value)


@pytest.mark.parametrize("job", [training({"tp": 8, "dp": 3}, global_batch=48), serving(ONE)])
def test_the_same_job_gives_the_same_executable_files(tmp_path, job):
    first, second = (written(job, tmp_path / name) for name in ("first", "second"))
    files = {path.name: path.read_bytes() for path in first.iterdir()}
    assert any(text.startswith(b"#!") for text in files.values())
    assert files == {path.name: path.read_bytes() for path in second.iterdir()}
    scripts = {name for name, text in files.items() if text.startswith(b"#!")}
    assert scripts == {path.name for path in first.iterdir() if path.stat().st_mode & 0o100}
