"""An sbatch script that starts one torchrun on each node, in the planned order."""

import re
from collections.abc import Sequence
from pathlib import PurePosixPath

from rankplan.errors import InputError
from rankplan.hostlist import compress, natural_key
from rankplan.launch.program import Environment, Host, TrainingRun
from rankplan.launch.shell import render
from rankplan.spec.job import Launch

_OTHER_LAUNCHERS = ("torchrun", "torch.distributed.run", "torch.distributed.launch", "srun")


def check(launch: Launch) -> None:
    first = launch.command[0]
    names = [PurePosixPath(word).name for word in launch.command[:3]]
    if not set(names).isdisjoint(_OTHER_LAUNCHERS) or (first[:1] in ("-", "") and first != "-m"):
        raise InputError(
            "the script runs srun and torchrun itself, and needs the program for one rank",
            place="launch.command",
            remedy="Start with that program, as in: pretrain_gpt.py --mock-data",
        )


def write(run: TrainingRun, launch: Launch) -> dict[str, str]:
    names = [host.name for host in run.hosts]
    given = {
        "job-name": launch.name,
        "partition": launch.partition,
        "account": launch.account,
        "time": launch.time,
    }
    options = {key: _sbatch_quoted(text) for key, text in given.items() if text}
    script = render(
        "train.sbatch.j2",
        run=run,
        options=options,
        names=names,
        nodelist=compress(sorted(names, key=natural_key)),
        alike=_alike(run.hosts),
        interpreter=_interpreter(launch.command[0]),
    )
    return {"train.sbatch": script}


def _sbatch_quoted(text: str) -> str:
    """One printable line in sbatch's own quoting, which expands nothing."""
    if re.fullmatch(r"[A-Za-z0-9_.,:-]+", text):
        return text
    return '"' + re.sub(r'["\\]', r"\\\g<0>", text) + '"'


def _interpreter(first_word: str) -> list[str]:
    """torchrun hands its Python a script or a module. Anything else runs as it is."""
    if first_word == "-m":
        return ["--module"]
    return [] if first_word.endswith(".py") else ["--no-python"]


def _alike(hosts: Sequence[Host]) -> list[list[Host]]:
    """Hosts with the same settings. The largest group is last, and the script need not list it."""
    groups: dict[Environment, list[Host]] = {}
    for host in hosts:
        groups.setdefault(host.env, []).append(host)
    return sorted(groups.values(), key=len)
