"""Files that start a plan in its planned order.

A framework says what to run, as a `Program`. A launcher says how to start it on each host.
"""

from rankplan.errors import InputError
from rankplan.launch.frameworks import ENGINES, TRAINERS, with_entry_point
from rankplan.launch.launchers import SERVING_LAUNCHERS, TRAINING_LAUNCHERS
from rankplan.launch.rank_table import rank_files
from rankplan.launch.user_input import check_user_input
from rankplan.spec.job import Job, Serving
from rankplan.spec.plan import Outcome

__all__ = ["check_launchable", "launch_files"]

_PLANNED_ONLY = ("trtllm", "nanotron")
_BY_HAND = "remove the launch section and start the job yourself from hosts.txt and ranks.csv."


def check_launchable(job: Job) -> None:
    """Refuse, before any planning, a launch section that no script could honour."""
    launch, workload = with_entry_point(job).launch, job.workload
    if launch is None:
        return
    if isinstance(workload, Serving):
        _require(workload.engine, list(ENGINES), "serve.engine", "serving")
        _require(launch.launcher, list(SERVING_LAUNCHERS), "launch.launcher", "serving")
        ENGINES[workload.engine].check(job.model, workload, launch)
        SERVING_LAUNCHERS[launch.launcher].check(launch)
    else:
        _require(workload.framework, list(TRAINERS), "train.framework", "training")
        _require(launch.launcher, list(TRAINING_LAUNCHERS), "launch.launcher", "training")
        TRAINERS[workload.framework].check(job.model, workload, launch)
        TRAINING_LAUNCHERS[launch.launcher].check(launch)
    check_user_input(launch)


def launch_files(outcome: Outcome) -> dict[str, str]:
    """The text of each file in the plan's launch folder. Those that start with #! are scripts."""
    job = with_entry_point(outcome.job)
    if job.launch is None or outcome.placement is None:
        return {}
    check_launchable(job)
    if isinstance(job.workload, Serving):
        replicas = ENGINES[job.workload.engine].describe(outcome, job.workload, job.launch)
        return SERVING_LAUNCHERS[job.launch.launcher].write(replicas, job.launch)
    run = TRAINERS[job.workload.framework].describe(outcome, job.workload, job.launch)
    return rank_files(run) | TRAINING_LAUNCHERS[job.launch.launcher].write(run, job.launch)


def _require(name: str, known: list[str], place: str, work: str) -> None:
    if name in known:
        return
    problem = (
        f"{name} is predicted and placed, but never launched"
        if name in _PLANNED_ONLY
        else f"rankplan writes no launch files for {work} with {name}"
    )
    raise InputError(problem, place=place, remedy=f"Use {' or '.join(known)}, or {_BY_HAND}")
